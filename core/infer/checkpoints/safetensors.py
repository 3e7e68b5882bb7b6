"""One safetensors file: a 64-bit length, a JSON table of that length, then the tensors' bytes."""

from __future__ import annotations

import mmap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from infer.checkpoints.base import StoredTensor
from infer.checkpoints.files import (
    MAX_JSON_BYTES,
    check_extents,
    check_shape,
    damaged,
    incomplete,
    map_file,
    parse_json,
)
from infer.errors import InferError, format_bytes

if TYPE_CHECKING:
    from infer.formats import Format

MAX_DIMENSIONS = 8


def read_safetensors(path: Path, formats: Sequence[Format]) -> dict[str, StoredTensor]:
    data = map_file(path)
    start = 8 + int.from_bytes(data[:8], "little")
    if start > MAX_JSON_BYTES:
        raise damaged(path, f"its header claims {start:,} bytes, and the limit is {format_bytes(MAX_JSON_BYTES)}")
    if start > len(data):
        raise incomplete(path, len(data), start, "its header alone needs at least")
    table = parse_json(path, data[8:start], unique_keys=True)
    table.pop("__metadata__", None)
    by_dtype = {format.safetensors_dtype: format for format in formats}
    tensors = {name: _stored_tensor(path, data, start, name, entry, by_dtype) for name, entry in table.items()}
    check_extents(path, len(data), tensors.values())
    return tensors


def _stored_tensor(
    path: Path, data: mmap.mmap, start: int, name: str, entry: Any, formats: Mapping[str | None, Format]
) -> StoredTensor:
    match entry:
        case {"dtype": str(dtype), "shape": [*lengths], "data_offsets": [begin, end]} if len(
            lengths
        ) <= MAX_DIMENSIONS and all(type(n) is int and 0 <= n < 2**64 for n in (*lengths, begin, end)):
            shape = tuple(lengths)
        case _:
            raise damaged(path, f"tensor {name!r} lacks a valid dtype, shape or data_offsets")
    check_shape(path, name, shape)
    if dtype not in formats:
        raise InferError(
            f"{path} stores tensor {name!r} as {dtype!r}, which no installed plugin reads. "
            "Use the model's unquantised weights, or a GGUF file of it."
        )
    tensor = StoredTensor(name, shape, formats[dtype], data, start + begin)
    if tensor.nbytes != end - begin:
        raise damaged(
            path, f"tensor {name!r} has {end - begin:,} bytes, and {shape} in {dtype} takes {tensor.nbytes:,}"
        )
    return tensor
