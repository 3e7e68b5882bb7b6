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
from infer_cpu.device import CpuDevice, open_library
from infer_cpu.isa import ISAS, PLAIN
from infer_cpu.native import Native


class CpuBackend:
    """Offers a device for each instruction set that the processor has, the fastest first."""

    name = "cpu"

    @cached_property
    def _toolchain(self) -> Toolchain:
        return Toolchain()

    def devices(self) -> list[DeviceInfo]:
        if sys.byteorder != "little" or ctypes.sizeof(ctypes.c_void_p) != 8:
            raise Unavailable("the cpu backend needs a 64-bit, little-endian Python. Use --backend reference.")
        has_feature = open_library(self._toolchain.build(Native("probe.c", "has_feature").source, PLAIN)).has_feature
        has_feature.restype = ctypes.c_bool
        model = _model_name()
        memory = memory_size()
        return [
            DeviceInfo(self.name, isa.name, f"{model} ({isa.name})", "cpu", frozenset({isa.name}), memory, priority)
            for priority, isa in enumerate(ISAS.values())
            if isa is PLAIN or has_feature(isa.name.encode())
        ][::-1]

    def open(self, device: DeviceInfo, settings: Settings) -> CpuDevice:
        return CpuDevice(device, self._toolchain, settings)


def _model_name() -> str:
    try:
        found = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    except OSError:
        found = None
    return found[1].strip() if found else platform.machine()
