"""Products with codebook formats, in what conformance's small matrices and shipped formats do not reach."""

from contextlib import closing

import numpy as np
import pytest

from cuda_sites import product, site
from devices import require, usable
from infer import ops
from infer.compiler.kernel_choice import choose
from infer.compiler.trial import Trial
from infer.plugins import Plugins
from infer.settings import Settings
from infer.tensor import Matrix, Rows
from made_up_codebooks import PACKED_CODEBOOKS, UNPACKED_CODEBOOKS
from oclgrind import under_oclgrind

LONG_ROWS = {
    "one token": product(ops.MatMul(), 4096, 1, (19, "IQ1_S")),
    "two codebooks for a few tokens": product(ops.MatMul(), 2048, 2, (19, "IQ3_XXS"), (5, "IQ2_XS")),
}


def opened(backend):
    return closing(Plugins().backends[backend].open(require(backend), Settings()))


@pytest.mark.parametrize(
    ("backend", "case"),
    [
        ("cuda", "one token"),
        *(
            pytest.param(backend, case, marks=pytest.mark.thorough)
            for backend in ("vulkan", "webgpu")
            for case in LONG_ROWS
        ),
    ],
)
def test_a_codebook_in_workgroup_memory_gives_the_same_bits_as_one_in_a_buffer(backend, case):
    trial = Trial(LONG_ROWS[case])
    with usable(backend), opened(backend) as device:
        chosen = choose(trial.site, Plugins().kernels(device.info), device.info)
        (variant,) = (each for each in chosen.candidate.variants if each.name.endswith("codebooks in a buffer"))
        in_buffer = variant.plan(trial.site)
        assert chosen.launches[-1].code.shared_bytes >= in_buffer[-1].code.shared_bytes + 2048
        results = trial.run(device, chosen.launches)
        np.testing.assert_equal(results, trial.run(device, in_buffer))
    trial.check(results, trial.definition)


@pytest.mark.thorough
def test_copying_codebooks_has_no_race(tmp_path):
    script = """
from cuda_sites import product
from emulated_card import EmulatedCard
from infer import ops

for tokens in (1, 2):
    EmulatedCard(32, on="opencl").check(product(ops.MatMul(), 2048, tokens, (9, "IQ3_XXS")), "matvec, int8")
"""
    require("opencl")
    assert not under_oclgrind(script, tmp_path)


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["cuda", "vulkan"])
@pytest.mark.parametrize("rows", [1, 19])
def test_a_third_partys_codebooks_get_int8_kernels(backend, rows):
    with usable(backend), opened(backend) as device:
        matrices = [Matrix(9, 256, device.layout(format, multiplied=True)) for format in PACKED_CODEBOOKS]
        trial = Trial(site(ops.MatMul(), [Rows(256), *matrices], [9] * len(matrices), rows))
        candidates = [each for each in Plugins().kernels(device.info) if "int8" in each.name]
        trial.check(trial.run(device, choose(trial.site, candidates, device.info).launches), trial.definition)


@pytest.mark.thorough
def test_codebooks_that_stay_in_place_share_a_product_with_one_that_does_not():
    formats = [PACKED_CODEBOOKS[0], *UNPACKED_CODEBOOKS]
    with usable("opencl"), opened("opencl") as device:
        matrices = [Matrix(9, 256, device.layout(format, multiplied=True)) for format in formats]
        trial = Trial(site(ops.MatMul(), [Rows(256), *matrices], [9] * len(matrices), 1))
        launches = choose(trial.site, Plugins().kernels(device.info), device.info).launches
        trial.check(trial.run(device, launches), trial.definition)
