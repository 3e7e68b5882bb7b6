"""The header of one GGUF file: a list of typed key-value pairs, then a table of tensors. All is little-endian."""

from __future__ import annotations

import functools
import mmap
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infer.checkpoints.files import check_shape, damaged, incomplete, map_file
from infer.checkpoints.mapped import MappedFile
from infer.errors import InferError, format_bytes

MAGIC = b"GGUF"
DEFAULT_ALIGNMENT = 32
MAX_DIMENSIONS = 4
MAX_HEADER_BYTES = 256 << 20
MAX_ENTRIES = 1 << 16
MAX_NAME_BYTES = (1 << 16) - 1
MAX_TEXT_BYTES = 64 << 20
MAX_ITEMS = 1 << 22
MAX_DEPTH = 8

STRING = 8
ARRAY = 9
NUMBERS = {0: "<B", 1: "<b", 2: "<H", 3: "<h", 4: "<I", 5: "<i", 6: "<f", 7: "<?", 10: "<Q", 11: "<q", 12: "<d"}
"""The other value types, in a notation that both `struct` and NumPy read."""

_LENGTH = struct.Struct("<Q")
_WINDOW = 1 << 16
"""Bytes of strings that are skipped at once."""
_STRETCH = 512
"""Strings that are skipped one by one, where fewer than this could be skipped at once."""


