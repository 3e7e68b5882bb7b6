"""The WebGPU backend: WGSL, run by wgpu on Vulkan, Metal or Direct3D 12."""

from __future__ import annotations

from typing import TYPE_CHECKING

from infer import hookimpl

if TYPE_CHECKING:
    from infer.backend import Backend, DeviceInfo
    from infer.kernels import Candidate


@hookimpl
def infer_backends() -> list[Backend]:
    from infer_webgpu.backend import WebGpuBackend

    return [WebGpuBackend()]


@hookimpl
def infer_kernels(device: DeviceInfo) -> list[Candidate]:
    if device.backend != "webgpu":
        return []
    from infer.gpu import Feature, gpu_candidates

    return gpu_candidates(device, never={Feature.F16, Feature.MATRIX, Feature.BF16})
