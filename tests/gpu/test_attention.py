"""Attention in steps that mix prompts, drafts and decoding, with the schedules of real cards."""

from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import pytest

from attention_steps import MIXED, StepsTrial, attention_site
from devices import usable
from emulated_card import EmulatedCard
from infer.compiler.kernel_choice import KernelChoice, attempt, choose, matching_candidates
from infer.gpu import gpu_candidates
from infer.kernels import Candidate
from infer.plugins import Plugins
from infer.settings import Settings
from infer_cuda.candidates import candidates as cuda_candidates

thorough = pytest.mark.thorough
TENSOR_CORES = "flash, tensor cores"
COOPERATIVE = "flash, matrix units"
FLASH = "flash, subgroups"


@contextmanager
def running(card, name, where):
    """Gives a function that runs a trial with one candidate, on a backend or an `EmulatedCard`."""
    with usable(getattr(card, "on", card)) as info:
        plugins = card.plugins if isinstance(card, EmulatedCard) else Plugins()
        info = getattr(card, "info", info)
        (candidate,) = (each for each in matching_candidates(where, plugins.kernels(info)) if each.name == name)
        choice = attempt(where, candidate, info)
        assert isinstance(choice, KernelChoice), choice
        with closing(plugins.backends[info.backend].open(info, where.settings)) as device:
            yield lambda trial: trial.run(device, choice.launches)


def assert_meets_definition(card, name, trial):
    with running(card, name, trial.site) as run:
        needs = frozenset({"matrix"} if name in (TENSOR_CORES, COOPERATIVE) else ())
        trial.check(run(trial), trial.definition, Candidate(name, None, list, needs=needs))


SHAPES = {
    "heads of 128": attention_site(4, 1, 128, norms=2),
    "a group of seven": attention_site(7, 1, 64),
    "a group of 24": attention_site(24, 1, 16),
    "heads of 256, with normed values": attention_site(2, 1, 256, norms=3, window=100),
    "heads of 72, both ways": attention_site(2, 2, 72, causal=False),
    "a window both ways": attention_site(2, 1, 80, window=20, causal=False),
    "a soft cap": attention_site(4, 2, 96, cap=1.5, window=37),
    "sinks": attention_site(8, 1, 64, norms=2, window=128, sinks=True),
    "a q8 cache": attention_site(4, 2, 64, kv_dtype="q8", window=90),
    "a q4 cache": attention_site(2, 1, 40, kv_dtype="q4"),
}


@thorough
@pytest.mark.parametrize("name", [TENSOR_CORES, COOPERATIVE, FLASH])
@pytest.mark.parametrize("shape", SHAPES)
def test_mixed_steps_meet_the_definition(shape, name):
    assert_meets_definition("cuda", name, StepsTrial(SHAPES[shape]))


@thorough
@pytest.mark.parametrize("name", [TENSOR_CORES, FLASH])
def test_heads_of_512_meet_the_definition(name):
    assert_meets_definition("cuda", name, StepsTrial(attention_site(8, 1, 512, 40), [{"a": 39, "b": 1}, {"a": 30}]))


@thorough
@pytest.mark.parametrize(("subgroup", "tile"), [(32, (16, 16, 16)), (64, (16, 16, 16)), (16, (8, 16, 16))])
def test_cooperative_matrices_of_other_shapes_meet_the_definition(subgroup, tile):
    assert_meets_definition(EmulatedCard(subgroup, tile), COOPERATIVE, StepsTrial(attention_site(4, 2, 40)))


@thorough
@pytest.mark.parametrize("name", [TENSOR_CORES, FLASH])
def test_a_step_may_have_more_sequences_than_the_grid_has_tiles(name):
    steps = [{f"stream {n}": 1 for n in range(400)}] * 2
    assert_meets_definition("cuda", name, StepsTrial(attention_site(2, 1, 16, 400), steps))


