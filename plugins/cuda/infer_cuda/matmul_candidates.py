"""CUDA's own candidates for a matmul of many tokens."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from infer.backend import DeviceInfo
from infer.gpu import Feature, TiledKernel, for_each_matmul_op
from infer.kernels import Candidate, Site
from infer_cuda.half_matmul import MOST_TOKENS, half_matmul
from infer_cuda.int8_matmul import int8_matmul

INT8_MATRIX = "int8-matrix"
"""The feature of a card whose tensor cores multiply signed bytes."""
FAST_HALVES = "fast-f16-matrix"
"""The feature of a card whose tensor cores multiply halves faster than it can scale the sums of bytes."""

_BANDWIDTH_BOUND_ROWS = 32
"""Up to so many tokens, any card multiplies halves as fast as it reads the weights."""


def matmul_candidates(device: DeviceInfo) -> list[Candidate]:
    return for_each_matmul_op(_candidates(device))


def _candidates(device: DeviceInfo) -> Iterator[Candidate]:
    needs = Feature.MATRIX, Feature.SUBGROUPS
    has_fast_halves = FAST_HALVES in device.features
    trace = partial(half_matmul, shared_bytes=device.limits.shared)
    tokens = MOST_TOKENS if has_fast_halves else MOST_TOKENS // 2
    f16 = TiledKernel(partial(trace, kind="f16"), tokens, 8, "f16")
    yield f16.candidate(device, "tensor cores, f16", 45 if has_fast_halves else 35, *needs)
    bf16 = TiledKernel(partial(trace, kind="bf16"), tokens, 8, "bf16")
    yield bf16.candidate(device, "tensor cores, bf16", 46, *needs, Feature.BF16)

    int8 = TiledKernel(int8_matmul, min_tokens=32, activations="int8", for_floats=f16)

    def is_worth_int8(site: Site[Any]) -> bool:
        return int8.accepts(site) and (has_fast_halves or site.max_rows > _BANDWIDTH_BOUND_ROWS)

    yield replace(int8.candidate(device, "matrix units, int8", 40, *needs, INT8_MATRIX), accepts=is_worth_int8)
