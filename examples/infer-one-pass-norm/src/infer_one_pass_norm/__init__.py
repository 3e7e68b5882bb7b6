"""An RMS norm for infer's GPU backends that reads its input once."""

from __future__ import annotations

from typing import TYPE_CHECKING

from infer import hookimpl

if TYPE_CHECKING:
    from infer.backend import DeviceInfo
    from infer.kernels import Candidate

INFER_API = 2


@hookimpl
def infer_kernels(device: DeviceInfo) -> list[Candidate]:
    if device.backend not in ("cuda", "vulkan", "webgpu", "opencl"):
        return []
    from infer_one_pass_norm.kernel import candidate

    return [candidate(device)]