@thorough
@pytest.mark.parametrize("rows", [1, 8])
def test_a_small_binding_leaves_room_for_few_splits(rows):
    where = attention_site(2, 1, 32, rows, settings=Settings(deterministic=rows > 1))
    trial = StepsTrial(where, [{"long": rows}] * (200 // rows))
    with usable("cuda") as info, closing(Plugins().backends["cuda"].open(info, where.settings)) as device:
        small = info.restricted(Settings(limits={"binding": 1200}))
        trial.check(trial.run(device, choose(where, gpu_candidates(small), small).launches), trial.definition)


HARD = attention_site(4, 2, 16)


def hard_inputs(name, tokens):
    """Queries beyond the range of a half, scores that keep rising by far, and a neighbour of NaN."""
    queries, keys, values = tokens.values()
    if name == "draft":
        # Both are exact as halves, once the queries are scaled.
        queries[:] = queries.astype(np.float16).astype(np.float32) * 2.0**18
        keys[:] = np.round(keys * 8) * 2.0**-21
    if name == "long":
        queries[:, ::16] = 4.0
        keys[:, ::16] = np.arange(len(keys))[:, None] // 50 * 11.0
    if name == "short":
        keys[:] = values[:] = np.nan


@pytest.mark.parametrize(
    ("card", "name"),
    [
        ("cuda", TENSOR_CORES),
        pytest.param("cuda", COOPERATIVE, marks=thorough),
        pytest.param("cuda", FLASH, marks=thorough),
        pytest.param(EmulatedCard(32, (16, 16, 16)), COOPERATIVE, marks=thorough, id="card-matrix"),
    ],
)
def test_large_queries_rising_scores_and_another_sequences_nan_do_no_harm(card, name):
    trial = StepsTrial(HARD, alter=hard_inputs)
    with running(card, name, HARD) as run:
        results = run(trial)
    for sequence in ("long", "draft", "new"):
        trial.check(*([[trial.of_sequence(each, sequence)]] for each in (results, trial.definition)))
    assert np.isnan(trial.of_sequence(results, "short")).all()


@pytest.mark.parametrize(
    ("card", "options"),
    [
        ("cuda", {"norms": 3, "window": 70}),
        pytest.param("vulkan", {}, marks=thorough),
        pytest.param("opencl", {"kv_dtype": "q8", "norms": 2}, marks=thorough),
    ],
)
def test_deterministic_rows_are_bit_identical_alone_in_a_small_step_and_in_a_large_one(card, options):
    length = sum(step.get("long", 0) for step in MIXED)
    cuts = {1: [{"long": 1}] * length, 8: [{"new": 1, "long": 7}] * (length // 7), 80: MIXED}
    outputs = []
    for rows, steps in cuts.items():
        where = attention_site(2, 1, 32, rows, settings=Settings(deterministic=True), **options)
        trial = StepsTrial(where, steps)
        trial._avoid_ties = lambda *_: None  # It would draw other keys for each cut.
        with running(card, "flash", where) as run:
            outputs.append(trial.of_sequence(run(trial), "long"))
    assert np.isfinite(outputs[0]).all()
    for other in outputs[1:]:
        assert np.array_equal(other, outputs[0][: len(other)])


@pytest.mark.parametrize(
    ("rows", "settings", "kv_dtype", "takes_matrices"),
    [
        (64, {}, "f16", True),
        (64, {}, "q8", True),
        (1, {}, "f16", False),
        (64, {}, "f32", False),
        (64, {"deterministic": True}, "f16", False),
        (64, {"activations": "f32"}, "f16", False),
    ],
)
def test_matrix_units_take_steps_of_several_rows_unless_the_bits_matter(rows, settings, kv_dtype, takes_matrices):
    where = attention_site(2, 1, 16, rows, kv_dtype, settings=Settings(**settings))
    info = replace(EmulatedCard(32, (16, 8, 16)).info, kind="gpu")
    for candidates, name in ((gpu_candidates, COOPERATIVE), (cuda_candidates, TENSOR_CORES)):
        assert choose(where, candidates(info), info).candidate.name == (name if takes_matrices else FLASH)
