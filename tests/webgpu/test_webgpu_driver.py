import gc
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from infer.backend import DeviceLost, Unavailable
from infer.buffers import OutOfMemory, PoolError
from infer.errors import InferError
from infer.gpu import Dispatch
from infer.lang import Element, Kernel, Schedule
from infer_webgpu import memory as memory_module
from infer_webgpu import probes
from infer_webgpu.adapters import fixed_subgroup
from infer_webgpu.driver import WebGpuDriver

OPEN = """
import numpy as np
from infer_webgpu.backend import WebGpuBackend
from infer_webgpu.driver import WebGpuDriver
info = WebGpuBackend().devices()[0]
"""


def python(code, **variables):
    """What a fresh process prints. It must end well, and say nothing on stderr."""
    environment = {name: value for name, value in os.environ.items() if name != "XDG_RUNTIME_DIR"} | variables
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def add_one(driver):
    k = Kernel("add_one", Schedule(4))
    x, y = k.buffer("x", Element.I32), k.buffer("y", Element.I32, writable=True)
    y[k.local] = x[k.local] + 1
    return driver.compile([(k, driver.source(k))])[0]


def words(memory, count=4):
    return memory.read(4 * count).view(np.int32).tolist()


@pytest.fixture
def counter(driver, upload):
    """A buffer, and a replay that adds 100 to it by as many dispatches, each of which needs the one before."""
    a, b, pipeline = upload(np.zeros(4, np.int32)), driver.allocate(16), add_one(driver)
    return a, driver.record([Dispatch(pipeline, pair, (1, 1, 1)) for pair in [(a, b), (b, a)] * 50])


def test_replays_writes_and_copies_take_their_turn(driver, counter):
    (count, replay), copy = counter, driver.allocate(16)
    for step in range(3):
        count.write(np.full(4, step, np.int32))
        replay()
        copy.copy_from(count, 16)
        count.write(np.int32([-100]), offset=8)
        replay()
        assert words(copy) == [step + 100] * 4
        assert words(count) == [step + 200, step + 200, 0, step + 200]


def test_the_next_step_is_encoded_while_this_one_is_awaited(driver, counter, monkeypatch):
    count, replay = counter
    replay()
    words(count)
    with monkeypatch.context() as patch:
        patch.setattr(driver.device, "encode", None)
        replay()
    assert words(count) == [200] * 4


def test_memory_may_be_freed_under_a_recording(driver, counter):
    count, replay = counter
    replay()
    words(count)
    count.free()
    replay()
    with pytest.raises(PoolError, match="freed"):
        count.read(4)


def test_a_large_write_goes_in_pieces(upload, monkeypatch):
    monkeypatch.setattr(memory_module, "_STAGING", 4096)
    data = np.arange(5000, dtype=np.int32)
    assert words(upload(data), 5000) == data.tolist()


def test_nothing_is_a_valid_amount(driver):
    memory = driver.allocate(0)
    memory.write(np.zeros(0, np.int32))
    memory.copy_from(driver.allocate(16), 0)
    driver.record([])()
    assert words(memory, 0) == []


