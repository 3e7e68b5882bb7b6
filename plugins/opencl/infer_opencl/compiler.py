"""Builds OpenCL C into programs, and keeps the driver's binaries on disk."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from pathlib import Path

import pyopencl as cl
from pyopencl._cl import _Program

from infer.cache import cached_file, fingerprint
from infer.errors import InferError
from infer.lang import Kernel
from infer_opencl.dialect import entry_point

SELF_CACHING = frozenset({"Portable Computing Language"})
"""Platforms with a cache of their own, which compile everything once more when asked for a binary."""


@dataclass(eq=False)
class Pipeline:
    """A built program, with the name of its kernel and the size of that kernel's workgroups."""

    program: _Program
    entry: str
    workgroup: int


class Compiler:
    """Builds programs for one device.

    It goes beneath `pyopencl.Program`, which has a second cache, takes options from the environment, and warns about
    every line that a driver logs.
    """

    def __init__(self, context: cl.Context, device: cl.Device, *, version_3: bool) -> None:
        self._context = context
        self._device = device
        self.options = "-cl-std=CL3.0" if version_3 else "-cl-std=CL1.2"
        if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self.options += " -cl-fp32-correctly-rounded-divide-sqrt"

    def compile(self, kernel: Kernel, source: str) -> Pipeline:
        own_cache = self._device.platform.name in SELF_CACHING
        program = self._from_source(kernel, source) if own_cache else self._through_cache(kernel, source)
        entry = entry_point(kernel)
        most = cl.Kernel(program, entry).get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device)
        if most < kernel.workgroup:
            raise InferError(
                f"the kernel {kernel.name} needs workgroups of {kernel.workgroup}, and {self._device.name.strip()} "
                f"can run it only in workgroups of {most}. Set --limits workgroup={most}."
            )
        return Pipeline(program, entry, kernel.workgroup)

    def _through_cache(self, kernel: Kernel, source: str) -> _Program:
        device = self._device
        built = None

        def build(path: Path) -> None:
            nonlocal built
            built = self._from_source(kernel, source)
            path.write_bytes(cl.Program(built).binaries[0])

        name = fingerprint(device.platform.version, device.name, device.driver_version, self.options, source)
        entry = cached_file("opencl", f"{name}.bin", build, "Compiling kernels")
        if built is None:
            # A driver may refuse a binary that it made itself, as after an update that kept its version.
            with contextlib.suppress(cl.Error, OSError):
                program = _Program(self._context, [device], [entry.read_bytes()])
                program._build(self.options.encode(), [device])
                return program
        return built or self._from_source(kernel, source)

    def _from_source(self, kernel: Kernel, source: str) -> _Program:
        program = _Program(self._context, source)
        try:
            program._build(self.options.encode(), [self._device])
        except cl.Error as error:
            log = str(program.get_build_info(self._device, cl.program_build_info.LOG)).strip()
            raise InferError(
                f"the OpenCL driver of {self._device.name.strip()} cannot compile the kernel {kernel.name}. "
                f"Update the driver, or use another backend. It said:\n{log or error}"
            ) from None
        return program
