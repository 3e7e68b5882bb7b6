"""The kernels of every GPU, and one for CUDA alone."""

from __future__ import annotations

from functools import partial
from typing import Any

from infer.backend import DeviceInfo
from infer.gpu import gpu_candidates
from infer.gpu.candidates import for_products, in_tiles, many_tokens, schedule_for
from infer.gpu.driver import MATRIX, SUBGROUPS
from infer.gpu.matrix_units import on_matrix_units
from infer.gpu.products import takes_int8
from infer.gpu.schedules import TILES, varied
from infer.kernels import Candidate, Site
from infer_cuda.int8_matmul import int8_matmul

INT8_MATRIX = "int8-matrix"
"""Tensor cores on signed bytes."""


def candidates(device: DeviceInfo) -> list[Candidate]:
    def accepts(site: Site[Any]) -> bool:
        return many_tokens(site) and all(takes_int8(site))

    halves = partial(on_matrix_units, kind="f16")
    plan = partial(in_tiles, schedule=schedule_for(device), kernel=int8_matmul, floats=halves, least=32)
    needs = frozenset({INT8_MATRIX, MATRIX, SUBGROUPS})
    own = Candidate("matrix units, int8", None, plan, 40, needs, accepts, native=True)
    return [*gpu_candidates(device), *for_products([varied(own, TILES)])]
