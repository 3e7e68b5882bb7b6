"""Mapping model files, and the checks that hold for every kind. Nothing in a file is trusted."""

from __future__ import annotations

import errno
import itertools
import json
import math
import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from infer.checkpoints.base import StoredTensor, clipped
from infer.checkpoints.mapped import MappedFile
from infer.errors import InferError, format_bytes

MAX_JSON_BYTES = 100 << 20
MAX_JSON_VALUES = 1 << 22
MAX_FILE_BYTES = 16 << 40


def damaged(path: Path, fault: str) -> InferError:
    return InferError(f"{path} is damaged: {clipped(fault)}. Download or convert it again.")


def incomplete(path: Path, size: int, needed: int, claim: str) -> InferError:
    """The error for a file that is cut short. `claim` leads up to the needed size, as "its tensors need" does."""
    has = format_bytes(size)
    needs = format_bytes(needed)
    if has == needs:
        has = f"{size:,} bytes"
        needs = f"{needed:,} bytes"
    return InferError(f"{path} is incomplete: it has {has}, and {claim} {needs}. Download it again.")


def map_file(path: Path) -> MappedFile:
    """Map a file for reading. One that is missing, empty or a Git LFS pointer is refused."""
    try:
        if not path.is_file():
            raise InferError(f"{path} is missing. Download it, and keep all of a model's files in one folder.")
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size == 0:
                raise InferError(f"{path} is empty. Download it again.")
            data = MappedFile.of(file, path)
    except OSError as error:
        is_too_large = error.errno == errno.ENOMEM
        cure = "Raise the limit on address space" if is_too_large else "Check its permissions and its disk"
        raise InferError(f"cannot read {path}: {error.strerror}. {cure}.") from error
    refuse_lfs_pointer(path, data[:256])
    return data


def refuse_lfs_pointer(name: object, start: bytes) -> None:
    """Refuse the pointer that a clone without Git LFS has in place of a file."""
    if start.startswith(b"version https://git-lfs"):
        raise InferError(f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")


def read_bytes(path: Path, limit: int = MAX_JSON_BYTES) -> bytes:
    """The content of one of a model's small files. One that is unreadable or over the limit is an `InferError`."""
    with map_file(path) as data:
        if len(data) > limit:
            raise damaged(path, f"it has {format_bytes(len(data))}, and the limit is {format_bytes(limit)}")
        return data[:]


def read_json(path: Path, most_values: int = MAX_JSON_VALUES) -> dict[str, Any]:
    """A JSON object in UTF-8, UTF-16 or UTF-32, with or without a BOM."""
    value = parse_json(path, read_bytes(path), most_values)
    if not isinstance(value, dict):
        raise damaged(path, "its JSON is not an object")
    return value


def parse_json(path: Path, text: bytes, most_values: int = MAX_JSON_VALUES, *, unique_keys: bool = False) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table = dict(pairs)
        if len(table) < len(pairs):
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise damaged(path, f"{key!r} appears twice")
        return table

    # A parsed value takes some thirty times as much memory as its text. Each one follows a comma or a bracket.
    if len(text) > most_values and sum(map(text.count, b",[{")) > most_values:
        raise damaged(path, f"its JSON has more than {most_values:,} values, which is the limit")
    try:
        return json.loads(text, object_pairs_hook=unique if unique_keys else None)
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"its JSON is not valid ({error})") from error


def check_shape(path: Path, name: str, shape: tuple[int, ...]) -> None:
    if math.prod(max(length, 1) for length in shape) > MAX_FILE_BYTES:
        raise damaged(path, f"tensor {name!r} has the impossible shape {shape}")


def check_extents(path: Path, size: int, tensors: Iterable[StoredTensor]) -> None:
    """Each tensor must have bytes of its own, inside a file of `size` bytes."""
    extents = sorted((tensor.offset, tensor.offset + tensor.nbytes, tensor.name) for tensor in tensors)
    for (_, end, name), (start, _, following) in itertools.pairwise(extents):
        if start < end:
            raise damaged(path, f"tensors {name!r} and {following!r} overlap")
    if extents:
        _, end, name = extents[-1]
        if end > MAX_FILE_BYTES:
            raise damaged(path, f"tensor {name!r} ends at the impossible offset {end:,}")
        if end > size:
            raise incomplete(path, size, end, "its tensors need")
