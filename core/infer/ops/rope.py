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


def _within_a_turn(angle: Float) -> Float:
    """A GPU's sine is good only near zero. 2π goes in three parts, the first two so short that products are exact."""
    turns = to_float(round_to_int(angle * (0.5 / math.pi)))
    for part in (6.28125, 0.001953125, 2 * math.pi - 6.283203125):
        angle = fma(turns, -part, angle)
    return angle


@dataclass(frozen=True)
class Angles(Op):
    """Frequencies [pairs] to each row's cosines, then its sines."""

    input_names = ("frequencies",)

    magnitude: float = 1.0
    axes: tuple[int, ...] = ()
    """For each pair, which of a token's coordinates turns it. With none, its position turns them all."""

    def widths(self, *inputs: int) -> tuple[int, ...]:
        return (2 * inputs[0],)

    def compute(self, step: StepTable, *inputs: Floats) -> list[Floats]:
        place = self._place(step, np.arange(step.rows)[:, None], np.arange(len(inputs[0])))
        angles = place.astype(np.float32) * inputs[0]
        return [np.hstack([np.cos(angles), np.sin(angles)]) * self.magnitude]

    def launches(self, site: Site[Angles], schedule: Schedule) -> list[Launch]:
        k = RowKernel("angles", schedule)
        frequencies, out = k.floats(site.inputs[0]), k.floats(site.outputs[0], writable=True)
        pairs = site.inputs[0].spec.width
        with k.row() as row:
            for i in k.spread(pairs):
                angle = _within_a_turn(self._place(k.step, row, i) * frequencies[i])
                out[row, i], out[row, pairs + i] = cos(angle) * self.magnitude, sin(angle) * self.magnitude
        return [k.launch()]

    def _place(self, step: StepTable, row: Int, pair: Int) -> Int:
        return step.coordinate(row, lookup(self.axes, pair)) if self.axes else step.position(row)


@dataclass(frozen=True)
class Rotate(Op):
    """(x, angles). Turns the leading pairs of each head, and passes the rest."""

    input_names = ("x", "angles")

    head_dim: int
    adjacent: bool
    """Whether pair i is dimensions (2i, 2i + 1). If not, it is (i, i + pairs)."""

    def widths(self, *inputs: int) -> tuple[int, ...]:
        return inputs[:1]

    def compute(self, step: StepTable, *inputs: Floats) -> list[Floats]:
        x, angles = inputs
        heads = x.reshape(len(x), -1, self.head_dim)
        cosines, sines = np.split(angles[:, None], 2, axis=-1)
        pair = np.arange(cosines.shape[-1])
        first, second = (2 * pair, 2 * pair + 1) if self.adjacent else (pair, pair + len(pair))
        turned = heads.copy()
        turned[..., first] = heads[..., first] * cosines - heads[..., second] * sines
        turned[..., second] = heads[..., second] * cosines + heads[..., first] * sines
        return [turned.reshape(x.shape)]

    def launches(self, site: Site[Rotate], schedule: Schedule) -> list[Launch]:
        k = RowKernel("rope", schedule)
        (x, angles), out = map(k.floats, site.inputs), k.floats(site.outputs[0], writable=True)
        width, turning = (operand.spec.width for operand in site.inputs)
        with k.row() as row:
            head = k.group_x * self.head_dim
            for i in k.spread(self.head_dim):
                out[row, head + i] = self.turn(lambda j: x[row, head + j], lambda j: angles[row, j], turning // 2, i)
        return [k.launch(width // self.head_dim)]

    def turn(self, head: Callable[[Int], Float], angles: Callable[[Int], Float], pairs: int, i: Int) -> Float:
        """Traces dimension `i` of the turned head."""
        j = minimum(i, 2 * pairs - 1)
        if self.adjacent:
            pair, first, partner = j // 2, j % 2 == 0, j ^ 1
        else:
            pair, first, partner = j % pairs, j < pairs, (j + pairs) % (2 * pairs)
        cross = head(partner) * angles(pairs + pair)
        return where(i == j, head(j) * angles(pair) + where(first, -cross, cross), head(i))
