"""Encodes the I-quants whose weights have signs: it finds each group's odd scale, and the nearest entry for each run.

The weighted distance from a run to every entry of the codebook is one matrix product, so the search is exhaustive.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from infer.formats import CodebookFormat
from infer_quants.fields import packed
from infer_quants.fitting import Halves
from infer_quants.groups import Bytes, Floats, by_group, error_costs, ratio

_TOP_STEP = 15
_GUESSED_SIZE = 0.69
"""Times a group's size, over the codebook's root mean square, this is near the best scale of real weights."""
_TRIED = (0.76, 0.9, 1.06, 1.25)
"""The multiples of that guess to try."""
_TILE = 32
_TILES = 4
"""BLAS multiplies so few runs on the calling thread, and the distances of so many tiles stay in the cache."""


@dataclass(frozen=True)
class Fit:
    """The fields of some blocks, each as [blocks, values]."""

    scale: Halves
    steps: Bytes
    """A group's scale is twice its step, plus one."""
    entries: NDArray[np.uint16]
    signs: Bytes
    """A bit for each weight, set if it is negative."""


def fit(format: CodebookFormat, blocks: Floats, importance: Floats | None, *, even_signs: bool) -> Fit:
    """With `even_signs`, each eight weights must have an even number of negative ones."""
    cost = np.ascontiguousarray(error_costs(by_group(blocks, format.group), importance).T)
    x = blocks.reshape(cost.shape)
    is_negative = x < 0
    if even_signs:
        eights = is_negative.reshape(-1, 8)
        cheapest = (cost * np.abs(x)).reshape(-1, 8).argmin(axis=1)
        eights[np.arange(len(eights)), cheapest] ^= np.logical_xor.reduce(eights, axis=1)
    sizes = np.where(is_negative, -x, x)

    codebook = format.entries.astype(np.float32)
    scales = _best_scales(codebook, sizes, cost).reshape(len(blocks), -1)
    unit = scales.max(axis=1, keepdims=True) / (2 * _TOP_STEP + 1)
    below = np.floor((ratio(scales, unit) - 1) / 2).reshape(-1, 1)
    sizes = ratio(sizes.reshape(blocks.shape), unit).reshape(cost.shape)

    tried_steps = np.stack([below, below + 1]).clip(0, _TOP_STEP)
    tried_entries = np.stack([_nearest(codebook, sizes / (2 * steps + 1), cost) for steps in tried_steps])
    levels = codebook[tried_entries].reshape(-1, *cost.shape) * (2 * tried_steps + 1)
    best = np.sum(cost * (levels - sizes) ** 2, axis=2).argmin(axis=0), np.arange(len(cost))

    # With its levels chosen, a block's scale is a least-squares fit.
    weighted = (cost * levels[best]).reshape(blocks.shape)
    covariance, variance = (np.sum(weighted * each.reshape(blocks.shape), axis=1) for each in (sizes, levels[best]))
    scale = unit * ratio(covariance, variance)[:, None] * 2**format.fraction_bits
    return Fit(
        scale.astype(np.float16),
        tried_steps[best].astype(np.uint8).reshape(len(blocks), -1),
        tried_entries[best].reshape(len(blocks), -1),
        packed(is_negative.reshape(blocks.shape).view(np.uint8), bits=1, run=1),
    )


def _best_scales(codebook: Floats, sizes: Floats, cost: Floats) -> Floats:
    """The scale of each group, if it could be any float. `sizes` and `cost` are [groups, weights]."""
    peak = sizes.max(axis=1, keepdims=True)
    unit = ratio(sizes, peak)
    squares = unit * unit
    # The group's size is a geometric mean of its peak, its root mean square, and the same by cost.
    by_cost = ratio(np.sum(cost * squares, axis=1, keepdims=True), cost.sum(axis=1, keepdims=True))
    size = (squares.mean(axis=1, keepdims=True) * by_cost) ** np.float32(1 / 8)
    guess = size * np.float32(_GUESSED_SIZE / np.sqrt(np.mean(codebook * codebook)))
    entries = np.stack([_nearest(codebook, ratio(unit, guess * each), cost) for each in _TRIED])
    levels = codebook[entries].reshape(-1, *cost.shape)
    covariance = np.sum(cost * unit * levels, axis=2)
    fits = ratio(covariance, np.sum(cost * levels * levels, axis=2))
    return np.asarray(fits[(fits * covariance).argmax(axis=0), np.arange(len(cost))].clip(0) * peak.ravel())


def _nearest(codebook: Floats, targets: Floats, cost: Floats) -> NDArray[np.uint16]:
    """The entry with the least Σ cost · (target − entry)² for each run: [groups, runs of a group]."""
    size = codebook.shape[1]
    terms = np.ascontiguousarray(np.hstack([-2 * codebook, codebook * codebook]).T)
    tiles = np.hstack([(cost * targets).reshape(-1, size), cost.reshape(-1, size)]).reshape(-1, _TILE, 2 * size)
    nearest = np.empty(tiles.shape[:2], np.uint16)
    for first in range(0, len(tiles), _TILES):
        nearest[first : first + _TILES] = (tiles[first : first + _TILES] @ terms).argmin(axis=2)
    return nearest.reshape(len(targets), -1)
