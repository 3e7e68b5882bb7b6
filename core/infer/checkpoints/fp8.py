"""Safetensors in FP8: matrices of E4M3 codes, with a scale for each block, each row or the whole.

A weight is exactly its code times its scale. Activations and the KV cache are not rounded to FP8, so the scales that a
file has for those are passed over.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infer.checkpoints.base import OPAQUE_TYPES, StoredTensor
from infer.checkpoints.files import damaged
from infer.checkpoints.views import FLOAT32, as_matrix, from_rows
from infer.formats import Block, Format
from infer.lang import Float, Int, float_from_half

_USUAL_BLOCK = [128, 128]
_UNUSED_SCALES = re.compile(r"(\.(input|k|v|kv)|[._]activation)_scale$")


def _e4m3(code: Int) -> Float:
    """A code's bits are those of a half that is 256 times smaller. The largest magnitude is NaN."""
    magnitude = code & 127
    return float_from_half((code & 128) << 8 | magnitude << 7 | (magnitude + 1 & 128) << 7) * 256.0


class FP8(Format):
    """A float32 scale, and then 32 codes. No file has it: each run of codes gets a copy of its scale as it is read."""

    weights = 32
    nbytes = 36

    def value(self, block: Block, i: Int) -> Float:
        return _e4m3(block.u8(4 + i)) * block.f32(0)


_FP8 = FP8()


def is_fp8(quantization_config: object) -> bool:
    return isinstance(quantization_config, dict) and quantization_config.get("quant_method") == "fp8"


def with_fp8_scaled(
    folder: Path, config: Mapping[str, Any], tensors: Mapping[str, StoredTensor]
) -> dict[str, StoredTensor]:
    """Each matrix of codes and its scales become one tensor, whose bytes are put together when they are read."""
    settings = config.get("quantization_config")
    if not is_fp8(settings):
        return dict(tensors)
    result = {name: tensor for name, tensor in tensors.items() if not _UNUSED_SCALES.search(name)}
    for name, codes in tensors.items():
        if codes.format is OPAQUE_TYPES["F8_E4M3"]:
            scales = result.pop(f"{name}_scale_inv", None) or result.pop(f"{name}_scale", None)
            if scales is None:
                raise damaged(folder, f"it has the tensor {name} in FP8, and no {name}_scale_inv")
            block = _block_of(codes, scales, config["quantization_config"].get("weight_block_size") or _USUAL_BLOCK)
            if block is None:
                raise damaged(
                    folder, f"the tensor {scales.name} does not fit {name} and the config's weight_block_size"
                )
            result[name] = _scaled(codes, scales, *block)
    return result


def _block_of(codes: StoredTensor, scales: StoredTensor, stated: object) -> tuple[int, int] | None:
    """The rows and columns that share a scale, if the shapes fit."""
    if len(codes.shape) < 2 or not codes.nbytes or not scales.format.float_kind:
        return None
    *stack, rows, columns = codes.shape
    if math.prod(scales.shape) == math.prod(stack):
        return rows, columns
    if scales.shape in ((*stack, rows), (*stack, rows, 1)):
        return 1, columns
    match stated:
        case [int(height), int(width)] if height > 0 and width > 0:
            if scales.shape == (*stack, -(-rows // height), -(-columns // width)):
                return min(height, rows), min(width, columns)
    return None


def _scaled(codes: StoredTensor, scales: StoredTensor, height: int, width: int) -> StoredTensor:
    """In `FP8` if its runs fit the blocks, and else in float32."""
    rows, columns = codes.shape[-2:]
    format = FLOAT32 if columns % _FP8.weights or width % _FP8.weights else _FP8
    matrix = as_matrix(codes, columns)

    def fill(first: int, stop: int, out: NDArray[np.uint8]) -> None:
        own = matrix.rows(first, stop)
        stack_index, row = np.divmod(np.arange(first, stop), rows)
        grid = scales.decode().reshape(-1, -(-rows // height), -(-columns // width))
        factors = grid[stack_index, row // height][:, np.arange(0, columns, format.weights) // width]
        if format is FLOAT32:
            out.view(np.float32)[:] = _e4m3(own.data.astype(np.int32)).reshape(own.shape) * factors
        else:
            blocks = out.reshape(-1, format.nbytes)
            blocks[:, :4] = np.ascontiguousarray(factors).reshape(-1, 1).view(np.uint8)
            blocks[:, 4:] = own.data.reshape(-1, format.weights)
        own.evict()

    parts = [codes, replace(scales, name=codes.name)]
    return from_rows(codes.name, codes.shape, format, parts, fill, f"fp8 {height} {width}")
