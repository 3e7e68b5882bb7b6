"""A backend for infer that compiles the portable kernels through LLVM, and runs them on one core."""

from __future__ import annotations

from typing import TYPE_CHECKING

from infer import hookimpl

if TYPE_CHECKING:
    from infer.backend import Backend, DeviceInfo
    from infer.kernels import Candidate

INFER_API = 1


@hookimpl
def infer_backends() -> list[Backend]:
    from infer_llvm.backend import LlvmBackend

    return [LlvmBackend()]


@hookimpl
def infer_kernels(device: DeviceInfo) -> list[Candidate]:
    from infer.kernels import portable
    from infer.lang import Schedule

    return [portable(Schedule(workgroup=1))] if device.backend == "llvm" else []
