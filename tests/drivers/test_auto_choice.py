"""`auto` takes no GPU that is slower than the CPU, and says what to install for one that it cannot use."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

import infer
from infer.backend import DeviceInfo, InstalledGpu, Unavailable, installed_gpus
from infer.hardware import _from_windows_ids
from infer.placement.devices import choose_device
from infer.plugins import Plugins
from infer_cuda.backend import CudaBackend
from infer_vulkan.backend import VulkanBackend
from infer_webgpu.backend import WebGpuBackend
from simulated_devices import Clock, Simulated

GIGA = 10**9
RTX_4090, GTX_1080, V100, GTX_780 = 0x2684, 0x1B80, 0x1DB1, 0x1004


@pytest.fixture(autouse=True)
def bare_machine(monkeypatch):
    """No backend of ours finds a GPU, no extra is installed, and there is no GPU."""

    def none(backend):
        raise Unavailable("there is none")

    for backend in ("cuda.backend.Cuda", "vulkan.backend.Vulkan", "webgpu.backend.WebGpu", "opencl.backend.OpenCl"):
        monkeypatch.setattr(f"infer_{backend}Backend.devices", none)
    for name in ("vulkan", "webgpu"):
        monkeypatch.setattr(f"infer_{name}.backend.find_spec", lambda _: None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    install_cupy(monkeypatch, None)
    plug_in(monkeypatch)


def plug_in(monkeypatch, *gpus):
    monkeypatch.setattr("infer.placement.devices.installed_gpus", lambda: list(gpus))


def install_cupy(monkeypatch, version):
    for module in ("backend", "extras"):
        monkeypatch.setattr(f"infer_cuda.{module}.has_cupy_for", lambda each: each == version)


@pytest.fixture
def simulated(monkeypatch, tmp_path):
    """Makes a device of some speed. A CPU that is made so ranks above the real one."""
    clock = Clock()
    monkeypatch.setenv("INFER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("infer.placement.speed_check.perf_counter", clock)
    monkeypatch.setattr("infer.placement.speed_check._WIDTH", 256)
    return lambda name, speed, **description: Simulated(name, clock, speed, 18 / 32, {"priority": 999} | description)


def auto(*plugins, device=None):
    return choose_device(Plugins({plugin.name: plugin for plugin in plugins}), "auto", device).name


@pytest.mark.parametrize("description", [{"is_integrated": True}, {"memory": 2 << 30}], ids=["integrated", "small"])
def test_a_gpu_that_is_slower_than_the_cpu_is_passed_over_aloud(simulated, caplog, description):
    gpu = simulated("tiny", 50 * GIGA, **description)
    cpu = simulated("host", 200 * GIGA, kind="cpu")
    assert auto(gpu, cpu) == auto(gpu, cpu) == "Host"
    message = (
        "using the CPU, because Tiny on tiny measured 4.0 times as slow as the CPU. --backend tiny uses it anyway."
    )
    assert caplog.messages == [message] * 2
    assert (gpu.opened, cpu.opened) == (1, 1)
    assert choose_device(Plugins({"tiny": gpu, "host": cpu}), "tiny", None).name == "Tiny"


def test_a_faster_integrated_gpu_is_taken_in_silence(simulated, caplog):
    assert (
        auto(simulated("quick", 300 * GIGA, is_integrated=True), simulated("host", 200 * GIGA, kind="cpu")) == "Quick"
    )
    assert not caplog.text


def test_another_backend_may_drive_the_gpu_faster(simulated, caplog):
    slow = simulated("slow", 50 * GIGA, is_integrated=True)
    quick = simulated("quick", 300 * GIGA, is_integrated=True, priority=1)
    assert auto(slow, quick, simulated("host", 200 * GIGA, kind="cpu")) == "Quick"
    assert "using Quick on quick, because Slow" in caplog.text


def test_a_large_card_is_not_measured(simulated):
    card = simulated("card", 0, memory=24 << 30)
    assert (auto(card), card.opened) == ("Card", 0)


@pytest.mark.parametrize(
    ("gpu", "extra"),
    [
        (InstalledGpu("NVIDIA", RTX_4090, 580), "cuda"),
        (InstalledGpu("NVIDIA", RTX_4090, 535), "cuda12"),
        (InstalledGpu("NVIDIA", GTX_1080, 580), "cuda12"),
        (InstalledGpu("NVIDIA", V100), "cuda12"),
        (InstalledGpu("NVIDIA", GTX_780, 470), "vulkan"),
        (InstalledGpu("AMD"), "vulkan"),
        (InstalledGpu("Intel"), "vulkan"),
        (InstalledGpu("Apple"), "webgpu"),
    ],
)
def test_a_gpu_with_no_backend_gets_one_line_that_names_its_extra(monkeypatch, caplog, gpu, extra):
    plug_in(monkeypatch, gpu, InstalledGpu("Intel"))
    auto()
    line = f"using the CPU, and not this machine's {gpu.vendor} GPU. Run: pip install 'infer-framework[{extra}]'"
    assert caplog.messages == [line]


def test_the_wrong_build_of_cupy_is_to_be_removed_first(monkeypatch, caplog):
    plug_in(monkeypatch, InstalledGpu("NVIDIA", RTX_4090, 550))
    install_cupy(monkeypatch, 13)
    auto()
    assert "pip uninstall cupy-cuda13x; pip install 'infer-framework[cuda12]'" in caplog.text


def test_a_card_is_pointed_out_beside_an_integrated_gpu_that_is_in_use(simulated, monkeypatch, caplog):
    plug_in(monkeypatch, InstalledGpu("NVIDIA", RTX_4090, 580), InstalledGpu("Intel"))
    assert auto(simulated("intel", 300 * GIGA, is_integrated=True), simulated("host", GIGA, kind="cpu")) == "Intel"
    assert "using Intel, and not this machine's NVIDIA GPU" in caplog.text


def test_nothing_is_said_when_a_card_is_in_use_or_the_backend_is_named(monkeypatch, caplog):
    plug_in(monkeypatch, InstalledGpu("AMD"), InstalledGpu("Intel"))
    backend = SimpleNamespace(name="card", devices=lambda: [DeviceInfo("card", "0", "Radeon", "gpu")])
    assert auto(SimpleNamespace(name="card", infer_backends=infer.hookimpl(lambda: [backend]))) == "Radeon"
    choose_device(Plugins(), "cpu", None)
    assert not caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's files")
def test_gpus_and_the_nvidia_driver_are_found_in_sysfs(tmp_path):
    devices = {
        "0000:00:02.0": ("0x030000", "0x8086", "0x46a6"),
        "0000:00:14.0": ("0x0c0330", "0x8086", "0x51ed"),  # A USB controller.
        "0000:01:00.0": ("0x030200", "0x10de", "0x1db1"),
        "0000:02:00.0": ("0x030000", "0x1a03", "0x2000"),  # A server's console.
    }
    assert installed_gpus(tmp_path) == []
    for address, values in devices.items():
        folder = tmp_path / "sys/bus/pci/devices" / address
        folder.mkdir(parents=True)
        for name, value in zip(("class", "vendor", "device"), values, strict=True):
            (folder / name).write_text(f"{value}\n")
    (tmp_path / "sys/module/nvidia").mkdir(parents=True)
    (tmp_path / "sys/module/nvidia/version").write_text("535.183.01\n")
    assert installed_gpus(tmp_path) == [InstalledGpu("NVIDIA", V100, 535), InstalledGpu("Intel", 0x46A6)]


def test_windows_numbers_nvidias_drivers_in_its_own_way():
    assert _from_windows_ids(r"pci\ven_10de&dev_2684", "32.0.15.6094") == [InstalledGpu("NVIDIA", RTX_4090, 560)]
    assert _from_windows_ids(r"ROOT\BasicDisplay", "10.0.19041.1") == []


def test_advice_imports_no_gpu_library():
    script = f"""
import sys
from infer.backend import InstalledGpu
from infer.plugins import Plugins
for name in {[each.name for each in (CudaBackend, VulkanBackend, WebGpuBackend)]}:
    assert Plugins().backends[name].advice_for(InstalledGpu("NVIDIA"))
assert not {{"cupy", "cupy_backends", "vulkan", "wgpu", "cffi", "pyopencl"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
