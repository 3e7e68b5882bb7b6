"""Searches for the scales that lose least.

A search tries several ways to lay a group's weights over the format's levels. Each rounds every weight to a level, and
weighted least squares then gives the best scale for those levels, and its error, from two or three sums.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from infer_quants.groups import Floats, Groups, dot, ratio

Halves = NDArray[np.float16]

_MARGINS = ((0, 0), *((below, above) for below in (-0.6, -0.2, 0.2, 0.6) for above in (-0.6, -0.2, 0.2, 0.6)))
"""How many steps to try laying a group's range below the lowest code, and above the highest."""


def best_scale(groups: Groups, peak_levels: Sequence[float]) -> Floats:
    """The scale of each group, which may be negative. Each of `peak_levels` is tried for its largest weight."""
    peak = np.where(groups.high > -groups.low, groups.high, groups.low)
    unit = groups.x * ratio(1, peak)
    weighted = groups.cost * unit
    covariances = []
    variances = []
    for peak_level in peak_levels:
        levels = groups.levels(unit * np.float32(peak_level))
        covariances.append(dot(weighted, levels))
        variances.append(dot(groups.cost, np.square(levels, out=levels)))
    covariance = np.stack(covariances)
    fits = ratio(covariance, np.stack(variances))
    return np.asarray(_chosen(fits, (fits * covariance).argmax(axis=0)) * peak)


def best_range(groups: Groups, *, spans_zero: bool) -> tuple[Floats, Floats]:
    """The two floats of `scale · code + offset` for each group. With `spans_zero`, no offset is positive."""
    max_code = 2**groups.format.bits - 1
    low = np.minimum(groups.low, 0) if spans_zero else groups.low
    span = groups.high - low
    unit = (groups.x - low) * ratio(1, span)
    share = groups.cost * ratio(1, dot(groups.cost, np.ones_like(unit)))
    mean = dot(share, unit)
    weighted = share * (unit - mean)
    middle = np.float32(max_code / 2)

    def fitted(steps: Floats) -> Floats:
        """The scale, the offset and the gain of the least-squares fit for the nearest codes."""
        codes = groups.levels(steps)
        codes -= middle  # Smaller squares lose less to rounding.
        mean_code = dot(share, codes)
        covariance = dot(weighted, codes)
        variance = dot(share, np.square(codes, out=codes)) - mean_code * mean_code
        scale = ratio(covariance, np.where(variance > 1e-5, variance, 0))
        offset = mean - scale * (mean_code + middle)
        is_legal = (low + offset * span <= 0) | (not spans_zero)
        return np.stack([scale, offset, np.where(is_legal, scale * covariance, 0)])

    best = np.zeros((3, len(span)), np.float32)
    best[0] = 1 / max_code
    for below, above in _MARGINS:
        tried = fitted(unit * np.float32(max_code + below + above) - np.float32(below))
        best = np.where(tried[2] > best[2], tried, best)
    tried = fitted((unit - best[1]) * ratio(1, best[0]))  # The fit has moved some weights nearer to other codes.
    scale, offset, _ = np.where(tried[2] > best[2], tried, best)
    return scale * span, low + offset * span


def factored_scales(groups: Groups, scales: Floats, extreme: int) -> tuple[Halves, Floats]:
    """Groups' scales as a half for each block, [blocks, 1], times an integer for each group, [blocks, groups].

    The largest scale of a block gets the integer `extreme`.
    """
    block_scale, choices = _roundings(groups, scales, extreme)
    errors = np.stack([groups.errors(product(block_scale, each)) for each in choices])
    return block_scale, _chosen(np.stack(choices), errors.argmin(axis=0))


def factored_ranges(
    groups: Groups, scales: Floats, offsets: Floats, extreme: int
) -> tuple[Halves, Floats, Halves, Floats]:
    """As `factored_scales`, for the scales and then for the minimums, which are the negated offsets."""
    block_scale, scale_choices = _roundings(groups, scales, extreme)
    block_min, min_choices = _roundings(groups, -offsets, extreme)
    pairs = list(itertools.product(scale_choices, min_choices))
    errors = np.stack([groups.errors(product(block_scale, scale), -product(block_min, low)) for scale, low in pairs])
    group_scales, group_mins = (_chosen(np.stack(each), errors.argmin(axis=0)) for each in zip(*pairs, strict=True))
    return block_scale, group_scales, block_min, group_mins


def product(block_factor: Halves, group_factors: Floats) -> Floats:
    """The scale or the minimum of each group, in the order of `Groups`."""
    return np.ravel(block_factor.astype(np.float32) * group_factors)


def _roundings(groups: Groups, scales: Floats, extreme: int) -> tuple[Halves, list[Floats]]:
    """A block's factor, and the integers around each group's scale. The nearest does not always lose least.

    Where a few weights count most, one further off may suit just those.
    """
    scales = scales.reshape(groups.blocks, -1)
    largest = np.take_along_axis(scales, np.abs(scales).argmax(axis=1, keepdims=True), axis=1)
    block_factor = (largest / extreme).astype(np.float16)
    below = np.floor(ratio(scales, block_factor))
    nearby = (-1, 0, 1, 2) if groups.has_importance else (0, 1)
    return block_factor, [(below + n).clip(min(extreme, 0), max(extreme, -extreme - 1)) for n in nearby]


def _chosen(choices: Floats, index: NDArray[np.intp]) -> Floats:
    """For each group, the entry of its own along the first axis."""
    return choices.reshape(len(choices), -1)[index, np.arange(len(index))].reshape(choices.shape[1:])
