"""A driver that drops work without an error, or never finishes it, must end in a lost device and never in zeros."""

import itertools
import json
import threading
from contextlib import closing
from dataclasses import replace
from http.client import HTTPConnection
from types import SimpleNamespace

import numpy as np
import pytest

import infer
from backends import engine_of
from devices import require
from infer.backend import DeviceLost
from infer.cli.choice import ModelChoice
from infer.gpu import Dispatch, Receipts, Watchdog
from infer.lang import Element, Kernel, Schedule
from infer.plugins import Plugins
from infer_server.config import Config
from infer_server.http_server import Server, bind
from infer_server.local import LocalModels
from infer_server.routing import RouteTable
from random_models import Shape, write_model

BACKENDS = ["webgpu", "vulkan", "opencl"]
VK_TIMEOUT = 2


class Library:
    """A driver's library, with some of its functions replaced."""

    def __init__(self, library, **replacements):
        self._library = library
        vars(self).update(replacements)

    def __getattr__(self, name):
        return getattr(self._library, name)


def drop_submissions(patch, backend, driver):
    """From here on, the driver accepts submissions and runs nothing of them."""
    if backend == "webgpu":
        patch.setattr(driver.device, "lib", Library(driver.device.lib, wgpuQueueSubmit=lambda *_: None))
    elif backend == "vulkan":
        from infer_vulkan.api import NULL, lib

        only_the_fence = Library(
            lib, vkQueueSubmit=lambda queue, _, __, fence: lib.vkQueueSubmit(queue, 0, NULL, fence)
        )
        patch.setattr("infer_vulkan.queue.lib", only_the_fence)
    else:
        patch.setattr("pyopencl.enqueue_nd_range_kernel", lambda *_: None)


def never_finish(patch, backend, driver):
    """From here on, work stays pending. A wait that has no deadline fails the test, where it would hang."""

    def endless(*_):
        pytest.fail("this wait would never return")

    if backend == "webgpu":
        library = Library(driver.device.lib, wgpuDevicePoll=lambda _, waits, __: endless() if waits else 0)
        patch.setattr(driver.device, "lib", library)
    elif backend == "vulkan":
        from infer_vulkan.api import lib

        def wait_for_fences(*arguments):
            return VK_TIMEOUT if arguments[-1] < 600e9 else endless()

        patch.setattr("infer_vulkan.queue.lib", Library(lib, vkWaitForFences=wait_for_fences, vkQueueWaitIdle=endless))
    else:
        pending = SimpleNamespace(command_execution_status=1, wait=endless)
        patch.setattr("pyopencl.enqueue_copy", lambda *_, is_blocking=True, **__: endless() if is_blocking else pending)
        patch.setattr("pyopencl.CommandQueue.finish", endless)


@pytest.fixture(params=BACKENDS)
def card(request):
    """A software driver that is taken for a real GPU, a buffer of zeros, and a replay that adds 1 to it."""
    backend = request.param
    info = replace(require(backend), kind="gpu")
    with closing(Plugins().backends[backend].open(info, infer.Settings())) as device:
        k = Kernel("add_one", Schedule(4))
        words = k.buffer("words", Element.I32, writable=True)
        words[k.local] += 1
        driver = device.driver
        memory = driver.allocate(16)
        memory.write(np.zeros(4, np.int32))
        (pipeline,) = driver.compile([(k, driver.source(k))])
        replay = driver.record([Dispatch(pipeline, [memory], (1, 1, 1))])
        yield SimpleNamespace(backend=backend, driver=driver, memory=memory, replay=replay)


def count(card):
    return card.memory.read(4).view(np.int32)[0]


def test_one_dropped_submission_among_good_ones_loses_the_device(card, monkeypatch):
    card.replay()
    assert count(card) == 1
    card.replay()
    with monkeypatch.context() as patch:
        drop_submissions(patch, card.backend, card.driver)
        card.replay()
    card.replay()
    for use in (lambda: count(card), card.replay):
        with pytest.raises(DeviceLost, match="dropped work without reporting"):
            use()


