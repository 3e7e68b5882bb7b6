"""The matvec and the small kernels around it, with a card's schedules."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.launches import plan
from cuda_sites import DECODE, FEW, down, experts, gated, product, qkv, silu, site
from devices import usable
from infer import ops
from infer.backend import DeviceInfo, Limits
from infer.compiler.kernel_choice import choose
from infer.compiler.trial import Trial
from infer.gpu import MatmulProblem, gpu_candidates, schedule_for
from infer.gpu.matvec import TileConfig, matvec
from infer.kernels import PerRows
from infer.lang.ir import Let, walk
from infer.plugins import Plugins
from infer.settings import Settings
from infer.tensor import Rows, Vector

CORES = 132
FEATURES = frozenset({"int8-dot", "subgroups"})
CARD = DeviceInfo("any", "0", "a card", "gpu", FEATURES, limits=Limits(shared=48 << 10), subgroup=32, cores=CORES)


def chosen(where, info=CARD):
    return choose(where, gpu_candidates(info), info)


@pytest.fixture(scope="module")
def device():
    with usable("cuda") as info, closing(Plugins().backends["cuda"].open(info, Settings())) as opened:
        yield opened


def check(device, where, info=CARD):
    trial = Trial(where)
    trial.check(trial.run(device, chosen(where, info).launches), trial.definition)


@pytest.mark.parametrize(
    "where", [gated(DECODE, "Q4_K"), qkv(DECODE, "Q4_K", "Q6_K"), down(DECODE, "Q6_K"), experts(DECODE)]
)
def test_one_row_fills_the_cores_in_one_wave(where):
    assert all(CORES <= launch.grid[0] <= 3 * CORES for launch in chosen(where).launches)


@pytest.mark.parametrize(("count", "width"), [(128, 2048), (256, 2048), (128, 2816)])
def test_a_router_has_a_workgroup_for_each_expert(count, width):
    (launch,) = chosen(product(ops.MatMul(), width, DECODE, (count, "F32"))).launches
    assert launch.grid[0] == count


def test_eight_rows_share_one_read_of_the_weights():
    assert chosen(down(FEW, "Q4_K")).launches[-1].grid[1] == PerRows(8)


@pytest.mark.parametrize(("rows", "name"), [(8, "matvec"), (16, "matvec"), (64, "matvec"), (512, "tiled")])
def test_experts_with_few_tokens_each_are_sorted_and_stay_on_the_matvec(rows, name):
    choice = chosen(experts(rows))
    assert choice.candidate.name.startswith(name)
    assert choice.launches[0].code.name == "sort_choices"


def test_no_merge_takes_the_workgroup_memory_that_the_wave_needs():
    roomy = replace(CARD, limits=Limits(shared=200 << 10))
    launches = [each for group in plan("gemma4-26b-a4b", card=roomy).head.merged.values() for each in group.launches]
    assert max(launch.code.shared_bytes for launch in launches if launch.grid[0] > 1) <= 32 << 10


@pytest.mark.parametrize(("where", "prefetches"), [(down(FEW, "Q4_K"), True), (experts(FEW), False)])
def test_tiles_that_may_be_empty_prefetch_nothing(where, prefetches):
    launch = chosen(where, replace(CARD, features=FEATURES | {"prefetch"})).launches[-1]
    assert any(isinstance(each, Let) and each.op == "prefetch" for each in walk(launch.code.body)) == prefetches


SMALL_CARD = replace(CARD, cores=2)
PRODUCTS = {
    "passes down several matrices": (product(ops.MatMul(), 1024, 1, (201, "Q4_K"), (37, "F16")), SMALL_CARD),
    "eight tokens and a gate": (product(ops.GatedMatMul(silu), 1024, 8, *[(35, "Q4_K")] * 2), SMALL_CARD),
    "eight tokens without subgroups": (
        product(ops.GatedMatMul(silu), 1024, 8, *[(35, "Q8_0")] * 2),
        replace(SMALL_CARD, features=frozenset({"int8-dot"}), subgroup=0),
    ),
    "a workgroup for each row": (product(ops.MatMul(), 2056, 5, (3, "F32")), CARD),
    "too wide for workgroup memory": (product(ops.MatMul(), 20480, 1, (5, "Q8_0")), SMALL_CARD),
    "sorted experts": (experts(9, ["Q8_0", "Q8_0", "Q4_1"], count=5, chosen=2, width=32, inner=64), CARD),
}


@pytest.mark.parametrize("case", PRODUCTS)
def test_a_cards_grid_meets_the_definition(device, case):
    check(device, *PRODUCTS[case])


@pytest.mark.parametrize(("columns", "matrix"), [(1024, (35, "Q4_K")), (2056, (3, "F32"))])
def test_a_row_has_the_same_bits_alone_and_among_eight(device, columns, matrix):
    alone, batched = (Trial(product(ops.MatMul(), columns, rows, matrix)) for rows in (1, 8))
    x = batched.site.inputs.x
    alone._steps[0].rows[x] = batched._steps[0].rows[x][6:7]
    one, eight = (each.run(device, chosen(each.site, SMALL_CARD).launches)[0][0] for each in (alone, batched))
    assert np.array_equal(one[0], eight[6])


def test_an_outlier_does_not_swamp_its_neighbours_in_the_experts_down_projection(device):
    trial = Trial(product(ops.MatMul(), 256, 1, (64, "Q4_K")))
    x = np.random.default_rng(0).standard_normal((1, 256), np.float32)
    x[0, ::32] = 200
    trial._steps[0].rows[trial.site.inputs.x] = x
    problem = MatmulProblem.of(trial.site, 1)

    def error(has_outliers):
        launches = matvec(problem, schedule_for(CARD), TileConfig(), int8=True, has_outliers=has_outliers)
        return np.std(trial.run(device, launches)[0][0] - trial.definition[0][0])

    # Weights have a deviation of 1/16, so 256 errors that are uniform within a step add up to step / √12.
    assert error(True) < 1.5 * 200 / (127 * 256) / 12**0.5
    assert error(False) > 100 * error(True)


WIDTH = 512 + 36  # One whole trip of a workgroup, and part of another.
ROWS = {
    "norm": site(ops.RmsNorm(1e-3), [Rows(WIDTH), Vector(WIDTH)], [WIDTH], 2),
    "norm of heads": site(ops.RmsNorm(1e-3), [Rows(13 * 48), Vector(48)], [13 * 48], 2),
    "sum and two norms": site(ops.AddNorm(1e-3), [Rows(WIDTH)] * 2 + [Vector(WIDTH)] * 2, [WIDTH] * 2, 2),
    "broadcasts": site(ops.Elementwise(lambda a, b, c: a * b + c), [Rows(WIDTH), Rows(1), Vector(WIDTH)], [WIDTH], 2),
    "mix": site(ops.Mix(), [Rows(3 * WIDTH), Rows(6), Vector(3)], [WIDTH], 2),
}


@pytest.mark.parametrize("case", ROWS)
def test_rows_in_fours_meet_the_definition(device, case):
    assert chosen(ROWS[case]).candidate.name.startswith("fours")
    check(device, ROWS[case])


@pytest.mark.parametrize(("count", "wanted"), [(258, 8), (9, 7)])
def test_routing_finds_the_best_among_ties_and_in_one_four(device, count, wanted):
    trial = Trial(site(ops.Route(wanted), [Rows(count)], [2 * wanted], 24))
    logits = np.random.default_rng(0).integers(0, np.arange(1, 25)[:, None] ** 2, (24, count)).astype(np.float32)
    logits[-1] = np.arange(count)
    trial._steps[0].rows[trial.site.inputs.logits] = logits
    routing = trial.run(device, chosen(trial.site).launches)[0][0]
    expected = [sorted(range(count), key=lambda e, row=row: (-row[e], e))[:wanted] for row in logits]
    assert routing[:, :wanted].tolist() == expected
