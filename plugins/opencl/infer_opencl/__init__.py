"""The OpenCL backend: OpenCL C, through pyopencl, on any vendor's driver of version 1.2 or newer."""

from __future__ import annotations

from typing import TYPE_CHECKING

from infer import hookimpl

if TYPE_CHECKING:
    from infer.backend import Backend, DeviceInfo
    from infer.kernels import Candidate


@hookimpl
def infer_backends() -> list[Backend]:
    from infer_opencl.backend import OpenClBackend

    return [OpenClBackend()]


@hookimpl
def infer_kernels(device: DeviceInfo) -> list[Candidate]:
    if device.backend != "opencl":
        return []
    from infer.gpu import Feature, gpu_candidates

    return gpu_candidates(device, never={Feature.F16, Feature.MATRIX, Feature.BF16})
