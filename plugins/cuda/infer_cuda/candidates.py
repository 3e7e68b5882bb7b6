"""The kernels of every GPU, and those for CUDA alone."""

from __future__ import annotations

from infer.backend import DeviceInfo
from infer.gpu import gpu_candidates
from infer.kernels import Candidate
from infer_cuda.attention_candidates import attention_candidate
from infer_cuda.matmul_candidates import matmul_candidates


def candidates(device: DeviceInfo) -> list[Candidate]:
    return [*gpu_candidates(device), *matmul_candidates(device), attention_candidate(device)]
