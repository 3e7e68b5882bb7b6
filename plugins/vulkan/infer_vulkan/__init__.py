"""The Vulkan backend: SPIR-V written straight from the kernel language, in command buffers that are recorded once."""

from __future__ import annotations

from typing import TYPE_CHECKING

from infer import hookimpl

if TYPE_CHECKING:
    from infer.backend import Backend, DeviceInfo
    from infer.kernels import Candidate


@hookimpl
def infer_backends() -> list[Backend]:
    from infer_vulkan.backend import VulkanBackend

    return [VulkanBackend()]


@hookimpl
def infer_kernels(device: DeviceInfo) -> list[Candidate]:
    if device.backend != "vulkan":
        return []
    from infer.gpu import Feature, gpu_candidates

    return gpu_candidates(device, never={Feature.BF16})
