"""Rotary positions. A step's angles are worked out once, for all the layers that share them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from infer.kernels import Launch, Site
from infer.lang import Float, Int, Schedule, cos, fma, lookup, minimum, round_to_int, sin, to_float, where
from infer.ops.base import Floats, Op, RowKernel
from infer.step import StepTable


def _reduce_range(angle: Float) -> Float:
    """A GPU's sine is good only near zero. 2π goes in three parts, the first two so short that products are exact."""
    periods = to_float(round_to_int(angle * (0.5 / math.pi)))
    for part in (6.28125, 0.001953125, 2 * math.pi - 6.283203125):
        angle = fma(periods, -part, angle)
    return angle


@dataclass(frozen=True)
class Angles(Op):
    """Gives each row's cosines and then its sines, from a frequency for each rotated pair."""

    magnitude: float = 1.0
    axes: tuple[int, ...] = ()
    """For each pair, which of a token's coordinates rotates it. If this is empty, the position rotates them all."""

    def widths(self, frequencies: int) -> tuple[int, ...]:
        return (2 * frequencies,)

    def compute(self, step: StepTable, frequencies: Floats) -> list[Floats]:
        positions = self._position(step, np.arange(step.rows)[:, None], np.arange(len(frequencies)))
        angles = positions.astype(np.float32) * frequencies
        return [np.hstack([np.cos(angles), np.sin(angles)]) * self.magnitude]

    def launches(self, site: Site[Angles], schedule: Schedule) -> list[Launch]:
        k = RowKernel("angles", schedule)
        inputs = k.bind(site.inputs)
        out = k.floats(site.outputs.out, writable=True)
        pairs = site.inputs.frequencies.spec.width
        with k.row() as row:
            for i in k.spread(pairs):
                angle = _reduce_range(self._position(k.step, row, i) * inputs.frequencies[i])
                out[row, i], out[row, pairs + i] = (f(angle) * self.magnitude for f in (cos, sin))
        return [k.launch()]

    def _position(self, step: StepTable, row: Int, pair: Int) -> Int:
        return step.coordinate(row, lookup(self.axes, pair)) if self.axes else step.position(row)


@dataclass(frozen=True)
class Rotate(Op):
    """Applies RoPE: rotates the leading pairs of each head by `angles`, and passes the other dimensions through."""

    head_dim: int
    adjacent: bool
    """Whether pair i is dimensions (2i, 2i + 1). If not, it is (i, i + pairs)."""

    def compute(self, step: StepTable, x: Floats, angles: Floats) -> list[Floats]:
        heads = x.reshape(len(x), -1, self.head_dim)
        cosines, sines = np.split(angles[:, None], 2, axis=-1)
        pair = np.arange(cosines.shape[-1])
        first, second = (2 * pair, 2 * pair + 1) if self.adjacent else (pair, pair + len(pair))
        out = heads.copy()
        out[..., first] = heads[..., first] * cosines - heads[..., second] * sines
        out[..., second] = heads[..., second] * cosines + heads[..., first] * sines
        return [out.reshape(x.shape)]

    def launches(self, site: Site[Rotate], schedule: Schedule) -> list[Launch]:
        k = RowKernel("rope", schedule)
        out = k.floats(site.outputs.out, writable=True)
        inputs = k.bind(site.inputs)
        pairs = site.inputs.angles.spec.width // 2
        with k.row() as row:
            start = k.group_x * self.head_dim
            for i in k.spread(self.head_dim):
                value = self.rotated(lambda j: inputs.x[row, start + j], lambda j: inputs.angles[row, j], pairs, i)
                out[row, start + i] = value
        return [k.launch(site.inputs.x.spec.width // self.head_dim)]

    def rotated(self, head: Callable[[Int], Float], angles: Callable[[Int], Float], pairs: int, i: Int) -> Float:
        """Trace dimension `i` of the rotated head."""
        j = minimum(i, 2 * pairs - 1)
        pair = j // 2 if self.adjacent else j % pairs
        is_first = j % 2 == 0 if self.adjacent else j < pairs
        partner = j ^ 1 if self.adjacent else (j + pairs) % (2 * pairs)
        cross = head(partner) * angles(pairs + pair)
        return where(i == j, head(j) * angles(pair) + where(is_first, -cross, cross), head(i))
