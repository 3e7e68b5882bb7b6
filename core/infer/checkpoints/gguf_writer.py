"""Writes GGUF files, with one piece of a tensor in memory at a time."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from infer.checkpoints.base import StoredTensor
from infer.checkpoints.gguf_header import ARRAY, DEFAULT_ALIGNMENT, MAGIC, MAX_DIMENSIONS, NUMBERS, STRING, Strings
from infer.checkpoints.views import pieces
from infer.errors import InferError

_MAX_NAME_BYTES = 63
"""The specification allows 64 in a tensor's name, of which llama.cpp keeps one to end the text."""
_PIECE = 2**22
"""How many weights of a stored tensor are in memory at a time."""


def write_to(
    file: BinaryIO, metadata: Mapping[str, Any], tensors: Sequence[StoredTensor], advance: Callable[[int], None]
) -> None:
    """Write a version 3 file to a stream, calling `advance(1)` after each tensor.

    NumPy scalars and arrays keep their types. Python's get those that llama.cpp expects of nearly every key: uint32
    for an integer, int32 for a list of them (or wider, if they do not fit), and float32.
    """
    header = _header(metadata, tensors)
    file.write(header + bytes(-len(header) % DEFAULT_ALIGNMENT))
    for tensor in tensors:
        size = sum(file.write(piece.data.ravel().view(np.uint8).data) for piece in pieces(tensor, _PIECE))
        if size != tensor.nbytes:
            raise ValueError(f"tensor {tensor.name!r} produced {size} bytes in place of {tensor.nbytes}")
        file.write(bytes(-size % DEFAULT_ALIGNMENT))
        advance(1)


def size_of_file(metadata: Mapping[str, Any], tensors: Sequence[StoredTensor]) -> int:
    sizes = len(_header(metadata, tensors)), *(tensor.nbytes for tensor in tensors)
    return sum(size + -size % DEFAULT_ALIGNMENT for size in sizes)


def _header(metadata: Mapping[str, Any], tensors: Sequence[StoredTensor]) -> bytes:
    if len({tensor.name for tensor in tensors}) < len(tensors):
        raise ValueError("two tensors have the same name")
    if "general.alignment" in metadata:
        metadata = {**metadata, "general.alignment": DEFAULT_ALIGNMENT}

    parts = [MAGIC, struct.pack("<IQQ", 3, len(tensors), len(metadata))]
    parts += [_string(key) + _value(key, value) for key, value in metadata.items()]
    offset = 0
    for tensor in tensors:
        shape = tensor.shape or (1,)
        format = tensor.format
        if format.ggml_id is None or len(shape) > MAX_DIMENSIONS or shape[-1] % format.weights:
            raise InferError(
                f"GGUF cannot hold tensor {tensor.name!r} {shape} as {format.name}. Choose another format."
            )
        if len(tensor.name.encode()) > _MAX_NAME_BYTES:
            raise InferError(f"GGUF cannot hold the name {tensor.name!r:.200}: it has over {_MAX_NAME_BYTES} bytes.")
        layout = f"<I{len(shape)}QIQ"
        parts.append(_string(tensor.name) + struct.pack(layout, len(shape), *shape[::-1], format.ggml_id, offset))
        offset += format.size_of(shape)
        offset += -offset % DEFAULT_ALIGNMENT
    return b"".join(parts)


def _string(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def _value(key: str, value: Any) -> bytes:
    """Encode a metadata value, with its type in front."""
    if isinstance(value, str):
        return struct.pack("<I", STRING) + _string(value)
    if isinstance(value, Strings):
        return struct.pack("<IIQ", ARRAY, STRING, len(value)) + value.raw
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return struct.pack("<IIQ", ARRAY, STRING, len(value)) + b"".join(map(_string, value))
    if isinstance(value, tuple) and all(isinstance(item, np.ndarray | Strings | tuple) for item in value):
        return struct.pack("<IIQ", ARRAY, ARRAY, len(value)) + b"".join(_value(key, item)[4:] for item in value)
    numbers = np.asarray(value) if isinstance(value, np.ndarray | np.generic) else _narrow(np.asarray(value))
    kind = next((kind for kind, layout in NUMBERS.items() if numbers.dtype == layout), None)
    if kind is None or numbers.ndim > 1:
        raise TypeError(f"GGUF has no type for {key} = {value!r}")
    prefix = struct.pack("<IIQ", ARRAY, kind, len(numbers)) if numbers.ndim else struct.pack("<I", kind)
    return prefix + numbers.tobytes()


def _narrow(numbers: NDArray[Any]) -> NDArray[Any]:
    if numbers.dtype.kind == "f":
        return numbers.astype(np.float32)
    if numbers.dtype.kind == "i":
        for dtype in (np.int32, np.uint32) if numbers.ndim else (np.uint32, np.int32, np.uint64):
            if np.array_equal(numbers.astype(dtype), numbers):
                return numbers.astype(dtype)
    return numbers
