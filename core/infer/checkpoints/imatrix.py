"""Importance matrices, in llama.cpp's files: GGUF, and the older `.dat`."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from infer.checkpoints.base import StoredTensor
from infer.checkpoints.files import check_extents, damaged
from infer.checkpoints.gguf import stored_tensor
from infer.checkpoints.gguf_header import MAGIC, Strings, read_header
from infer.checkpoints.gguf_writer import write_to
from infer.errors import InferError
from infer.formats import Format
from infer.user_files import reading

Floats = NDArray[np.float32]

CHUNK_SIZE = 512
"""The tokens that llama-imatrix reads together by default. A `.dat` file does not say how many it did."""
_PRIOR_TOKENS = 8
"""An expert's means are drawn towards those of all experts, as if it had also seen so many typical tokens."""
_SUMS = ".in_sum2"
_COUNTS = ".counts"


@dataclass(frozen=True)
class ColumnSums:
    """What one matrix, or each of a stack of them, was multiplied by."""

    squares: Floats
    """For each column, the sum of its activations' squares. A stack's matrices follow one another."""
    counts: Floats
    """How many tokens were summed: one number, or one for each matrix of a stack."""

    def means(self, columns: int) -> Floats:
        """The mean square of each column's activations: [matrices, columns]."""
        squares = self.squares.reshape(-1, columns).astype(np.float64)
        counts = np.broadcast_to(self.counts[:, None], (len(squares), 1))
        if not (counts.any() and squares.any()):
            return np.ones(squares.shape, np.float32)
        typical = squares.sum(axis=0) / counts.sum()
        return np.asarray((squares + _PRIOR_TOKENS * typical) / (counts + _PRIOR_TOKENS), np.float32)


@dataclass(frozen=True)
class ImportanceMatrix:
    """How strongly a text drove each column of a model's matrices, and so what an error in that column costs."""

    entries: Mapping[str, ColumnSums]
    """By the matrix's name in GGUF."""
    datasets: Sequence[str]
    """The names of the texts."""
    chunk_count: int
    chunk_size: int
    path: Path | None = None
    """The file that it was read from."""


def read_imatrix(path: Path, f32: Format) -> ImportanceMatrix:
    """Read either kind of file, whatever its name ends in."""
    with reading(path), path.open("rb") as file:
        is_gguf = file.read(len(MAGIC)) == MAGIC
        file.seek(0)
        imatrix = _read_gguf(path, f32) if is_gguf else _read_dat(path, file)
    if not imatrix.entries:
        raise damaged(path, "it has no entries")
    for name, entry in imatrix.entries.items():
        values = np.concatenate([entry.squares, entry.counts])
        if not (np.isfinite(values).all() and (values >= 0).all()):
            raise damaged(path, f"its entry for {name} has values that are negative or not finite")
    return imatrix


def write_imatrix(file: BinaryIO, imatrix: ImportanceMatrix, f32: Format) -> None:
    metadata = {
        "general.type": "imatrix",
        "imatrix.datasets": list(imatrix.datasets),
        "imatrix.chunk_count": imatrix.chunk_count,
        "imatrix.chunk_size": imatrix.chunk_size,
    }
    tensors = []
    for name, entry in sorted(imatrix.entries.items()):
        for suffix, values in ((_SUMS, entry.squares), (_COUNTS, entry.counts)):
            shape = len(entry.counts), len(values) // len(entry.counts)
            tensors.append(StoredTensor(name + suffix, shape, f32, values.astype("<f4").tobytes()))
    write_to(file, metadata, tensors, advance=lambda tensors: None)


def _read_gguf(path: Path, f32: Format) -> ImportanceMatrix:
    header = read_header(path)
    metadata = header.metadata
    if metadata.get("general.type") != "imatrix":
        raise _not_an_imatrix(path)
    wanted = [entry for entry in header.entries if entry.name.endswith((_SUMS, _COUNTS))]
    for entry in wanted:
        if entry.ggml_id != f32.ggml_id:
            raise damaged(path, f"its tensor {entry.name} is not in {f32.name}")
    tensors = [stored_tensor(header, entry, {entry.ggml_id: f32}) for entry in wanted]
    check_extents(path, len(header.data), tensors)
    values = {tensor.name: tensor.data.view("<f4").copy() for tensor in tensors}
    entries = {}
    for name in dict.fromkeys(name.rpartition(".")[0] for name in values):
        squares = values.get(name + _SUMS)
        counts = values.get(name + _COUNTS)
        if squares is None or counts is None or not len(counts) or len(squares) % len(counts):
            raise damaged(path, f"its sums and its counts for {name} do not go together")
        entries[name] = ColumnSums(squares, counts)
    datasets = metadata.get("imatrix.datasets")
    chunks = [metadata.get(f"imatrix.chunk_{key}") for key in ("count", "size")]
    if not (isinstance(datasets, Strings) and all(type(each) is int and each >= 0 for each in chunks)):
        raise damaged(path, "it does not say which texts it was made from, and in how many chunks")
    return ImportanceMatrix(entries, list(datasets), metadata["imatrix.chunk_count"], chunks[1] or CHUNK_SIZE, path)


def _read_dat(path: Path, file: BinaryIO) -> ImportanceMatrix:
    """An entry is a name, a count of chunks, and the mean squares times that count. Arrays follow their lengths."""
    size = path.stat().st_size

    def take(count: int) -> bytes:
        if count > size - file.tell():
            raise _not_an_imatrix(path)
        return file.read(count)

    def number() -> int:
        return int(struct.unpack("<I", take(4))[0])

    def text() -> str:
        return take(number()).decode(errors="replace")

    entries = {}
    for _ in range(number()):
        name = text()
        tokens = np.full(1, max(number(), 1) * CHUNK_SIZE, np.float32)
        with np.errstate(all="ignore"):
            entries[name] = ColumnSums(np.frombuffer(take(4 * number()), "<f4") * CHUNK_SIZE, tokens)
        if not name:
            raise _not_an_imatrix(path)
    # The earliest files end here.
    chunk_count = number() if file.tell() < size else 0
    datasets = [text()] if file.tell() < size else []
    return ImportanceMatrix(entries, datasets, chunk_count, CHUNK_SIZE, path)


def _not_an_imatrix(path: Path) -> InferError:
    return InferError(
        f"{path} is not a whole importance matrix. Give a file from `infer imatrix` or llama-imatrix, "
        "or give a text with --imatrix-text."
    )