def test_the_limits_are_those_of_the_adapter(driver, info):
    with pytest.raises(MemoryError):
        driver.allocate(info.limits.binding + 16)
    k = Kernel("many", Schedule(min(info.limits.workgroup, 512)))  # WebGPU's defaults: 256, 8 buffers and 16 KiB.
    shared, inputs = k.shared(info.limits.shared // 4, Element.I32), [k.buffer(i, Element.I32) for i in range(13)]
    shared[k.local] = sum(x[0] for x in inputs)
    k.buffer("y", Element.I32, writable=True)[k.local] = shared[k.local]
    driver.compile([(k, driver.source(k))])


def test_a_kernel_that_does_not_compile_is_named(driver, counter):
    with pytest.raises(InferError, match=r"(?s)kernel broken does not compile.*nonsense"):
        driver.compile([(Kernel("broken"), "nonsense")])
    counter[1]()
    assert words(counter[0]) == [100] * 4


@pytest.mark.parametrize(
    "misuse",
    [
        lambda driver, a, b: a.write(np.zeros(8, np.int32)),
        lambda driver, a, b: a.write(np.zeros(3, np.uint8)),
        lambda driver, a, b: a.read(32),
        lambda driver, a, b: a.copy_from(a, 16),
        lambda driver, a, b: driver.record([Dispatch(add_one(driver), [a], (1, 1, 1))]),
        lambda driver, a, b: driver.record([Dispatch(add_one(driver), [a, a], (1, 1, 1))])(),
        lambda driver, a, b: driver.record([Dispatch(add_one(driver), [a, b], (1, 2**32 - 1, 1))])(),
    ],
)
def test_an_invalid_call_is_an_error_and_never_an_abort(driver, counter, misuse):
    count, replay = counter
    with pytest.raises(InferError, match="refused"):
        misuse(driver, count, driver.allocate(16))
    replay()
    assert words(count) == [100] * 4


def test_an_interrupted_read_leaves_the_device_usable(driver, counter, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    count, replay = counter
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(driver._transfers, "_on_mapped", driver.device.callback("BufferMap", interrupt))
        count.read(16)
    replay()
    assert words(count) == [100] * 4


def test_a_lost_device_fails_every_call_and_still_closes(driver, counter):
    count, replay = counter
    replay()
    words(count)
    driver.device.lib.wgpuDeviceDestroy(driver.device.device)
    calls = [lambda: count.write(np.int32([1])), replay, lambda: count.read(4), lambda: driver.allocate(16)]
    for call in [*calls, lambda: add_one(driver)]:
        with pytest.raises(DeviceLost, match="Load the model again"):
            call()


def test_a_closed_device_refuses_work(driver, counter):
    count, replay = counter
    replay()
    driver.close()
    for call in (replay, lambda: count.read(4), lambda: count.write(np.int32([1]))):
        with pytest.raises(InferError, match="closed"):
            call()


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on address space")
def test_running_out_of_memory_is_an_error(info):
    if info.kind != "software":
        pytest.skip("only a software driver's memory can be limited")
    code = """
import resource
driver, held, data = WebGpuDriver(info), [], np.ones(2**22, np.int32)
pages = int(open("/proc/self/statm").read().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 2**30,) * 2)
try:
    while len(held) < 100:
        held.append(driver.allocate(2**26))
except MemoryError:
    print("full")
while len(held) > 1:
    held.pop().free()
held[0].write(data)
print(held[0].read(4).view(np.int32)[0])
driver.close()
"""
    printed = python(OPEN + code).split()
    if "full" not in printed:
        pytest.skip(f"{info.driver} grants memory that it does not have")
    assert printed == ["full", "1"]


def test_a_shortage_outside_allocation_ends_the_device(driver, counter):
    count, replay = counter
    driver.device._errors.append("Validation Error\n\nCaused by:\n  Not enough memory left.")
    for call in (lambda: count.write(np.int32([1])), replay):
        with pytest.raises(OutOfMemory, match="smaller model"):
            call()


@pytest.mark.skipif(sys.platform != "linux", reason="counts in /proc")
def test_opening_and_closing_leaks_nothing(info):
    def cycle(times):
        for _ in range(times):
            driver = WebGpuDriver(info)
            driver.allocate(2**22).write(np.ones(2**20, np.int32))
            driver.close()
        gc.collect()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), resident

    before, after = cycle(3), cycle(12)
    assert after[0] <= before[0] and after[1] <= before[1]
    assert after[2] - before[2] < 2**25


@pytest.mark.parametrize("outer", [1, 300])
@pytest.mark.parametrize("inner", [200, 70000])
def test_long_loops_give_the_right_answer_or_an_error(run, driver, outer, inner):
    k = Kernel("count", Schedule(16))
    x, y, total = k.buffer("x", Element.I32), k.buffer("y", Element.I32, writable=True), k.variable(0)
    for _ in k.loop(0, x[0] + x[2]):
        with k.when(k.local == 13):
            for i in k.loop(0, x[1]):
                total.value += i & 1
        k.barrier()
    y[k.local] = total.value
    arrays = np.int32([outer, inner, outer // 3]), np.zeros(16, np.int32)
    if driver.dialect.cuts_loops and (outer + outer // 3) * inner > 65535:
        with pytest.raises(InferError, match="newer Mesa"):
            run(k, *arrays)
    else:
        assert_array_equal(run(k, *arrays)[1], np.eye(16)[13] * (outer + outer // 3) * inner // 2)


@pytest.mark.parametrize(
    ("adapter", "size"),
    [
        (("AMD Radeon RX 580", 0x1002, 64, 64), 64),
        (("AMD Radeon RX 7900", 0x1002, 32, 64), 0),
        (("AMD Radeon Pro 5500M", 0, 0, 0), 0),
        (("Intel(R) Arc(tm) A770", 0x8086, 0, 0), 0),
        (("NVIDIA H100", 0x10DE, 0, 0), 32),
        (("Apple M3 Max", 0, 4, 64), 32),
        (("Apple Paravirtual device", 0, 0, 0), 0),
        (("llvmpipe (LLVM 15.0.6, 128 bits)", 0x10005, 0, 0), 4),
        (("llvmpipe (LLVM 15.0.6, 1024 bits)", 0x10005, 0, 0), 0),
    ],
)
def test_a_subgroup_size_is_relied_on_only_where_it_cannot_vary(adapter, size):
    assert fixed_subgroup(*adapter) == size


def test_a_wrong_subgroup_size_is_caught_on_opening(info):
    if not info.subgroup:
        pytest.skip(f"{info.name} has no fixed subgroup size")
    with pytest.raises(InferError, match="full subgroups"):
        WebGpuDriver(replace(info, subgroup=2 * info.subgroup))


def test_a_driver_that_flushes_halves_gets_code_that_does_not(info, monkeypatch):
    monkeypatch.setattr(probes, "keeps_subnormal_halves", lambda driver: False)
    driver = WebGpuDriver(info)
    driver.close()
    assert driver.dialect.flushes_halves


def test_a_device_that_has_gone_is_unavailable(info):
    with pytest.raises(Unavailable, match="no longer there"):
        WebGpuDriver(replace(info, id="99"))


def test_discovery_is_quiet_and_an_unclosed_device_lets_the_process_end(info):
    code = "import sys\nkept = WebGpuDriver(info).allocate(16)\nkept.write(np.int32([1]))\nprint('wgpu' in sys.modules)"
    assert python(OPEN + code) == "False\n"


@pytest.mark.parametrize(
    ("before", "variables", "advice"),
    [
        ("import sys; sys.modules['wgpu'] = None", {}, "pip install"),
        ("", {"WGPU_LIB_PATH": "absent.so"}, "does not load"),
        pytest.param(
            "",
            {"VK_ICD_FILENAMES": "absent.json", "VK_DRIVER_FILES": "absent.json"},
            "mesa-vulkan-drivers",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="there are other APIs than Vulkan"),
        ),
    ],
)
def test_what_is_missing_is_explained(info, before, variables, advice):
    code = f"""{before}
from infer.backend import Unavailable
from infer_webgpu.backend import WebGpuBackend
try:
    WebGpuBackend().devices()
except Unavailable as error:
    print(error)
"""
    assert advice in python(code, **variables)
