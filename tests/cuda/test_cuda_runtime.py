"""Memory, graphs, discovery and errors of the CUDA plugin."""

import inspect
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import numpy as np
import pytest

from cuda_shim import Card, CudaError, EmulatedBackend, Nvrtc, emulated_cuda
from infer.backend import DeviceLost, Limits, Unavailable
from infer.errors import InferError
from infer.gpu import WATCHDOG_WORK, Dispatch, Feature
from infer.lang import Element, Kernel, Schedule
from infer.plugins import Plugins
from infer_cuda.compiler import Compiler
from infer_cuda.dialect import CudaC
from infer_cuda.stream import STAGING


def doubling():
    k = Kernel("twice plus one", Schedule(4, words_only=True))
    x = k.buffer("x", Element.I32, writable=True)
    x[k.local] = 2 * x[k.local] + 1
    return k


def recording(driver, times):
    memory = driver.allocate(16)
    memory.write(np.zeros(4, np.int32))
    [pipeline] = driver.compile([(doubling(), driver.source(doubling()))])
    dispatches = [Dispatch(pipeline, [memory], (1, 1, 1))] * times + [Dispatch(pipeline, [memory], (1, 0, 1))]
    return memory, driver.record(dispatches)


def first(memory):
    return memory.read(4).view(np.int32)[0]


def test_writes_copies_and_replays_keep_their_order(driver):
    (memory, replay), copy = recording(driver, 3), driver.allocate(16)
    replay()
    copy.copy_from(memory, 16)
    memory.write(np.array([10], np.int32))
    replay()
    assert (first(copy), first(memory)) == (7, 87)


@pytest.mark.parametrize("nbytes", [16, STAGING // 2 + 16, STAGING, STAGING + 16])
def test_data_is_the_callers_again_after_a_write(driver, nbytes):
    memory, data = driver.allocate(3 * nbytes), np.empty((2, nbytes // 8), np.int32)
    for n in range(3):
        data[:] = n
        memory.write(data, n * nbytes)
    data[:] = -1
    np.testing.assert_array_equal(memory.read(3 * nbytes).view(np.int32), np.repeat([0, 1, 2], nbytes // 4))


def test_another_thread_may_take_over(driver):
    memory, replay = recording(driver, 2)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(replay).result()
    assert first(memory) == 3


def test_freeing_waits_for_the_launches_before_it(driver):
    (memory, replay), (other, _) = recording(driver, 1), recording(driver, 0)
    replay()
    memory.free()
    assert first(other) == 0


def test_a_dropped_recording_is_destroyed(emulate):
    driver, card = emulate()
    for _ in range(5):
        driver.record([])
    assert [held.kind for held in card.held.values()] == ["stream", "pinned", "executable"]


def test_opening_and_closing_leaks_nothing(emulate):
    for _ in range(50):
        driver, card = emulate()
        memory, replay = recording(driver, 1)
        replay()
        driver.close()
        memory.free()
        assert not card.held
    with pytest.raises(InferError, match="has been closed"):
        replay()


def test_a_full_device_raises_memory_error_and_goes_on(driver):
    with pytest.raises(MemoryError):
        driver.allocate(2**45)
    memory, replay = recording(driver, 1)
    replay()
    assert first(memory) == 1


def test_a_lost_device_says_so_and_still_closes(emulate):
    driver, card = emulate()
    memory, replay = recording(driver, 1)
    card.fault = 702
    for call in (replay, lambda: first(memory), lambda: driver.allocate(16), lambda: driver.record([])):
        with pytest.raises(DeviceLost, match="was lost"):
            call()
    memory.free()
    driver.close()


def test_a_refused_launch_ends_the_capture(driver):
    memory, replay = recording(driver, 1)
    [pipeline] = driver.compile([(doubling(), driver.source(doubling()))])
    with pytest.raises(InferError, match="CUDA failed"):
        driver.record([Dispatch(pipeline, [memory], (1, 65536, 1))])
    replay()
    assert first(memory) == 1


def test_a_compile_error_names_the_kernel(nvrtc):
    with pytest.raises(InferError, match=r"(?s)kernel broken.*nonsense"):
        Compiler(nvrtc, 80).cubins([("broken", "nonsense")])


def test_cubins_are_cached_by_architecture_and_survive_damage(nvrtc, tmp_path, monkeypatch):
    monkeypatch.setenv("INFER_CACHE_DIR", str(tmp_path))
    sources = [("doubling", CudaC().source(doubling()))]
    cubins = Compiler(nvrtc, 80).cubins(sources)
    [entry] = tmp_path.rglob("*.cubin/*")
    entry.write_bytes(b"damaged")
    assert Compiler(nvrtc, 80).cubins(sources) == cubins != Compiler(nvrtc, 90).cubins(sources)
    monkeypatch.setattr(Compiler, "compile", None)
    assert Compiler(nvrtc, 80).cubins(sources) == cubins


def test_features_and_limits_follow_the_card(emulate):
    emulate()
    [turing], [ampere] = EmulatedBackend(architecture=75, watchdog=True).devices(), EmulatedBackend().devices()
    assert (Feature.MATRIX in turing.features, turing.tile, turing.limits.work) == (False, None, WATCHDOG_WORK)
    assert (Feature.MATRIX in ampere.features, ampere.tile, ampere.limits.work) == (True, (16, 8, 16), Limits().work)
    with pytest.raises(Unavailable, match=r"is sm_61.*\[cuda12\]"):
        EmulatedBackend(architecture=61).devices()


@pytest.mark.parametrize(
    ("version", "advice"), [(0, "no NVIDIA driver"), (12040, "is for CUDA 12.4"), (13000, "CUDA_VISIBLE_DEVICES")]
)
def test_having_no_device_comes_with_advice(emulate, version, advice):
    def fail():
        raise CudaError(35)

    emulate()
    backend = EmulatedBackend()
    backend.runtime.getDeviceCount, backend.runtime.driverGetVersion = fail, lambda: version
    with pytest.raises(Unavailable, match=advice):
        backend.devices()


def test_without_cupy_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy_backends.cuda.api.runtime", None)
    with pytest.raises(Unavailable, match=r"infer-framework\[cuda"):
        Plugins().backends["cuda"].devices()


def test_finding_no_card_is_quiet_and_imports_little():
    script = """
import sys
from infer.backend import Unavailable
from infer_cuda.backend import CudaBackend
try:
    CudaBackend().devices()
except Unavailable:
    print("cupy" in sys.modules)
"""
    environment = {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert (result.stdout, result.stderr) == ("False\n", "")


def test_the_emulated_device_is_offered_only_on_request(emulate):
    emulate()
    with emulated_cuda():
        assert [device.kind for device in Plugins().backends["cuda"].devices()] == ["emulated"]
    assert not isinstance(Plugins().backends["cuda"], EmulatedBackend)


def test_the_shim_has_cupys_own_names_and_signatures(nvrtc):
    modules = [nvrtc, *(import_module(f"cupy_backends.cuda.api.{name}") for name in ("runtime", "driver"))]
    for name, ours in {**vars(Card), **vars(Nvrtc)}.items():
        if not name.startswith("_") and name != "launch_ex":  # That one is called through ctypes.
            theirs = next(getattr(module, name) for module in modules if hasattr(module, name))
            if isinstance(ours, int):
                assert ours == theirs, name
            elif inspect.isfunction(ours):
                listed = theirs.__doc__.partition("(")[2].partition(")")[0]
                assert len(inspect.signature(ours).parameters) - 1 == len(listed.split(",")) * bool(listed), name
