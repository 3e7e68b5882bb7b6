"""NVIDIA cards as a backend.

All of it goes through three thin modules of CuPy, which wrap the CUDA runtime, the driver and NVRTC call for call.
"""

from __future__ import annotations

import os
import sys
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any

from infer.backend import Advice, DeviceInfo, InstalledGpu, Limits, Unavailable, installed_gpus
from infer_cuda.dependent_launch import DEPENDENT_LAUNCH, LaunchEx, load_launch_ex
from infer_cuda.extras import EXTRAS, FIRST_ARCHITECTURE, cuda_version_for, has_cupy_for, install_advice

if TYPE_CHECKING:  # Every start lists the backends, so the kernels are imported only once there is a card.
    from infer import Settings
    from infer.gpu import GpuDevice
    from infer_cuda.driver import CudaDriver

_FIRST_WITH_DP4A = 61
_AMPERE = 80
_HOPPER = 90
_FIRST_DRIVER_WITH_DEPENDENT_LAUNCH = 12030
_SERVER_CARDS = (80, 90, 100, 103)


class CudaBackend:
    """Lists the NVIDIA cards that NVRTC can compile for, and opens them."""

    name = "cuda"

    @cached_property
    def runtime(self) -> Any:
        # Not through `cupy`, which takes most of a second to import: too long for finding that there is no card.
        try:
            return import_module("cupy_backends.cuda.api.runtime")
        except ImportError as error:
            raise Unavailable(f"the cuda backend needs CuPy ({error}). {_how_to_get_cupy()}") from None

    @cached_property
    def driver(self) -> Any:
        return import_module("cupy_backends.cuda.api.driver")

    @cached_property
    def nvrtc(self) -> Any:
        try:
            nvrtc = import_module("cupy_backends.cuda.libs.nvrtc")
            nvrtc.getVersion()
        except (ImportError, OSError, RuntimeError) as error:
            advice = install_advice(min(self.runtime.runtimeGetVersion() // 1000, max(EXTRAS)))
            raise Unavailable(f"the cuda backend needs NVRTC ({str(error).splitlines()[0]}). {advice}") from None
        return nvrtc

    @cached_property
    def launch_ex(self) -> LaunchEx:
        return load_launch_ex()

    def devices(self) -> list[DeviceInfo]:
        runtime = self.runtime
        try:
            cards = [runtime.getDeviceProperties(index) for index in range(runtime.getDeviceCount())]
        except runtime.CUDARuntimeError as error:
            raise Unavailable(self._why_none(error)) from None
        if not cards:
            raise Unavailable(self._why_none("none is visible"))
        known = self.nvrtc.getSupportedArchs()
        usable = [self._describe(i, card) for i, card in enumerate(cards) if _architecture(card) in known]
        if usable:
            return usable
        architecture = _architecture(cards[0])
        if architecture > min(known):
            advice = "Upgrade NVRTC" if self.runtime.runtimeGetVersion() // 1000 >= max(EXTRAS) else install_advice(13)
        else:
            advice = install_advice(12) if architecture >= FIRST_ARCHITECTURE[12] else "Use --backend vulkan"
        raise Unavailable(
            f"{cards[0]['name'].decode()} is sm_{architecture}, and this NVRTC compiles for sm_{min(known)} to "
            f"sm_{max(known)}. {advice}"
        )

    def advice_for(self, gpu: InstalledGpu) -> Advice | None:
        version = cuda_version_for(gpu) if gpu.vendor == "NVIDIA" else None
        if version is None:
            return None
        if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
            return Advice("CUDA_VISIBLE_DEVICES hides it.", 300)
        if any(has_cupy_for(each) for each in EXTRAS if each <= version):
            return Advice("`infer doctor` says what CUDA lacks.", 300)
        return Advice(install_advice(version), 300)

    def open(self, device: DeviceInfo, settings: Settings) -> GpuDevice:
        from infer.gpu import GpuDevice

        return GpuDevice(device, self.connect(device), settings)

    def connect(self, device: DeviceInfo) -> CudaDriver:
        from infer_cuda.compiler import Compiler
        from infer_cuda.driver import CudaDriver

        compiler = Compiler(self.nvrtc, _architecture(self.runtime.getDeviceProperties(int(device.id))))
        launch_ex = self.launch_ex if DEPENDENT_LAUNCH in device.features else None
        return CudaDriver(self.runtime, self.driver, compiler, device, launch_ex)

    def _describe(self, index: int, card: dict[str, Any]) -> DeviceInfo:
        from infer.gpu import LARGEST_BINDING, WATCHDOG_WORK, Feature
        from infer_cuda.dialect import TILE, WARP
        from infer_cuda.matmul_candidates import FAST_HALVES, INT8_MATRIX

        architecture = _architecture(card)
        features = {Feature.SUBGROUPS, Feature.PERMUTE, Feature.PREFETCH, Feature.F16}
        if architecture >= _FIRST_WITH_DP4A:
            features.add(Feature.INT8_DOT)
        if architecture >= _AMPERE:
            features |= {Feature.MATRIX, Feature.BF16, INT8_MATRIX}
        if architecture in _SERVER_CARDS:
            features.add(FAST_HALVES)
        if architecture >= _HOPPER and self.runtime.driverGetVersion() >= _FIRST_DRIVER_WITH_DEPENDENT_LAUNCH:
            features.add(DEPENDENT_LAUNCH)
        compiler = ".".join(map(str, self.nvrtc.getVersion()))
        return DeviceInfo(
            self.name,
            str(index),
            card["name"].decode(),
            "gpu",
            frozenset(features),
            card["totalGlobalMem"],
            priority=300 if card["integrated"] else 310,
            driver=f"CUDA {_version(self.runtime.driverGetVersion())}, NVRTC {compiler}, sm_{architecture}",
            limits=Limits(
                binding=LARGEST_BINDING,
                bindings=512,  # A kernel's arguments may take 4 KiB.
                groups=min(card["maxGridSize"]),
                workgroup=card["maxThreadsPerBlock"],
                shared=max(card["sharedMemPerBlock"], card["sharedMemPerBlockOptin"]),
                work=WATCHDOG_WORK if card["kernelExecTimeoutEnabled"] else Limits.work,
            ),
            subgroup=WARP,
            tile=TILE if Feature.MATRIX in features else None,
            cores=card["multiProcessorCount"],
            is_integrated=bool(card["integrated"]),
        )

    def _why_none(self, reason: object) -> str:
        has = self.runtime.driverGetVersion()
        needs = self.runtime.runtimeGetVersion()
        if not has:
            return f"there is no NVIDIA driver. With an NVIDIA card, install one for CUDA {needs // 1000} or newer."
        if has // 1000 < needs // 1000:
            advice = install_advice(has // 1000) if has // 1000 in EXTRAS else "Upgrade the driver."
            return f"the NVIDIA driver is for CUDA {_version(has)}, and CuPy needs {needs // 1000}. {advice}"
        return f"CUDA has no device ({reason}). Check nvidia-smi and CUDA_VISIBLE_DEVICES."


def _how_to_get_cupy() -> str:
    if sys.platform == "darwin":
        return "CUDA does not run on macOS: use --backend webgpu."
    card = next((gpu for gpu in installed_gpus() if gpu.vendor == "NVIDIA"), InstalledGpu("NVIDIA"))
    version = cuda_version_for(card)
    return install_advice(version) if version else "The card or its driver is older than CUDA 12: use --backend vulkan."


def _architecture(card: dict[str, Any]) -> int:
    return int(10 * card["major"] + card["minor"])


def _version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"
