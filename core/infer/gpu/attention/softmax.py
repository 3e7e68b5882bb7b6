"""The online softmax of kernels whose scores pass through workgroup memory."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

from infer.gpu.attention.tile import Tile
from infer.lang import Array, Float, Int, Scalar, exp, fma, maximum, minimum, where
from infer.ops.attention import NO_SCORE

NO_MAX = NO_SCORE / 2
"""The maximum of no scores. It lies so far above NO_SCORE that a masked key's weight is zero even then."""


def shifted_exp(x: Float, row_max: Float) -> Float:
    return exp(maximum(x - row_max, -128.0))


def ceil_power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def floor_power_of_two(n: int) -> int:
    return 1 << n.bit_length() - 1


def read_floats(shared: Array, at: Int, count: int) -> list[Float]:
    """So many neighbours, from a multiple of their count, in the widest loads."""
    if count % 4:
        return [shared[at + n] for n in range(count)]
    return [x for n in range(0, count, 4) for x in shared.load4(0, at + n)]


class OnlineSoftmax:
    """Traces the running maximum and sum of `count` queries. Each has `lanes` neighbouring invocations.

    An invocation has `width` keys of a block from each of `starts`. With some `slack`, the maximum rises only when a
    score passes it by that much, so that accumulators seldom have to be rescaled.
    """

    def __init__(self, tile: Tile, count: int, slack: float = 0.0) -> None:
        self._k = k = tile.k
        self._op = tile.op
        self._slack = slack
        keys = tile.shape.keys
        self.lanes = min(k.workgroup // ceil_power_of_two(count), keys)
        self.lane = k.local % self.lanes
        self.query = minimum(k.local // self.lanes, count - 1)
        self.is_active = count * self.lanes == k.workgroup or k.local < count * self.lanes
        """An invocation that is left over repeats the last query, and must write nothing."""
        self.width = min(keys // self.lanes, 4)
        self.starts = [self.lane * self.width + key for key in range(0, keys, self.lanes * self.width)]
        self.row_max = k.variable(NO_MAX)
        self._partial_sum = k.variable(0.0)
        self._first, self._last = tile.seen_by(self.query)
        self._shuffled = min(self.lanes, k.subgroup or 1)
        self._exchange = k.shared(k.workgroup // self._shuffled) if self.lanes > self._shuffled else None

    def reset(self) -> None:
        self.row_max.value = NO_MAX
        self._partial_sum.value = 0.0

    def update(self, block_start: Int, dots: Sequence[Sequence[Float]]) -> tuple[list[list[Float]], Float]:
        """Take the products with this invocation's keys. Give their weights, and the factor for earlier weights.

        The whole workgroup must call it, and must pass a barrier before it calls this or `row_sum` again.
        """
        scores = [
            [self._score(dot, block_start + start + n) for n, dot in enumerate(run)]
            for start, run in zip(self.starts, dots, strict=True)
        ]
        block_max = self._across_lanes(maximum, functools.reduce(maximum, (x for run in scores for x in run)))
        old_max = self.row_max.value
        rises = block_max > old_max + self._slack
        row_max = where(rises, block_max, old_max)
        rescale = where(rises, shifted_exp(old_max, row_max), 1.0)
        weights = [[shifted_exp(score, row_max) for score in run] for run in scores]
        block_sum = functools.reduce(operator.add, (x for run in weights for x in run))
        self._partial_sum.value = fma(self._partial_sum.value, rescale, block_sum)
        self.row_max.value = row_max
        return weights, rescale

    def row_sum(self) -> Float:
        return self._across_lanes(operator.add, self._partial_sum.value)

    def _score(self, dot: Float, position: Int) -> Float:
        seen = position <= self._last
        if self._op.window:
            seen &= position >= self._first
        return where(seen, self._op.capped(dot), NO_SCORE)

    def _across_lanes(self, join: Callable[[Float, Float], Float], value: Float) -> Float:
        k = self._k
        for bit in range(self._shuffled.bit_length() - 1):
            value = join(value, k.emit("shuffle_xor", Scalar.F32, value, 1 << bit, pure=False))
        if self._exchange is None:
            return value
        with k.when(k.local % self._shuffled == 0):
            self._exchange[k.local // self._shuffled] = value
        k.barrier()
        count = self.lanes // self._shuffled
        return functools.reduce(join, read_floats(self._exchange, self.query * count, count))
