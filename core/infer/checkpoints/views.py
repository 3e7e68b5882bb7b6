"""Tensors that are rearranged from those in a file. Their bytes are made when they are read."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from infer.cache import fingerprint
from infer.checkpoints.base import StoredTensor
from infer.formats import Block, Format
from infer.lang import Float, Int

_Bytes = NDArray[np.uint8]


class Float32(Format):
    """The format of widened weights. No file has it."""

    weights = 1
    nbytes = 4

    def value(self, block: Block, i: Int) -> Float:
        return block.f32(0)


FLOAT32 = Float32()


@dataclass(frozen=True, eq=False)
class _Derived(StoredTensor):
    """A tensor whose bytes are made from its `parts` when they are read, and held until their end is evicted."""

    make: Callable[[int, int], _Bytes] = field(kw_only=True, repr=False)
    """Makes the bytes from one offset up to another."""
    parts: Sequence[StoredTensor] = field(kw_only=True, repr=False)
    method: str | None = field(default=None, kw_only=True, repr=False)
    """Names all that `make` depends on besides the parts and the format, if that is known."""
    _held: list[_Bytes] = field(init=False, default_factory=list, repr=False)

    @property
    def data(self) -> _Bytes:
        if not self._held:
            self._held.append(self.make(self.offset, self.offset + self.nbytes))
        return self._held[0]

    @property
    def origins(self) -> Sequence[StoredTensor]:
        return [origin for part in self.parts for origin in part.origins]

    @property
    def identity(self) -> str | None:
        parts = [part.identity for part in self.parts]
        return self._identity_in(f"{self.method} {parts}") if self.method and all(parts) else None

    def evict(self, start: int = 0, stop: int | None = None) -> None:
        if stop is None or stop >= self.nbytes:
            self._held.clear()


def as_matrix(tensor: StoredTensor, columns: int) -> StoredTensor:
    return replace(tensor, shape=(math.prod(tensor.shape) // columns, columns))


def stacked(parts: Sequence[StoredTensor]) -> StoredTensor:
    """Matrices of one format and one length of row, each below the last. It goes by the name of the first."""
    shape = sum(part.shape[0] for part in parts), parts[0].shape[1]
    if len(parts) == 1:
        return parts[0]
    starts = [0, *itertools.accumulate(part.nbytes for part in parts)]

    def make(start: int, stop: int) -> _Bytes:
        data = np.empty(stop - start, np.uint8)
        for part, at in zip(parts, starts, strict=False):
            first = max(start, at)
            end = min(stop, at + part.nbytes)
            if first < end:
                data[first - start : end - start] = part.data[first - at : end - at]
                part.evict()
        return data

    return _Derived(parts[0].name, shape, parts[0].format, b"", make=make, parts=parts, method="stacked")


def widened(tensor: StoredTensor) -> StoredTensor:
    """Exactly the same weights, in a format whose blocks are single weights."""
    if tensor.format.weights == 1:
        return tensor
    matrix = as_matrix(tensor, tensor.shape[-1])

    def fill(first: int, stop: int, out: _Bytes) -> None:
        rows = matrix.rows(first, stop)
        out[:] = rows.decode().view(np.uint8)
        rows.evict()

    return by_rows(tensor, FLOAT32, fill, "widened")


def transposed(matrix: StoredTensor) -> StoredTensor:
    """The transpose of a matrix in a format whose blocks are single weights."""

    def make(start: int, stop: int) -> _Bytes:
        data = matrix.data.view(f"u{matrix.format.nbytes}").reshape(matrix.shape).T.ravel().view(np.uint8)
        matrix.evict()
        return data[start:stop]

    return _Derived(matrix.name, matrix.shape[::-1], matrix.format, b"", make=make, parts=[matrix], method="transposed")


def computed(like: StoredTensor, shape: tuple[int, ...], compute: Callable[[], _Bytes]) -> StoredTensor:
    """A small tensor with the name and format of another, whose bytes `compute` makes when they are read."""
    return _Derived(like.name, shape, like.format, b"", make=lambda start, stop: compute()[start:stop], parts=[like])


def by_rows(
    like: StoredTensor, format: Format, fill: Callable[[int, int, _Bytes], None], method: str | None = None
) -> StoredTensor:
    """A tensor with the name and shape of another. `fill(first, stop, out)` writes some rows as [rows, bytes].

    With a `method` that names all that `fill` depends on besides that tensor and the format, it can be cached.
    """
    return from_rows(like.name, like.shape, format, [like], fill, method)


def from_rows(
    name: str,
    shape: tuple[int, ...],
    format: Format,
    parts: Sequence[StoredTensor],
    fill: Callable[[int, int, _Bytes], None],
    method: str | None = None,
) -> StoredTensor:
    """As `by_rows`, for a tensor of any shape that is made from several others."""
    row_bytes = format.size_of(shape[-1:])

    def make(start: int, stop: int) -> _Bytes:
        first = start // row_bytes
        end = -(-stop // row_bytes)
        rows = np.empty((end - first, row_bytes), np.uint8)
        fill(first, end, rows)
        return rows.reshape(-1)[start - first * row_bytes : stop - first * row_bytes]

    return _Derived(name, shape, format, b"", make=make, parts=parts, method=method)


def alternate_rows(matrix: StoredTensor, parity: int) -> StoredTensor:
    """The even rows of a matrix, or with a `parity` of 1 the odd ones."""

    def fill(first: int, stop: int, out: _Bytes) -> None:
        pairs = matrix.rows(2 * first, 2 * stop)
        out[:] = pairs.data.reshape(stop - first, 2, -1)[:, parity]
        pairs.evict()

    shape = matrix.shape[0] // 2, matrix.shape[1]
    return from_rows(matrix.name, shape, matrix.format, [matrix], fill, f"alternate rows {parity}")


def reordered(tensor: StoredTensor, axis: int, order: NDArray[np.intp]) -> StoredTensor:
    """Entry i along the first or last axis is the tensor's `order[i]`. Along rows, blocks are widened first."""
    moves_rows = axis % len(tensor.shape) < len(tensor.shape) - 1
    tensor = tensor if moves_rows else widened(tensor)
    matrix = as_matrix(tensor, tensor.shape[-1])

    def fill(first: int, stop: int, out: _Bytes) -> None:
        rows = matrix.data.reshape(matrix.shape[0], -1)
        if moves_rows:
            out[:] = rows[order[first:stop]]
        else:
            out[:] = rows[first:stop].reshape(len(out), len(order), -1)[:, order].reshape(out.shape)
        matrix.evict()

    return by_rows(tensor, tensor.format, fill, f"reordered {axis} {fingerprint(order.tobytes())}")


def pieces(tensor: StoredTensor, weights: int, first: int = 0, stop: int | None = None) -> Iterator[StoredTensor]:
    """Runs of rows with about so many weights each. One leaves memory when the next is asked for."""
    if not tensor.nbytes:
        return
    matrix = as_matrix(tensor, (tensor.shape or (1,))[-1])
    rows = max(weights // matrix.shape[1], 1)
    stop = matrix.shape[0] if stop is None else stop
    for start in range(first, stop, rows):
        piece = matrix.rows(start, min(start + rows, stop))
        yield piece
        piece.evict()
