"""Submissions stay far below a watchdog's 2 s on a GPU of any speed, and a fast one pays nothing for that."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backends import engine_of
from infer.backend import Limits
from infer.engine.engine import BatchEntry
from infer.model.loading import load_with
from infer.plugins import Plugins
from infer.runtime.submission_sizes import START_WORK, SubmissionSizer, Timing, cut
from random_models import Shape, write_model
from simulated_devices import Clock, Simulated

GIGA = 10**9
SHAPE = Shape(layers=4, width=512, mlp_width=4096, heads=8, kv_heads=2, head_dim=64, vocab=16384, context=65536)
BUCKETS = [1, 8, 64, 512]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "model.gguf", shape=SHAPE, formats="Q4_0")


@pytest.fixture
def load(path, monkeypatch):
    """Gives a simulated GPU of some speed, and the engine of a model on it."""
    models = []
    clock = Clock()
    monkeypatch.setattr("infer.runtime.submissions.perf_counter", clock)

    def load(speed, attention_slowdown=1, chosen=None, **description):
        card = Simulated("card", clock, speed, 18 / 32, description, attention_slowdown * 2 * 8 * 64)
        models.append(load_with(Plugins({"card": card}), path, "card", None, "default", chosen or {}))
        return card, engine_of(models[-1])

    yield load
    for model in models:
        model.close()


def prefill(engine, table, length, *, scores=False):
    while table.length < length:
        rows = min(engine.token_budget(table.length), length - table.length)
        with engine.step([BatchEntry(table, [1] * rows, rows if scores else 0)]):
            pass


def decode(engine, table, steps):
    for _ in range(steps):
        with engine.step([BatchEntry(table, [1])]):
            pass


def test_a_slow_gpu_gets_short_submissions_and_fewer_rows(load):
    # A step of 512 rows would take 3.6 s here, and its gate and up projection alone 0.5 s.
    card, engine = load(4 * GIGA)
    with engine.sequence() as table:
        prefill(engine, table, 1024)
        decode(engine, table, 4)
    assert 0.05 < max(card.submissions) < 0.2
    assert 64 < engine.token_budget(0) < 256


def test_the_head_takes_fewer_rows_on_a_slow_gpu(load):
    card, engine = load(GIGA // 2)
    with engine.sequence() as table:
        prefill(engine, table, 64, scores=True)
    assert max(card.submissions) < 0.2
    assert engine.program.capacity.head_buckets[-1] <= 0.15 * card.speed / (16384 * 512)


def test_attention_that_is_far_slower_than_estimated_is_found_as_the_context_grows(load):
    card, engine = load(200 * GIGA, attention_slowdown=30)
    with engine.sequence() as table:
        prefill(engine, table, 16384)
    assert max(card.submissions) < 0.5
    assert max(card.submissions[-20:]) < 0.3


def test_a_fast_card_takes_whole_steps_from_the_first_and_is_not_waited_for(load):
    card, engine = load(50_000 * GIGA, cores=132)
    assert engine.token_budget(0) == 2048
    with engine.sequence() as table:
        card.submissions.clear()
        prefill(engine, table, 2100)
        assert len(card.submissions) == 2
        decode(engine, table, 4)
        before = card.recordings, card.waits, len(card.submissions)
        decode(engine, table, 50)
    assert (card.recordings, card.waits, len(card.submissions)) == (before[0], before[1] + 50, before[2] + 50)


def test_a_stall_in_the_first_prompt_does_not_slow_the_later_ones(load, monkeypatch):
    card, engine = load(50_000 * GIGA)
    pauses = itertools.chain([0], itertools.repeat(600))  # The process is suspended while the first step is timed.
    monkeypatch.setattr("infer.runtime.submissions.perf_counter", lambda: card.clock.now + next(pauses))
    with engine.sequence() as table:
        prefill(engine, table, 512, scores=True)
        assert engine.token_budget(512) < 512
        prefill(engine, table, 1024)
    assert engine.token_budget(0) == 512


def test_a_card_with_no_watchdog_is_never_timed(load):
    card, engine = load(GIGA * 10, limits=Limits())
    with engine.sequence() as table:
        prefill(engine, table, 512)
    assert (card.waits, card.recordings, len(card.submissions)) == (0, 1, 1)


@pytest.mark.parametrize("context", [4096, None])
def test_a_gpus_large_chunk_gives_way_before_weights_move_or_the_context_shrinks(load, caplog, context):
    _, small = load(GIGA * 10**4, chosen={"context": 4096, "prefill_chunk": 256}, cores=132)
    (portion,) = small.portions
    limit = portion.weight_bytes + portion.cache_bytes + portion.scratch_bytes
    _, engine = load(GIGA * 10**4, chosen={"context": context, "memory_limit": limit}, cores=132)
    assert (engine.chunk, engine.context, len(engine.portions)) == (256, 4096, 1)
    assert "prefill_chunk" not in caplog.text


def test_the_first_probe_is_one_row_and_none_is_long():
    rows_timed = []
    sizer = SubmissionSizer(2**42, measures=True)
    assert sizer.limit(512) == START_WORK
    sizer.probe(BUCKETS, lambda _: 10**8, lambda rows: rows_timed.append(rows) or rows * 0.01)
    assert rows_timed == [1, 2]
    assert sizer.max_rows(BUCKETS, lambda _: 10**8) == 10


def test_a_slow_first_run_is_forgiven():
    sizer = SubmissionSizer(2**42, measures=True)
    seconds = itertools.chain([3.0], itertools.repeat(0.1))
    while sizer.is_due("step", 512, 512):
        sizer.observe("step", 512, 512, [Timing(2**38, next(seconds))])
    assert sizer.limit(512) == 2**38


def test_the_slowest_kind_of_kernel_sets_the_limit_though_another_took_longer():
    sizer = SubmissionSizer(2**42, measures=True)
    sizer.observe("step", 512, 512, [Timing(2**38, 0.1), Timing(2**35, 0.05), Timing(1, 0.006)])
    assert sizer.limit(512) == 2**36


def test_a_brief_run_never_lowers_the_limit():
    sizer = SubmissionSizer(2**42, measures=True)
    sizer.observe("step", 512, 512, [Timing(2**38, 0.1)])
    sizer.observe("one node", 512, 512, [Timing(2**28, 0.001)])
    assert sizer.limit(512) == 2**38


@settings(max_examples=25)
@given(st.lists(st.floats(1e-4, 1.9), min_size=1))
def test_however_times_vary_runs_are_timed_only_a_few_times_for_each_doubling(times):
    sizer = SubmissionSizer(2**40, measures=True)
    seconds = itertools.cycle(times)
    timed = 0
    for size in range(512, 8192, 16):
        if sizer.is_due("step", 1, size):
            timed += 1
            sizer.observe("step", 1, size, [Timing(2**36, next(seconds))])
        assert 0 < sizer.limit(1) <= 2**40
    assert 4 <= timed <= 4 * 3


@given(st.lists(st.integers(0, 30), min_size=1), st.integers(1, 50))
def test_cuts_keep_the_order_and_only_a_single_launch_may_pass_the_limit(works, limit):
    cuts = cut(works, limit)
    assert [index for each in cuts for index in each] == list(range(len(works)))
    for each in cuts:
        inside = [works[index] for index in each if works[index]]
        assert sum(inside) <= limit or len(inside) == 1
