"""The processor as a backend: a device for each instruction set that it has."""

from __future__ import annotations

import ctypes
import platform
import re
import sys
from functools import cached_property
from pathlib import Path

from infer import Settings
from infer.backend import DeviceInfo, Unavailable
from infer.host import memory_size
from infer_cpu.compiler import Toolchain
from infer_cpu.device import CpuDevice
from infer_cpu.probe import probe_isas


class CpuBackend:
    """Offers a device for each instruction set that the processor has, the fastest first."""

    name = "cpu"

    @cached_property
    def _toolchain(self) -> Toolchain:
        return Toolchain()

    def devices(self) -> list[DeviceInfo]:
        if sys.byteorder != "little" or ctypes.sizeof(ctypes.c_void_p) != 8:
            raise Unavailable("the cpu backend needs a 64-bit, little-endian Python. Use --backend reference.")
        model = _model_name()
        memory = memory_size()
        return [
            DeviceInfo(self.name, isa.name, f"{model} ({isa.name})", "cpu", frozenset({isa.name}), memory, priority)
            for priority, isa in enumerate(probe_isas(self._toolchain).usable)
        ][::-1]

    def unusable_devices(self) -> dict[str, str]:
        """The instruction sets that the processor has and that cannot be used, each with the reason."""
        return probe_isas(self._toolchain).unusable

    def open(self, device: DeviceInfo, settings: Settings) -> CpuDevice:
        return CpuDevice(device, self._toolchain, settings)


def _model_name() -> str:
    try:
        found = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    except OSError:
        found = None
    return found[1].strip() if found else platform.machine()
