"""The kernels of every GPU, and one for CUDA alone."""

from __future__ import annotations

from infer.backend import DeviceInfo
from infer.gpu import gpu_candidates, int8_matrix_candidates
from infer.kernels import Candidate
from infer_cuda.int8_matmul import int8_matmul

INT8_MATRIX = "int8-matrix"
"""The feature of a card whose tensor cores multiply signed bytes."""


def candidates(device: DeviceInfo) -> list[Candidate]:
    return [*gpu_candidates(device), *int8_matrix_candidates(device, int8_matmul, INT8_MATRIX)]
