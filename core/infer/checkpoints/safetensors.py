"""One safetensors file: a 64-bit length, a JSON table of that length, then the tensors' bytes."""

from __future__ import annotations

import mmap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from infer.checkpoints.base import OPAQUE_TYPES, StoredTensor
from infer.checkpoints.files import check_extents, check_shape, damaged, incomplete, map_file, parse_json
from infer.errors import InferError
from infer.formats import Format

MAX_HEADER_BYTES = 100_000_000
MAX_DIMENSIONS = 8


def read_safetensors(path: Path, formats: Sequence[Format]) -> dict[str, StoredTensor]:
    data = map_file(path)
    start, table = _read_header(path, data)
    by_dtype = OPAQUE_TYPES | {format.safetensors_dtype: format for format in formats if format.safetensors_dtype}
    tensors = {name: _stored_tensor(path, data, start, name, entry, by_dtype) for name, entry in table.items()}
    check_extents(path, len(data), tensors.values())
    unclaimed = len(data) - start - sum(tensor.nbytes for tensor in tensors.values())
    if unclaimed:
        raise damaged(path, f"{unclaimed:,} of its bytes belong to no tensor")
    return tensors


def _read_header(path: Path, data: mmap.mmap) -> tuple[int, dict[str, Any]]:
    """Where the tensors' bytes start, and their table."""
    length = int.from_bytes(data[:8], "little")
    if length > MAX_HEADER_BYTES:
        raise damaged(path, f"its header claims {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
    start = 8 + length
    if start > len(data):
        raise incomplete(path, len(data), start, "its header alone needs at least")
    text = data[8:start]
    if not text.lstrip().startswith(b"{") or b"\0" in text:
        raise damaged(path, "its header is not a JSON object in UTF-8")
    table = parse_json(path, text, unique_keys=True)
    notes = table.pop("__metadata__", None)
    if notes is not None and not (isinstance(notes, dict) and all(isinstance(note, str) for note in notes.values())):
        raise damaged(path, "its __metadata__ is not a table of strings")
    return start, table


def _stored_tensor(
    path: Path, data: mmap.mmap, start: int, name: str, entry: Any, formats: Mapping[str, Format]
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
            f"{path} stores tensor {name!r:.200} as {dtype!r:.40}, which no installed plugin reads. "
            "Use the model's unquantised weights, or a GGUF file of it."
        )
    tensor = StoredTensor(name, shape, formats[dtype], data, start + begin)
    if tensor.nbytes != end - begin:
        fault = f"tensor {name!r} has {end - begin:,} bytes, and {shape} in {dtype} takes {tensor.nbytes:,}"
        raise damaged(path, fault)
    return tensor
