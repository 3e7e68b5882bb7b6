"""Quantised safetensors that hold a matrix as a pair: its codes in `NAME_blocks`, and its scales in `NAME_scales`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from infer.checkpoints.base import OPAQUE_TYPES, StoredTensor
from infer.checkpoints.files import damaged
from infer.checkpoints.views import as_matrix, from_rows
from infer.formats import Block, Format
from infer.lang import Float, Int

_BLOCKS_AT_A_TIME = 2**13
"""Few enough for a format's temporaries to stay in cache."""


def with_pairs_joined(
    folder: Path, config: Mapping[str, Any], tensors: Mapping[str, StoredTensor], formats: Sequence[Format]
) -> dict[str, StoredTensor]:
    """Each pair becomes one tensor under the name of its codes, in the format that has the config's `quant_method`.

    Its bytes are put together when they are read.
    """
    settings = config.get("quantization_config")
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    format = next((each for each in formats if method and each.quant_method == method), None)
    result = dict(tensors)
    for name in [name for name in tensors if format and name.endswith("_blocks")]:
        assert format
        stem = name.removesuffix("_blocks")
        codes = tensors[name]
        scales = result.pop(f"{stem}_scales", None)
        if scales is None:
            raise damaged(folder, f"it has the tensor {name}, and no {stem}_scales")
        are_bytes = codes.format is OPAQUE_TYPES["U8"] and scales.format in map(OPAQUE_TYPES.get, ("U8", "F8_E8M0"))
        if not (are_bytes and scales.shape and scales.nbytes and codes.shape == (*scales.shape, format.nbytes - 1)):
            raise damaged(folder, f"the tensors {name} and {scales.name} are not the codes and scales of {format.name}")
        result[name] = _joined(stem, codes, scales, format)
    return result


class _Scales(Format):
    """Reads each of a format's scales as a weight of that size, so that one which is not finite can be found."""

    weights: ClassVar[int] = 1
    nbytes: ClassVar[int] = 1

    def __init__(self, format: Format) -> None:
        self._format = format

    def value(self, block: Block, i: Int) -> Float:
        return self._format.value(Block(lambda _: block.u8(0)), 0)


def _joined(name: str, codes: StoredTensor, scales: StoredTensor, format: Format) -> StoredTensor:
    row_blocks = scales.shape[-1]
    code_rows = as_matrix(codes, format.nbytes - 1)
    scale_rows = as_matrix(scales, 1)

    def fill(first: int, stop: int, out: NDArray[np.uint8]) -> None:
        blocks = out.reshape(-1, format.nbytes)
        own_codes = code_rows.rows(first * row_blocks, stop * row_blocks)
        own_scales = scale_rows.rows(first * row_blocks, stop * row_blocks)
        for start in range(0, len(blocks), _BLOCKS_AT_A_TIME):
            piece = slice(start, start + _BLOCKS_AT_A_TIME)
            blocks[piece] = format.from_parts(own_codes.data.reshape(own_codes.shape)[piece], own_scales.data[piece])
        own_codes.evict()
        own_scales.evict()

    shape = (*scales.shape[:-1], row_blocks * format.weights)
    return from_rows(name, shape, format, [codes, replace(scales, format=_Scales(format))], fill, "joined")
