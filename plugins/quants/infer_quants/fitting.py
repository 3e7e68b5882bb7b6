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


def best_scale(format: BlockFormat, groups: Floats, peak_levels: Iterable[float]) -> Floats:
    """The scale of each group: [groups, 1], for [groups, weights]. It may be negative.

    Each of `peak_levels` is a level to try mapping the largest weight to. That rounds every weight to a level, and
    the scale for those levels is a weighted least-squares fit.
    """
    x = np.ascontiguousarray(groups.T)
    low = x.min(axis=0)
    high = x.max(axis=0)
    peak = np.where(high > -low, high, low)
    x = ratio(x, peak)
    importance = _importance(x)
    scale = np.zeros_like(peak)
    best_gain = np.zeros_like(peak)
    for peak_level in peak_levels:
        levels = _nearest_levels(format, x * np.float32(peak_level))
        weighted = importance * levels
        covariance = _total(weighted * x)
        fit = ratio(covariance, _total(weighted * levels))
        gain = fit * covariance
        is_better = gain > best_gain
        scale = np.where(is_better, fit, scale)
        best_gain = np.where(is_better, gain, best_gain)
    return np.reshape(scale * peak, (-1, 1))


def best_range(format: BlockFormat, groups: Floats, *, spans_zero: bool = False) -> tuple[Floats, Floats]:
    """The two floats of `scale · code + offset`, each [groups, 1]. With `spans_zero`, no offset is positive."""
    x = np.ascontiguousarray(groups.T)
    max_code = 2**format.bits - 1
    low = np.minimum(x.min(axis=0), 0) if spans_zero else x.min(axis=0)
    span = x.max(axis=0) - low
    unit = ratio(x - low, span)
    importance = _importance(ratio(x, np.abs(x).max(axis=0)))
    importance = ratio(importance, _total(importance))
    mean = _total(importance * unit)
    scale = np.full_like(span, 1 / max_code)
    offset = np.zeros_like(span)
    best_gain = np.zeros_like(span)
    for below, above in ((0, 0), (0, 0.4), (0.4, 0), (0.4, 0.4), (0, -0.4), (-0.4, 0), (0.4, -0.4), (-0.4, 0.4)):
        codes = _nearest_levels(format, unit * (max_code + below + above) - below)
        mean_code = _total(importance * codes)
        centred = codes - mean_code
        covariance = _total(importance * centred * unit)
        fit = ratio(covariance, _total(importance * centred * centred))
        start = mean - fit * mean_code
        gain = fit * covariance
        is_better = (gain > best_gain) & ((low + start * span <= 0) | (not spans_zero))
        scale = np.where(is_better, fit, scale)
        offset = np.where(is_better, start, offset)
        best_gain = np.where(is_better, gain, best_gain)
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
    """The quotient, or zero where the divisor is zero."""
    return np.asarray(dividend / np.where(divisor == 0, np.inf, divisor).astype(np.float32), np.float32)


def _importance(x: Floats) -> Floats:
    """How much each weight's error counts. A model suffers more from a clipped outlier than its square says."""
    squares = x * x
    return np.sqrt(squares + _total(squares) / len(x))


def _nearest_levels(format: BlockFormat, steps: Floats) -> Floats:
    if format.table:
        return np.take(np.array(format.table, np.float32), _by_halves(format.table, steps))
    return np.clip(np.rint(steps), -format.zero, 2**format.bits - 1 - format.zero)


def _by_halves(table: tuple[int, ...], steps: Floats) -> Bytes:
    """The levels are ascending integers, so all values within one half of a step have the same nearest one."""
    return np.take(_codes_of_halves(table), ((np.clip(steps, table[0], table[-1]) - table[0]) * 2).astype(np.intp))


@functools.cache
def _codes_of_halves(table: tuple[int, ...]) -> Bytes:
    middles = np.arange(table[0] + 0.25, table[-1] + 0.5, 0.5)
    return np.asarray(np.abs(middles[:, None] - table).argmin(axis=1), np.uint8)


def _total(x: Floats) -> Floats:
    """Sum each column, in one order however many there are, so that a block never depends on its neighbours."""
    while half := len(x) // 2:
        x = x[:half] + x[half:]
    return x.reshape(-1)
