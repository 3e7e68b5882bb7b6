"""A driver may offer a matrix tile of 64 rows, which a kernel for 16 overruns."""

from dataclasses import replace

import pytest

import infer
from cuda_sites import PREFILL, down, plain_attention
from emulated_card import EmulatedCard
from infer.backend import Limits
from infer.compiler.kernel_choice import choose
from infer.conformance.suite import Suite
from infer.gpu import Feature, gpu_candidates, schedule_for
from infer.kernels import Candidate
from infer.lang import Element
from infer.ops import RmsNorm
from infer.plugins import Plugins


@pytest.mark.parametrize(
    "site", [down(PREFILL, "Q8_0"), plain_attention(PREFILL, 8, 2, 64)], ids=["matmul", "attention"]
)
def test_the_shared_kernels_refuse_it(site):
    info = EmulatedCard(32, (64, 16, 16), limits=Limits()).info  # No lack of memory refuses it first.
    assert Feature.MATRIX not in choose(site, gpu_candidates(info), info).candidate.needs


class Overrunning(EmulatedCard):
    """Its one kernel is right, and also loads a fragment for each 16 of 64 rows, the last two in another subgroup."""

    @infer.hookimpl
    def infer_kernels(self, device):
        def plan(site):
            (launch,) = site.op.launches(site, replace(schedule_for(device), workgroup=2 * device.subgroup))
            k = launch.code
            rows = k.shared(64 * 8, Element.I32)
            for row in k.loop(0, 32, 16):
                k.move_tile(k.fragment("a", "f16"), rows, (k.local // k.subgroup * 32 + row) * 8, 8)
            return [launch]

        return [Candidate("planted", RmsNorm, plan)]


def cell(tile):
    return Suite(Plugins({"card": Overrunning(16, tile)})).cell("card", "rms_norm")


def test_an_overrun_fails_the_cell_although_the_results_are_right():
    failed = cell((64, 16, 16))
    assert failed.status == "fail"
    assert f"a tile of 64 rows ends at word {(32 + 64) * 8} of a memory of {64 * 8}" in failed.detail


@pytest.mark.thorough
def test_a_tile_that_ends_with_its_memory_passes():
    assert cell((16, 16, 16)).status == "emulated"
