import gc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from infer.backend import DeviceLost
from infer.buffers import OutOfMemory, PoolError
from infer.errors import InferError
from infer.gpu import Dispatch
from infer.lang import Element, Kernel, Schedule, where
from infer_vulkan import routines
from infer_vulkan.dialect import to_spirv
from infer_vulkan.quirks import LOOP_LIMIT, Quirks, find_quirks

OUT_OF_DEVICE_MEMORY, DEVICE_LOST, UNKNOWN = -2, -4, -13


class Spy:
    """Stands before the library: it counts calls, and gives the results in `faults` instead of making them."""

    def __init__(self, library):
        self.library, self.calls, self.faults = library, Counter(), {}

    def __getattr__(self, name):
        def call(*arguments):
            if name in self.faults:
                return self.faults[name]
            self.calls[name] += 1
            return getattr(self.library, name)(*arguments)

        return call

    @property
    def alive(self):
        """Objects that were made and not destroyed, by kind. What comes from a pool goes with it."""
        kinds = {name.removeprefix("vkCreate") for name in self.calls if name.startswith("vkCreate")}
        counts = {kind: self.calls[f"vkCreate{kind}"] - self.calls[f"vkDestroy{kind}"] for kind in kinds}
        counts["Pipeline"] = counts.pop("ComputePipelines", 0) - self.calls["vkDestroyPipeline"]
        counts["Memory"] = self.calls["vkAllocateMemory"] - self.calls["vkFreeMemory"]
        return {kind: count for kind, count in counts.items() if count}


@pytest.fixture
def spy(open_driver, monkeypatch):
    from infer_vulkan.api import lib

    gc.collect()
    spy = Spy(lib)
    for module in ("api", "commands", "driver", "heap", "pipelines", "queue", "recording", "stamps"):
        monkeypatch.setattr(f"infer_vulkan.{module}.lib", spy)
    return spy


def adding():
    """y += x"""
    k = Kernel("adding", Schedule(4))
    x, y = k.buffer("x", Element.I32), k.buffer("y", Element.I32, writable=True)
    y[k.local] = y[k.local] + x[k.local]
    return k


def filled(driver, *values):
    memories = [driver.allocate(16) for _ in values]
    for memory, value in zip(memories, values, strict=True):
        memory.write(np.full(4, value, np.int32))
    return memories


def additions(driver, *pairs):
    (pipeline,) = driver.compile([(adding(), driver.source(adding()))])
    return driver.record([Dispatch(pipeline, pair, (1, 1, 1)) for pair in pairs])


def first(memory):
    return memory.read(4).view(np.int32)[0]


