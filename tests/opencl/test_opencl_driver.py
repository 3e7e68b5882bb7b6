"""Memory, recordings and the cache, and how each of the driver's failures reaches a user."""

import dataclasses
import gc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from infer.backend import DeviceLost, Unavailable
from infer.buffers import OutOfMemory
from infer.cache import fingerprint
from infer.errors import InferError
from infer.gpu import Dispatch
from infer.lang import Element, Kernel, Schedule


def successor():
    """y = 3x + 1, with the words reversed."""
    k = Kernel("successor", Schedule(4, words_only=True))
    x, y = k.buffer("x", Element.I32), k.buffer("y", Element.I32, writable=True)
    y[k.local] = 3 * x[3 - k.local] + 1
    return k


def chain(driver, pairs=1):
    """Memory that holds 0 to 3, and a recording that takes it through `successor` twice for each pair."""
    kernel = successor()
    [pipeline] = driver.compile([(kernel, driver.source(kernel))])
    a, b = driver.allocate(16), driver.allocate(16)
    a.write(np.arange(4, dtype=np.int32))
    replay = driver.record([Dispatch(pipeline, [a, b], (1, 1, 1)), Dispatch(pipeline, [b, a], (1, 1, 1))] * pairs)
    return SimpleNamespace(memory=a, other=b, replay=replay, pipeline=pipeline)


def words(memory, count=4):
    return memory.read(4 * count).view(np.int32).tolist()


def check(driver):
    steps = chain(driver)
    steps.replay()
    assert words(steps.memory) == [4, 13, 22, 31]


def failing(cl, status):
    def call(*args, **kwargs):
        raise cl.RuntimeError(cl._cl._ErrorRecord("clCall", getattr(cl.status_code, status), ""))

    return call


def test_dispatches_and_replays_follow_each_other_on_any_thread(driver):
    steps, expected = chain(driver, pairs=125), np.arange(4, dtype=np.int32)
    steps.replay()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(steps.replay).result()
    for _ in range(250):
        expected = 9 * expected + 4
    assert words(steps.memory) == expected.tolist()


def test_transfers_and_freeing_take_their_turn(driver):
    steps, kept = chain(driver), driver.allocate(16)
    steps.replay()
    kept.copy_from(steps.memory, 16)
    steps.memory.write(np.int32([-1]), 8)
    steps.replay()
    steps.other.free()
    assert (words(kept), words(steps.memory)) == ([4, 13, 22, 31], [40, 121, -5, 283])


@pytest.mark.parametrize("count", [0, 1, 100_000])
def test_written_data_is_the_callers_again(driver, count):
    memory, data = driver.allocate(160 * count), np.empty(count, np.int32)
    for n in range(40):
        data[:] = n
        memory.write(data, n * data.nbytes)
    assert words(memory, 40 * count) == np.repeat(np.arange(40), count).tolist()


def test_an_empty_grid_runs_nothing(driver):
    steps = chain(driver)
    driver.record([Dispatch(steps.pipeline, [steps.other, steps.memory], (0, 1, 1))])()
    assert words(steps.memory) == [0, 1, 2, 3]


def test_closing_releases_everything_that_is_still_referred_to(open_driver, cl):
    driver = open_driver()
    context = cl.Context.from_int_ptr(driver._context.int_ptr)
    steps = chain(driver)
    steps.replay()
    driver.close()
    gc.collect()
    assert context.reference_count == 1  # Each queue, buffer, program and event holds one.


def test_a_buffer_beyond_the_largest_allocation_is_refused(open_driver, info):
    driver = open_driver(dataclasses.replace(info, memory=None))
    with pytest.raises(MemoryError):
        driver.allocate(2**50)
    check(driver)


def test_no_more_is_promised_than_the_device_has(open_driver, info):
    driver = open_driver(dataclasses.replace(info, memory=1024))
    first = driver.allocate(1024)
    with pytest.raises(MemoryError):
        driver.allocate(16)
    first.free()
    driver.allocate(1024)


@pytest.mark.parametrize("status", ["MEM_OBJECT_ALLOCATION_FAILURE", "OUT_OF_RESOURCES"])
def test_a_shortage_at_first_use_is_found_when_allocating(driver, cl, monkeypatch, status):
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(cl, "enqueue_copy", failing(cl, status))
        driver.allocate(16)
    check(driver)


def test_a_shortage_at_launch_gives_the_size(driver, cl, monkeypatch):
    steps = chain(driver)
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", failing(cl, "MEM_OBJECT_ALLOCATION_FAILURE"))
    with pytest.raises(OutOfMemory, match="32 bytes"):
        steps.replay()


@pytest.mark.parametrize("status", ["OUT_OF_RESOURCES", "EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST"])
def test_a_lost_device_stays_lost_and_still_closes(driver, cl, monkeypatch, status):
    steps = chain(driver)
    with monkeypatch.context() as patch:
        patch.setattr(cl.CommandQueue, "finish", failing(cl, "INVALID_COMMAND_QUEUE"))
        patch.setattr(cl, "enqueue_copy", failing(cl, status))
        with pytest.raises(DeviceLost, match=status):
            steps.memory.read(16)
    for call in (steps.replay, lambda: driver.allocate(16), lambda: steps.memory.write(np.int32([1]))):
        with pytest.raises(DeviceLost):
            call()
    monkeypatch.setattr(cl.CommandQueue, "finish", failing(cl, "INVALID_COMMAND_QUEUE"))
    driver.close()


def test_a_device_that_will_not_open_is_named(open_driver, info, cl, monkeypatch):
    monkeypatch.setattr(cl, "Context", failing(cl, "DEVICE_NOT_AVAILABLE"))
    with pytest.raises(Unavailable, match="DEVICE_NOT_AVAILABLE") as raised:
        open_driver()
    assert info.name in str(raised.value)


def test_a_compile_failure_names_the_kernel_and_gives_the_log(driver):
    kernel = successor()
    with pytest.raises(InferError, match=r"(?s)kernel successor.*no_such_function"):
        driver.compile([(kernel, driver.source(kernel).replace("get_local_id", "no_such_function"))])


def test_a_kernel_that_cannot_have_its_workgroup_is_refused_at_load(driver, cl, monkeypatch):
    monkeypatch.setattr(cl.Kernel, "get_work_group_info", lambda *args: 2)
    with pytest.raises(InferError, match=r"successor needs workgroups of 4.*workgroups of 2"):
        chain(driver)


@pytest.fixture
def cached_binary(open_driver, monkeypatch, tmp_path):
    monkeypatch.setenv("INFER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("infer_opencl.compiler.SELF_CACHING", frozenset())
    open_driver().record([])
    receipt = set(tmp_path.glob("opencl/*/*.bin"))
    check(open_driver())
    [entry] = set(tmp_path.glob("opencl/*/*.bin")) - receipt
    return entry


def test_a_cached_kernel_is_not_compiled_again(cached_binary, open_driver, monkeypatch):
    monkeypatch.delattr("infer_opencl.compiler.Compiler._from_source")
    check(open_driver())


def test_a_damaged_binary_does_no_harm(cached_binary, open_driver):
    cached_binary.write_bytes(cached_binary.read_bytes()[:100])
    check(open_driver())


def test_a_binary_that_the_driver_refuses_does_no_harm(cached_binary, open_driver):
    foreign = b"from another version of the driver" * 10
    cached_binary.rename(cached_binary.with_stem(fingerprint(foreign))).write_bytes(foreign)
    check(open_driver())
