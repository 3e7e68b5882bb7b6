"""The native kernels of latent attention, with each width of vector."""

from contextlib import closing

import pytest

from infer.compiler.kernel_choice import choose
from infer.compiler.trial import Trial
from infer.kernels import Operand, Site
from infer.ops import HeadMatMul, LatentAttend
from infer.settings import Settings
from infer.tensor import Matrix, Pages, Rows, Vector
from infer_cpu.candidates import candidates
from tests.cpu.rig import ALL_FORMATS
from tests.cpu.test_later_isas import target_for  # noqa: F401

pytestmark = [pytest.mark.thorough, pytest.mark.parametrize("isa", ["plain", "avx2", "avx512-gfni", "neon"])]


def check(target, device, op, specs, width, max_rows):
    inputs = [Operand(f"in{i}", spec) for i, spec in enumerate(specs)]
    site = Site(op, inputs, [Operand("out", Rows(width))], max_rows, Settings(threads=3))
    choice = choose(site, candidates(target.isa), device.info)
    assert choice.candidate.native
    trial = Trial(site)
    trial.check(trial.run(device, choice.launches), trial.definition)


@pytest.mark.parametrize("kv_dtype", ["f16", "q4"])
def test_attention_is_that_of_the_definition(target_for, isa, kv_dtype):  # noqa: F811
    op = LatentAttend(heads=7, rank=64, rope_dim=32, scale=0.1, eps=1e-6, adjacent=True, kind=0)
    specs = Rows(7 * 64), Rows(7 * 40), Rows(96), Pages.of(kv_dtype, 96, op.unit), Rows(32), Vector(64)
    target = target_for(isa)
    with closing(target.open(threads=3)) as device:
        check(target, device, op, specs, 7 * 64, max_rows=19)  # The last steps have few rows, and are split.


@pytest.mark.parametrize(("name", "repack"), [("Q5_0", True), ("Q8_0", False), ("BF16", True)])
def test_each_head_meets_its_own_matrix(target_for, isa, name, repack):  # noqa: F811
    target = target_for(isa)
    with closing(target.open(threads=3, repack=repack)) as device:
        matrix = Matrix(3 * 80, 96, device.layout(ALL_FORMATS[name], multiplied=True))
        check(target, device, HeadMatMul(3), (Rows(3 * 128), matrix), 3 * 80, max_rows=99)
