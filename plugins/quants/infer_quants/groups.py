"""Groups of weights that share a scale, and the sums from which the searches work out each scale's error.

Arrays hold [weights of a group, groups], so that every pass runs along memory and a value per group broadcasts.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infer.formats import BlockFormat

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

_LEAST_IMPORTANCE = 1e-4
"""As a share of the greatest in a group. Sums in float32 could not tell the errors of lesser weights apart."""


class Groups:
    """Some blocks' weights as `x`, with what the square of each one's error costs as `cost`."""

    def __init__(self, format: BlockFormat, blocks: Floats, importance: Floats | None) -> None:
        self.format = format
        self.blocks = len(blocks)
        self.x = by_group(blocks, format.group)
        self.low = self.x.min(axis=0)
        self.high = self.x.max(axis=0)
        self.has_importance = importance is not None
        self.cost = error_costs(self.x, importance)

    def levels(self, steps: Floats) -> Floats:
        """The format's nearest level to each multiple of a scale. It may write over `steps`."""
        format = self.format
        if format.table:
            return _levels_of_halves(format.table).take(_halves(format.table, steps), mode="clip")
        np.rint(steps, out=steps)
        return steps.clip(np.float32(-format.zero), np.float32(2**format.bits - 1 - format.zero), out=steps)

    def errors(self, scale: Floats, offset: Floats | None = None) -> Floats:
        """What each group loses when it is rounded to `scale · level + offset`."""
        x = self.x if offset is None else self.x - offset
        missed = self.levels(x * ratio(1, scale))
        missed *= scale
        missed -= x
        return dot(self.cost, np.square(missed, out=missed))

    def codes(self, scale: NDArray[Any], offset: NDArray[Any] | None = None) -> Bytes:
        """The code of the nearest `scale · level + offset` to each weight: [blocks, weights]."""
        format = self.format
        steps = (self.x if offset is None else self.x - offset.astype(np.float32)) * ratio(1, scale)
        if format.table:
            codes = _codes_of_halves(format.table).take(_halves(format.table, steps), mode="clip")
        else:
            codes = (self.levels(steps) + format.zero).astype(np.uint8)
        return codes.T.reshape(self.blocks, -1)


def by_group(blocks: Floats, group: int) -> Floats:
    return np.ascontiguousarray(blocks.reshape(-1, group).T, np.float32)


def error_costs(x: Floats, importance: Floats | None) -> Floats:
    """What the square of each weight's error costs, beside the others of its group. `importance` is by block."""
    if importance is not None:
        given = by_group(importance, len(x))
        return given * ratio(1, given.max(axis=0)) + np.float32(_LEAST_IMPORTANCE)
    # With no better knowledge, large weights count more: a clipped outlier harms a model more than its square says.
    unit = x * ratio(1, np.abs(x).max(axis=0))
    return np.sqrt(unit * unit + dot(unit, unit) / len(x))


def dot(a: Floats, b: Floats) -> Floats:
    """Each group's sum of products, in one order however many groups there are."""
    if a.shape[1] == 1:  # NumPy would sum a lone column in another order.
        return dot(a.repeat(2, axis=1), b.repeat(2, axis=1))[:1]
    halves = 2, -1, a.shape[1]  # Two short sums lose less to rounding than one long one.
    first, second = np.einsum("hij,hij->hj", a.reshape(halves), b.reshape(halves))
    return np.asarray(first + second)


def ratio(dividend: NDArray[Any] | float, divisor: NDArray[Any]) -> Floats:
    """The quotient, or zero where the divisor is too near zero to have a reciprocal."""
    divisor = divisor.astype(np.float32, copy=False)
    is_zero = np.abs(divisor) < np.finfo(np.float32).tiny
    return np.asarray(dividend / np.where(is_zero, np.float32(np.inf), divisor), np.float32)


def _halves(table: tuple[int, ...], steps: Floats) -> NDArray[np.intp]:
    """Count half steps from the lowest level. Levels are integers, so all within one half have the same nearest."""
    steps -= np.float32(min(table))
    steps += steps
    return steps.astype(np.intp)


@functools.cache
def _codes_of_halves(table: tuple[int, ...]) -> Bytes:
    middles = np.arange(min(table) + 0.25, max(table) + 0.5, 0.5)
    return np.asarray(np.abs(middles[:, None] - table).argmin(axis=1), np.uint8)


@functools.cache
def _levels_of_halves(table: tuple[int, ...]) -> Floats:
    return np.array(table, np.float32)[_codes_of_halves(table)]
