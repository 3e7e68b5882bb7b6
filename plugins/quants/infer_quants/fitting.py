"""Chooses the scales that lose least, for groups of weights that share one.

The searches hold [weights, groups], so that every pass runs along memory.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infer.formats import BlockFormat

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]


def best_scale(format: BlockFormat, groups: Floats, landings: Iterable[float]) -> Floats:
    """[groups, 1], for [groups, weights]. A landing is a place among the levels at which to try the largest weight.

    Each gives a set of levels, whose best scale is a least-squares fit. It may be negative.
    """
    x = np.ascontiguousarray(groups.T)
    low, high = x.min(axis=0), x.max(axis=0)
    peak = np.where(high > -low, high, low)
    x = ratio(x, peak)
    care = _care(x)
    scale, best = np.zeros_like(peak), np.zeros_like(peak)
    for landing in landings:
        levels = _nearest_levels(format, x * np.float32(landing))
        weighted = care * levels
        along = _total(weighted * x)
        fit = ratio(along, _total(weighted * levels))
        is_better = (gain := fit * along) > best
        scale, best = np.where(is_better, fit, scale), np.where(is_better, gain, best)
    return np.reshape(scale * peak, (-1, 1))


def best_range(format: BlockFormat, groups: Floats, *, spans_zero: bool = False) -> tuple[Floats, Floats]:
    """The two floats of `scale · code + offset`, each [groups, 1]. With `spans_zero`, no offset is positive."""
    x, top = np.ascontiguousarray(groups.T), 2**format.bits - 1
    low = np.minimum(x.min(axis=0), 0) if spans_zero else x.min(axis=0)
    span = x.max(axis=0) - low
    unit, care = ratio(x - low, span), _care(ratio(x, np.abs(x).max(axis=0)))
    care = ratio(care, _total(care))
    mean = _total(care * unit)
    scale, offset, best = np.full_like(span, 1 / top), np.zeros_like(span), np.zeros_like(span)
    for below, above in ((0, 0), (0, 0.4), (0.4, 0), (0.4, 0.4), (0, -0.4), (-0.4, 0), (0.4, -0.4), (-0.4, 0.4)):
        codes = _nearest_levels(format, unit * (top + below + above) - below)
        mean_code = _total(care * codes)
        centred = codes - mean_code
        along = _total(care * centred * unit)
        fit = ratio(along, _total(care * centred * centred))
        start = mean - fit * mean_code
        is_better = ((gain := fit * along) > best) & ((low + start * span <= 0) | (not spans_zero))
        scale, offset, best = (np.where(is_better, *pair) for pair in ((fit, scale), (start, offset), (gain, best)))
    return (scale * span)[:, None], (low + offset * span)[:, None]


def nearest_codes(format: BlockFormat, weights: Floats, scale: NDArray[Any]) -> Bytes:
    steps = ratio(weights, scale)
    if format.table:
        return _by_halves(format.table, steps)
    return (_nearest_levels(format, steps) + format.zero).astype(np.uint8)


def groups_of(format: BlockFormat, blocks: Floats) -> Floats:
    return blocks.reshape(-1, format.group)


def factored(scales: Floats, blocks: int, extreme: int) -> tuple[NDArray[np.float16], Floats]:
    """Groups' scales as a float for each block times a whole number for each group. The largest gets `extreme`."""
    scales = scales.reshape(blocks, -1)
    scale = (np.take_along_axis(scales, np.abs(scales).argmax(axis=1, keepdims=True), 1) / extreme).astype(np.float16)
    return scale, np.clip(np.rint(ratio(scales, scale)), min(extreme, 0), max(extreme, -extreme - 1))


def for_each_weight(format: BlockFormat, scale: NDArray[np.float16], factors: Floats) -> Floats:
    return np.repeat(scale * factors, format.group, axis=1)


def ratio(dividend: NDArray[Any], divisor: NDArray[Any]) -> Floats:
    """Zero where the divisor is."""
    return np.asarray(dividend / np.where(divisor == 0, np.inf, divisor).astype(np.float32), np.float32)


def _care(x: Floats) -> Floats:
    """How much each weight's error counts. A model suffers more from a clipped outlier than its square says."""
    squares = x * x
    return np.sqrt(squares + _total(squares) / len(x))


def _nearest_levels(format: BlockFormat, steps: Floats) -> Floats:
    if format.table:
        return np.take(np.array(format.table, np.float32), _by_halves(format.table, steps))
    return np.clip(np.rint(steps), -format.zero, 2**format.bits - 1 - format.zero)


def _by_halves(table: tuple[int, ...], steps: Floats) -> Bytes:
    """The levels are whole and ascend, so all within one half of a step have the same nearest one."""
    return np.take(_codes_of_halves(table), ((np.clip(steps, table[0], table[-1]) - table[0]) * 2).astype(np.intp))


@functools.cache
def _codes_of_halves(table: tuple[int, ...]) -> Bytes:
    middles = np.arange(table[0] + 0.25, table[-1] + 0.5, 0.5)
    return np.asarray(np.abs(middles[:, None] - table).argmin(axis=1), np.uint8)


def _total(x: Floats) -> Floats:
    """Down each column, in one order however many there are, so that a block never depends on its neighbours."""
    while half := len(x) // 2:
        x = x[:half] + x[half:]
    return x.reshape(-1)
