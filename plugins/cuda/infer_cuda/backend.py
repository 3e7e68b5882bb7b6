"""NVIDIA cards as a backend.

All of it goes through three thin modules of CuPy, which wrap the CUDA runtime, the driver and NVRTC call for call.
"""

from __future__ import annotations

from functools import cached_property
from importlib import import_module
from typing import Any

from infer import Settings
from infer.backend import DeviceInfo, Limits, Unavailable
from infer.gpu import LARGEST_BINDING, WATCHDOG_WORK, Feature, GpuDevice
from infer_cuda.compiler import Compiler
from infer_cuda.dialect import TILE, WARP
from infer_cuda.driver import CudaDriver
from infer_cuda.matmul_candidates import FAST_HALVES, INT8_MATRIX

_INSTALL = "Install it with: pip install 'infer-framework[cuda]'"
_AMPERE = 80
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
            raise Unavailable(f"the cuda backend needs CuPy ({error}). {_INSTALL}") from None

    @cached_property
    def driver(self) -> Any:
        return import_module("cupy_backends.cuda.api.driver")

    @cached_property
    def nvrtc(self) -> Any:
        try:
            nvrtc = import_module("cupy_backends.cuda.libs.nvrtc")
            nvrtc.getVersion()
        except (ImportError, OSError, RuntimeError) as error:
            raise Unavailable(f"the cuda backend needs NVRTC ({str(error).splitlines()[0]}). {_INSTALL}") from None
        return nvrtc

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
        raise Unavailable(
            f"{cards[0]['name'].decode()} is sm_{_architecture(cards[0])}, and this NVRTC compiles for sm_{min(known)} "
            f"to sm_{max(known)}. Use --backend vulkan for an older card; upgrade nvidia-cuda-nvrtc for a newer one."
        )

    def open(self, device: DeviceInfo, settings: Settings) -> GpuDevice:
        return GpuDevice(device, self.connect(device), settings)

    def connect(self, device: DeviceInfo) -> CudaDriver:
        compiler = Compiler(self.nvrtc, _architecture(self.runtime.getDeviceProperties(int(device.id))))
        return CudaDriver(self.runtime, self.driver, compiler, device)

    def _describe(self, index: int, card: dict[str, Any]) -> DeviceInfo:
        architecture = _architecture(card)
        tensor_cores = {Feature.MATRIX, Feature.BF16, INT8_MATRIX} if architecture >= _AMPERE else set()
        if architecture in _SERVER_CARDS:
            tensor_cores.add(FAST_HALVES)
        compiler = ".".join(map(str, self.nvrtc.getVersion()))
        return DeviceInfo(
            self.name,
            str(index),
            card["name"].decode(),
            "gpu",
            frozenset({Feature.SUBGROUPS, Feature.INT8_DOT, Feature.PERMUTE, Feature.F16, *tensor_cores}),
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
            tile=TILE if tensor_cores else None,
            cores=card["multiProcessorCount"],
        )

    def _why_none(self, reason: object) -> str:
        has = self.runtime.driverGetVersion()
        needs = self.runtime.runtimeGetVersion()
        if not has:
            return f"there is no NVIDIA driver. With an NVIDIA card, install one for CUDA {needs // 1000} or newer."
        if has // 1000 < needs // 1000:
            return f"the NVIDIA driver is for CUDA {_version(has)}, and CuPy needs {needs // 1000}. Upgrade the driver."
        return f"CUDA has no device ({reason}). Check nvidia-smi and CUDA_VISIBLE_DEVICES."


def _architecture(card: dict[str, Any]) -> int:
    return int(10 * card["major"] + card["minor"])


def _version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"
