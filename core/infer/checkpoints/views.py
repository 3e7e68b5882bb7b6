"""Matrices that a file holds in another arrangement. Whole rows of blocks are moved, and no weight is changed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from infer.checkpoints.base import StoredTensor

_Bytes = NDArray[np.uint8]


@dataclass(frozen=True, eq=False)
class _Derived(StoredTensor):
    """Its bytes are made when they are read, and held until their end is evicted."""

    make: Callable[[int, int], _Bytes] = field(kw_only=True, repr=False)
    """From one byte to another."""
    _held: list[_Bytes] = field(init=False, default_factory=list, repr=False)

    @property
    def data(self) -> _Bytes:
        if not self._held:
            self._held.append(self.make(self.offset, self.offset + self.nbytes))
        return self._held[0]

    def evict(self, start: int = 0, stop: int | None = None) -> None:
        if stop is None or stop >= self.nbytes:
            self._held.clear()


def as_matrix(tensor: StoredTensor, columns: int) -> StoredTensor:
    return replace(tensor, shape=(math.prod(tensor.shape) // columns, columns))


def stacked(pieces: Sequence[StoredTensor]) -> StoredTensor:
    """Matrices of one format and one length of row, each below the last. It goes by the name of the first."""
    shape = sum(piece.shape[0] for piece in pieces), pieces[0].shape[1]
    if len(pieces) == 1:
        return pieces[0]
    starts = [0, *itertools.accumulate(piece.nbytes for piece in pieces)]

    def make(start: int, stop: int) -> _Bytes:
        data = np.empty(stop - start, np.uint8)
        for piece, at in zip(pieces, starts, strict=False):
            if (first := max(start, at)) < (end := min(stop, at + piece.nbytes)):
                data[first - start : end - start] = piece.data[first - at : end - at]
                piece.evict()
        return data

    return _Derived(pieces[0].name, shape, pieces[0].format, b"", make=make)


def transposed(matrix: StoredTensor) -> StoredTensor:
    """Only for formats whose blocks are single weights."""

    def make(start: int, stop: int) -> _Bytes:
        data = matrix.data.view(f"u{matrix.format.nbytes}").reshape(matrix.shape).T.ravel().view(np.uint8)
        matrix.evict()
        return data[start:stop]

    return _Derived(matrix.name, matrix.shape[::-1], matrix.format, b"", make=make)


def computed(like: StoredTensor, shape: tuple[int, ...], compute: Callable[[], _Bytes]) -> StoredTensor:
    """A small tensor with the name and format of another, whose bytes are worked out from others'."""
    return _Derived(like.name, shape, like.format, b"", make=lambda start, stop: compute()[start:stop])