@pytest.mark.parametrize("card", ["webgpu", "vulkan"], indirect=True)
def test_a_dropped_read_is_not_taken_for_zeros(card, monkeypatch):
    card.replay()
    assert count(card) == 1
    drop_submissions(monkeypatch, card.backend, card.driver)
    with pytest.raises(DeviceLost):
        count(card)


@pytest.mark.parametrize("card", ["webgpu"], indirect=True)
def test_a_dropped_batch_of_writes_loses_the_device(card, monkeypatch):
    """The library submits pending writes as a command buffer of their own, which Metal can abort alone."""
    assert count(card) == 0
    device = card.driver.device
    with monkeypatch.context() as patch:
        patch.setattr(device, "lib", Library(device.lib, wgpuQueueWriteBuffer=lambda *_: None))
        card.memory.write(np.int32([7]))
        card.replay()
    card.memory.write(np.int32([9]), 4)
    with pytest.raises(DeviceLost):
        count(card)


def test_a_wait_for_a_hung_device_ends_and_so_does_closing(card, monkeypatch):
    assert count(card) == 0
    seconds = itertools.count()
    monkeypatch.setattr("infer.gpu.watchdog.time", SimpleNamespace(monotonic=lambda: next(seconds), sleep=lambda _: 0))
    never_finish(monkeypatch, card.backend, card.driver)
    with pytest.raises(DeviceLost, match=r"has not finished its work after 12\d s"):
        count(card)
    card.driver.close()


def test_many_submissions_between_reads_are_all_accounted_for(card):
    for _ in range(1100):
        card.replay()
    assert count(card) == 1100


def test_a_process_that_was_suspended_does_not_blame_the_device(monkeypatch):
    times = iter([0, 3600])
    answers = iter([False, True])
    monkeypatch.setattr("infer.gpu.watchdog.time", SimpleNamespace(monotonic=lambda: next(times), sleep=lambda _: 0))
    assert Watchdog(SimpleNamespace(name="Card", kind="gpu")).poll(lambda: next(answers), 1)


@pytest.mark.parametrize("was_submitted", [False, True])
def test_an_interrupted_submission_is_not_taken_for_a_dropped_one(was_submitted):
    on_device = np.zeros(2, np.uint32)
    receipts = Receipts(lambda words, offset: on_device[offset // 4 :].put(range(len(words)), words))
    with pytest.raises(KeyboardInterrupt), receipts.submission(is_recording=True):
        on_device[0] += on_device[1] * was_submitted
        raise KeyboardInterrupt
    with receipts.submission(is_recording=True):
        on_device[0] += on_device[1]
    assert receipts.match(on_device.view(np.uint8))


def test_aborted_submissions_fail_the_request_and_the_servers_health_check(tmp_path, monkeypatch):
    def status_of(path, body=None):
        with closing(HTTPConnection(*listener.getsockname(), timeout=60)) as connection:
            headers = {"Content-Type": "application/json"}
            connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
            return connection.getresponse().status

    require("webgpu")
    config = Config()
    choice = ModelChoice(Plugins(), None, "webgpu", None, "exact", {})
    model = infer.load(write_model(tmp_path / "model.gguf", shape=Shape(layers=1)), "webgpu", prefill_chunk=1)
    with bind("127.0.0.1", 0) as listener, LocalModels(choice, config) as models:
        models.add("tiny", model)
        server = Server(models, config, RouteTable(choice.plugins, config))
        listener.listen()
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            assert status_of("/health") == 200
            drop_submissions(monkeypatch, "webgpu", engine_of(model).program.device.driver)
            assert status_of("/v1/completions", {"model": "tiny", "prompt": "a", "max_tokens": 4}) == 503
            assert not model.healthy
            assert status_of("/health") == 503
        finally:
            server.should_exit = True
            thread.join()
