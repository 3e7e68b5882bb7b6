"""A view of a quantised matrix as float32, for rearrangements that its blocks would not survive."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from infer.checkpoints.base import StoredTensor
from infer.checkpoints.views import by_rows
from infer.formats import Block, Format
from infer.lang import Float, Int


class Float32(Format):
    """The format of widened weights. No file has it."""

    weights = 1
    nbytes = 4

    def value(self, block: Block, i: Int) -> Float:
        return block.f32(0)


FLOAT32 = Float32()


def widened(matrix: StoredTensor) -> StoredTensor:
    """Exactly the same weights, in a format whose blocks are single weights."""
    if matrix.format.weights == 1:
        return matrix

    def fill(first: int, stop: int, out: NDArray[np.uint8]) -> None:
        rows = matrix.rows(first, stop)
        out[:] = rows.decode().view(np.uint8)
        rows.evict()

    return by_rows(matrix, FLOAT32, fill, "widened")
