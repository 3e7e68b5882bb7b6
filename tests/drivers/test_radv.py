"""AMD's Vulkan compiler, with the features, subgroups and matrix tile that each card reports."""

import pytest

from every_kernel import subjects
from radv import on_radv

RDNA3, VEGA = "navi31", "renoir"

SAMPLE = """
from cuda_sites import PREFILL, down
from infer.compiler.kernel_choice import choose
from infer.gpu import gpu_candidates
from infer_vulkan.dialect import to_spirv

for launch in choose(down(PREFILL, "Q4_K"), gpu_candidates(info), info).launches:
    compile(launch.code, to_spirv(launch.code, unrolls=True))
"""

# The emitter is made to use an id that nothing defines.
PLANTED = """
from infer.lang import Element, Kernel
from infer_vulkan import dialect

k = Kernel("planted")
k.buffer("x", Element.I32, writable=True)[0] = k.group_x + 1
dialect._Emitter.index = lambda self, *place: self.module.new_id()
compile(k, dialect.to_spirv(k))
"""

EVERY = """
from every_kernel import kernels_of, subjects
from infer_vulkan.dialect import to_spirv

for subject in subjects():
    if subject.partition("/")[0] == {kind!r}:
        for kernel, code in kernels_of(subject, info, lambda kernel: to_spirv(kernel, unrolls=True)):
            compile(kernel, code)
"""


def test_a_product_on_matrix_units_compiles_and_a_broken_module_does_not():
    done = on_radv(RDNA3, SAMPLE + PLANTED)
    *compiled, last = done.stdout.split()
    assert "matrix_f16" in compiled, done.stderr
    assert last == "planted" and done.returncode != 0


@pytest.mark.thorough
@pytest.mark.parametrize("kind", sorted({subject.partition("/")[0] for subject in subjects()}))
@pytest.mark.parametrize("gpu", [RDNA3, VEGA])
def test_every_kernel_compiles(gpu, kind):
    done = on_radv(gpu, EVERY.format(kind=kind))
    assert done.returncode == 0 and done.stdout, f"after {done.stdout.split()[-1:]}: {done.stderr}"