def test_transfers_larger_than_the_staging_buffer_arrive_whole(driver):
    from infer_vulkan.queue import STAGING_BYTES

    data = np.arange(STAGING_BYTES // 2 + 12, dtype=np.int32)
    source, target = driver.allocate(data.nbytes), driver.allocate(data.nbytes)
    source.write(data[3:], 12)
    source.write(data[:3])
    target.copy_from(source, data.nbytes)
    target.copy_from(source, 0)
    assert np.array_equal(target.read(data.nbytes).view(np.int32), data)


def test_writes_replays_copies_and_frees_take_turns(driver):
    x, y, snapshot = filled(driver, 0, 0, 0)
    replay, step = additions(driver, (x, y)), np.empty(4, np.int32)
    for value in range(1, 101):
        step[:] = value
        x.write(step)
        replay()
        if value == 10:
            snapshot.copy_from(y, 16)
    x.free()
    filled(driver, -1)
    assert (first(snapshot), first(y)) == (55, 5050)


def test_only_dispatches_that_depend_on_others_wait(driver):
    from infer_vulkan.pipelines import Pipeline
    from infer_vulkan.recording import must_wait

    pairs = ["ab", "ac", "cd", "ac", "bc"]  # Apart; then a read after a write, a write after a read, and two writes.
    dispatches = [Dispatch(Pipeline(None, None, (False, True)), pair, (1, 1, 1)) for pair in pairs]
    assert must_wait(dispatches) == [False, False, True, True, True]
    memories = dict(zip("abcd", filled(driver, 1, 10, 100, 1000), strict=True))
    additions(driver, *([memories[name] for name in pair] for pair in pairs))()
    assert [first(memory) for memory in memories.values()] == [1, 11, 113, 1101]


def test_a_step_is_one_submission_and_makes_nothing(spy, driver):
    x, y = filled(driver, 1, 0)
    replay = additions(driver, *[(x, y)] * 250)
    first(y)
    spy.calls.clear()
    x.write(np.ones(4, np.int32))
    replay()
    assert spy.calls["vkQueueSubmit"] == 1
    assert not [name for name in spy.calls if any(word in name for word in ("Create", "Allocate", "Wait", "Dispatch"))]
    assert first(y) == 250


def test_any_thread_may_take_its_turn(driver):
    x, y = filled(driver, 2, 3)
    with ThreadPoolExecutor(1) as other:
        other.submit(additions(driver, (x, y))).result()
    driver.record([])()
    assert first(y) == 5


def test_small_buffers_share_allocations_and_give_them_back(spy, driver):
    before = spy.alive
    memories = filled(driver, *range(5000))
    assert spy.alive["Memory"] <= before["Memory"] + 1
    assert [first(memory) for memory in memories[::499]] == list(range(0, 5000, 499))
    for memory in memories:
        memory.free()
    assert spy.alive == before


def test_a_dropped_recording_finishes_and_is_then_let_go(spy, driver):
    x, y = filled(driver, 2, 3)
    additions(driver, (x, y))()
    assert first(y) == 5
    assert "DescriptorPool" not in spy.alive


def test_opening_and_closing_leaks_nothing(spy, open_driver):
    for _ in range(50):
        driver = open_driver()
        replay = additions(driver, filled(driver, 1, 2))
        driver.close()
        assert spy.alive == {}
    driver.close()
    with pytest.raises(InferError, match="closed"):
        replay()


def test_a_driver_that_is_dropped_closes_itself(spy, open_driver):
    filled(open_driver(), 1)
    gc.collect()
    assert spy.alive == {}


def test_misused_memory_is_an_error_and_not_a_crash(driver):
    (memory,) = filled(driver, 1)
    with pytest.raises(ValueError, match="do not fit"):
        memory.write(np.zeros(4, np.int32), 4)
    memory.free()
    with pytest.raises(PoolError, match="freed"):
        memory.read(4)


def test_a_full_device_gives_memory_error_and_goes_on_working(spy, driver, info):
    before, piece, held = spy.alive, min(info.limits.binding, info.memory // 64 // 16 * 16), []
    spy.faults["vkAllocateMemory"] = OUT_OF_DEVICE_MEMORY
    with pytest.raises(MemoryError):
        driver.allocate(piece)
    assert spy.alive == before
    spy.faults.clear()
    if info.kind == "software":  # Its memory costs nothing until it is written, and it never refuses any.
        with pytest.raises(MemoryError):
            held.extend(driver.allocate(piece) for _ in range(info.memory // piece + 1))
        held.pop().free()
    assert first(*filled(driver, 7)) == 7


@pytest.mark.parametrize(
    ("call", "result", "error"),
    [
        ("vkQueueSubmit", DEVICE_LOST, DeviceLost),
        ("vkWaitForFences", DEVICE_LOST, DeviceLost),
        ("vkQueueSubmit", OUT_OF_DEVICE_MEMORY, OutOfMemory),
    ],
)
def test_a_failed_queue_stays_failed_and_can_be_closed(spy, driver, call, result, error):
    x, y = filled(driver, 1, 2)
    replay = additions(driver, (x, y))
    spy.faults[call] = result
    with pytest.raises(error):
        first(y)
    spy.faults.clear()
    for use in (replay, lambda: first(y), lambda: driver.allocate(16)):
        with pytest.raises(error):
            use()
    x.free()
    driver.close()
    assert spy.alive == {}


def test_a_failure_to_open_leaks_nothing(spy, open_driver):
    spy.faults["vkAllocateMemory"] = OUT_OF_DEVICE_MEMORY
    with pytest.raises(OutOfMemory):
        open_driver()
    assert spy.alive == {}


def test_a_failure_to_compile_names_the_kernel(spy, driver):
    spy.faults["vkCreateComputePipelines"] = UNKNOWN
    with pytest.raises(InferError, match="cannot compile the kernel adding"):
        additions(driver)


def test_pipelines_are_cached_and_a_damaged_entry_is_replaced(spy, driver, tmp_path, monkeypatch):
    monkeypatch.setenv("INFER_CACHE_DIR", str(tmp_path))
    additions(driver)
    spy.calls.clear()
    additions(driver)
    assert not spy.calls["vkGetPipelineCacheData"]
    (entry,) = tmp_path.glob("vulkan/*/*")
    entry.write_bytes(b"rubbish" * 10)
    x, y = filled(driver, 2, 3)
    additions(driver, (x, y))()
    assert first(y) == 5
    assert spy.calls["vkGetPipelineCacheData"]


def test_a_long_loop_is_right_or_an_error(driver, run):
    k = Kernel("long")
    count, total = k.buffer("count", Element.I32, writable=True), k.variable(0)
    for _ in k.loop(0, 3):
        for _ in k.loop(0, count[0]):
            total.value += 1
    count[0] = total.value
    assert run(k, np.array([LOOP_LIMIT // 4], np.int32))[0] == LOOP_LIMIT // 4 * 3
    if driver.quirks.cuts_loops:
        with pytest.raises(InferError, match="65,535 loop iterations"):
            run(k, np.array([LOOP_LIMIT // 2], np.int32))
    else:
        assert run(k, np.array([LOOP_LIMIT // 2], np.int32))[0] == LOOP_LIMIT // 2 * 3


def test_loose_conversions_of_halves_are_noticed_and_replaced(run):
    def flushing(bits):
        return routines.from_half(where((bits & 0x7C00) == 0, 0, bits))

    def truncating(low, high):
        return routines.pack_halves(low * (1 - 2**-11), high * (1 - 2**-11))

    def found(replacements):
        def on_the_device(kernel, words):
            return run(kernel, words, code=to_spirv(kernel, replacements))[0]

        quirks = find_quirks(on_the_device)
        return quirks.flushes_halves, quirks.misrounds_halves

    exact = Quirks(flushes_halves=True, misrounds_halves=True).replacements
    assert found(exact) == (False, False)
    assert found({**exact, "from_half": flushing}) == (True, False)
    assert found({**exact, "pack_halves": truncating}) == (False, True)