class Strings(Sequence[str]):
    """An array of text that is not decoded until it is used. Bytes that are not UTF-8 read as U+FFFD."""

    def __init__(self, raw: memoryview, count: int) -> None:
        self.raw = raw
        """The items as they are stored: each a 64-bit length, then that many bytes."""
        self._count = count

    @classmethod
    def of(cls, items: Iterable[str]) -> Strings:
        parts = [_LENGTH.pack(len(data)) + data for data in map(str.encode, items)]
        return cls(memoryview(b"".join(parts)), len(parts))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int | slice) -> Any:
        return self._items[index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __repr__(self) -> str:
        return f"<{self._count} strings>"

    @functools.cached_property
    def _items(self) -> list[str]:
        raw = bytes(self.raw)
        length_at = _LENGTH.unpack_from
        items = []
        end = 0
        for _ in range(self._count):
            start = end + 8
            end = start + length_at(raw, end)[0]
            items.append(raw[start:end].decode("utf-8", "replace"))
        return items


@dataclass(frozen=True)
class TensorEntry:
    """One row of a header's table. `shape` is the reverse of the file's, and `offset` counts from `data_start`."""

    name: str
    shape: tuple[int, ...]
    ggml_id: int
    offset: int


@dataclass(frozen=True)
class Header:
    """The parsed header of one GGUF file, with the mapping of the file that it came from."""

    path: Path
    data: mmap.mmap
    metadata: dict[str, Any]
    entries: list[TensorEntry]
    data_start: int
    number_types: dict[str, str]


def read_header(path: Path) -> Header:
    cursor = _Cursor(path, map_file(path))
    _check_signature(cursor)
    tensor_count = cursor.count("tensors", MAX_ENTRIES)
    key_count = cursor.count("metadata keys", MAX_ENTRIES)

    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        key = cursor.text()
        if key in metadata:
            raise damaged(path, f"the key {key!r} appears twice")
        metadata[key] = cursor.value(key)

    alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment <= 0 or alignment % 8:
        raise damaged(path, f"general.alignment is {alignment!r}, which is not a positive multiple of 8")
    entries = [_read_entry(cursor, alignment) for _ in range(tensor_count)]
    cursor.data.check()
    data_start = cursor.position + -cursor.position % alignment
    return Header(path, cursor.data, metadata, entries, data_start, cursor.number_types)


def _check_signature(cursor: _Cursor) -> None:
    path = cursor.path
    start = cursor.data[:4]
    if not MAGIC.startswith(start):
        raise InferError(f"{path} is not a GGUF file: it starts with {start!r}. Download or convert it again.")
    cursor.take(len(MAGIC))
    version = cursor.unsigned(4)
    if version in (2 << 24, 3 << 24):
        raise InferError(f"{path} is a big-endian GGUF file, which is not supported. Get the little-endian one.")
    if version not in (2, 3):
        raise InferError(f"{path} has GGUF version {version}, and only 2 and 3 are supported. Convert the model again.")


def _read_entry(cursor: _Cursor, alignment: int) -> TensorEntry:
    name = cursor.text()
    dimensions = cursor.unsigned(4)
    if dimensions > MAX_DIMENSIONS:
        raise damaged(cursor.path, f"tensor {name!r} has {dimensions} dimensions, and the limit is {MAX_DIMENSIONS}")
    shape = tuple(cursor.unsigned(8) for _ in range(dimensions))[::-1]
    check_shape(cursor.path, name, shape)
    ggml_id = cursor.unsigned(4)
    offset = cursor.unsigned(8)
    if offset % alignment:
        raise damaged(cursor.path, f"tensor {name!r} is at offset {offset}, off the alignment of {alignment}")
    return TensorEntry(name, shape, ggml_id, offset)


@dataclass
class _Cursor:
    """Reads forward, and checks each length against the file before anything is allocated for it."""

    path: Path
    data: MappedFile
    position: int = 0
    number_types: dict[str, str] = field(default_factory=dict)
    items: int = 0
    inner_arrays: int = 0

    def take(self, size: int) -> memoryview:
        end = self.position + size
        if end > MAX_HEADER_BYTES:
            limit = format_bytes(MAX_HEADER_BYTES)
            raise damaged(self.path, f"its header claims {end:,} bytes or more, and the limit is {limit}")
        if end > len(self.data):
            raise incomplete(self.path, len(self.data), end, "its header alone needs at least")
        data = self.data[self.position : end]  # A copy, since the file may change while the metadata is in use.
        self.position = end
        return memoryview(data)

    def unsigned(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self, things: str, limit: int) -> int:
        count = self.unsigned(8)
        if count > limit:
            raise damaged(self.path, f"it claims {count:,} {things}, and the limit is {limit:,}")
        return count

    def text(self, things: str = "bytes in a name", limit: int = MAX_NAME_BYTES) -> str:
        return str(self.take(self.count(things, limit)), "utf-8", "replace")

    def value(self, key: str) -> Any:
        kind = self.unsigned(4)
        if kind == STRING:
            return self.text(f"bytes in {key!r}", MAX_TEXT_BYTES)
        if kind == ARRAY:
            return self._array(key, MAX_DEPTH)
        number = self._numbers(key, kind, 1).item()
        self.number_types[key] = NUMBERS[kind]
        return number

    def _array(self, key: str, depth: int) -> Any:
        kind = self.unsigned(4)
        count = self.unsigned(8)
        self.items += count
        if self.items > MAX_ITEMS:
            raise damaged(self.path, f"{key!r} claims {count:,} items, and the limit for all arrays is {MAX_ITEMS:,}")
        if kind != ARRAY:
            return self._strings(count) if kind == STRING else self._numbers(key, kind, count)
        self.inner_arrays += count
        if not depth or self.inner_arrays > MAX_ENTRIES:
            raise damaged(self.path, f"{key!r} nests arrays past the limit of {MAX_ENTRIES:,}, {MAX_DEPTH} deep")
        return tuple(self._array(key, depth - 1) for _ in range(count))

    def _numbers(self, key: str, kind: int, count: int) -> NDArray[Any]:
        if kind not in NUMBERS:
            raise damaged(self.path, f"the key {key!r} has the unknown value type {kind}")
        numbers = np.frombuffer(self.take(count * struct.calcsize(NUMBERS[kind])), NUMBERS[kind])
        if numbers.dtype == bool and numbers.view(np.uint8).max(initial=0) > 1:
            raise damaged(self.path, f"the key {key!r} has a boolean that is neither 0 nor 1")
        return numbers

    def _strings(self, count: int) -> Strings:
        # These loops are much of the time that opening a model takes, so the bounds are checked once, after them.
        data = self.data
        length_at = _LENGTH.unpack_from
        end = self.position
        try:
            left = count
            while left:
                found, nbytes = _plain_strings(data[end : end + _WINDOW], left) if left > _STRETCH else (0, 0)
                end += nbytes
                one_by_one = min(left - found, _STRETCH) if found < _STRETCH else 0
                for _ in range(one_by_one):
                    end += length_at(data, end)[0] + 8
                left -= found + one_by_one
        except (struct.error, OverflowError):
            end += 8  # The length that could not be read, which `take` finds to be past the file's end.
        return Strings(self.take(end - self.position), count)


def _plain_strings(data: bytes, most: int) -> tuple[int, int]:
    """Skip, all at once, the strings at the start that have 1 to 255 bytes and no zero. Return their number and size.

    In such strings a zero follows only the first byte of a length. Each length is checked to lead to the next.
    """
    if len(data) < 8:
        return 0, 0
    is_zero = np.frombuffer(data, np.uint8) == 0
    starts = np.flatnonzero(is_zero[1:-6] > is_zero[:-7])[: most + 1]
    if not starts.size or starts[0]:
        return 0, 0
    lengths = np.ndarray(len(data) - 7, "<i8", data, strides=1)[starts[:-1]]
    leads_to_next = lengths == np.diff(starts) - 8
    count = int(np.argmin(np.append(leads_to_next & (lengths > 0), False)))
    return count, int(starts[count])
