"""CUDA's own candidates for a matmul of many tokens."""

from __future__ import annotations

from infer.backend import DeviceInfo
from infer.gpu import int8_matrix_candidates
from infer.kernels import Candidate
from infer_cuda.int8_matmul import int8_matmul

INT8_MATRIX = "int8-matrix"
"""The feature of a card whose tensor cores multiply signed bytes."""
FAST_HALVES = "fast-f16-matrix"
"""The feature of a card whose tensor cores multiply halves faster than it can scale the sums of bytes."""


def matmul_candidates(device: DeviceInfo) -> list[Candidate]:
    return int8_matrix_candidates(device, int8_matmul, INT8_MATRIX)
