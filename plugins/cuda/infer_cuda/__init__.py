"""The CUDA backend: kernels compiled by NVRTC, and replayed as CUDA graphs through CuPy."""

from __future__ import annotations

from typing import TYPE_CHECKING

from infer import hookimpl

if TYPE_CHECKING:
    from infer.backend import Backend, DeviceInfo
    from infer.kernels import Candidate


@hookimpl
def infer_backends() -> list[Backend]:
    from infer_cuda.backend import CudaBackend

    return [CudaBackend()]


@hookimpl
def infer_kernels(device: DeviceInfo) -> list[Candidate]:
    if device.backend != "cuda":
        return []
    from infer_cuda.candidates import candidates

    return candidates(device)
