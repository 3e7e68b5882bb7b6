"""Finds where the last merge joins each piece of a SentencePiece model, for all pieces of one length at once.

It is `merges._last_merge` in NumPy, since that takes seconds for a large vocabulary. A run of a piece's characters is
looked up by its polynomial hash, which is the difference of two running sums.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

LONGEST = 32
"""The most characters of a piece. Longer ones are few, and each length costs rounds of its own."""

_MULTIPLIER = 0x9E3779B97F4A7C15
_POWERS = np.array([pow(_MULTIPLIER, n + 1, 2**64) for n in range(LONGEST)], np.uint64)
_INVERSE_POWERS = np.array([pow(_MULTIPLIER, -n, 2**64) for n in range(LONGEST + 1)], np.uint64)
_NEVER = np.iinfo(np.int32).max

Hashes = NDArray[np.uint64]
Indices = NDArray[np.intp]


def last_cuts(pieces: Sequence[str]) -> list[int]:
    """For each piece, in order of rank, the length of its last merge's left part.

    It is 0 for a piece that merges never make, and for one that is longer than `LONGEST`.
    """
    lengths = np.fromiter(map(len, pieces), np.intp, len(pieces))
    starts = np.cumsum(lengths) - lengths
    characters = _scrambled(np.frombuffer("".join(pieces).encode("utf-32-le", "surrogatepass"), "<u4"))
    groups = []
    for length in range(2, LONGEST + 1):
        ranks = np.flatnonzero(lengths == length)
        sums = np.zeros((len(ranks), length + 1), np.uint64)
        sums[:, 1:] = np.cumsum(characters[starts[ranks, None] + np.arange(length)] * _POWERS[:length], axis=1)
        groups.append((ranks, sums))
    table = _RankTable(np.concatenate([sums[:, -1] for _, sums in groups]), np.concatenate([x for x, _ in groups]))
    cuts = np.zeros(len(pieces), np.intp)
    for ranks, sums in groups:
        if len(ranks):
            cuts[ranks] = _cuts_of(sums, table)
    return list(cuts.tolist())


def _scrambled(characters: NDArray[np.uint32]) -> Hashes:
    values = (characters.astype(np.uint64) + np.uint64(1)) * np.uint64(_MULTIPLIER)
    scrambled: Hashes = (values ^ values >> np.uint64(29)) * np.uint64(_MULTIPLIER)
    return scrambled


class _RankTable:
    """The pieces' ranks by their hashes, which are sorted, with an index of where each value of the top bits starts."""

    _SHIFT = np.uint64(44)

    def __init__(self, hashes: Hashes, ranks: Indices) -> None:
        order = np.argsort(hashes)
        self._hashes = np.append(hashes[order], np.uint64(2**64 - 1))
        self._ranks = np.append(ranks[order], _NEVER).astype(np.int32)
        counts = np.bincount((hashes >> self._SHIFT).astype(np.intp), minlength=1 << 64 - int(self._SHIFT))
        self._starts = (np.cumsum(counts) - counts).astype(np.int32)

    def ranks_of(self, hashes: Hashes) -> NDArray[np.int32]:
        places = self._starts[(hashes >> self._SHIFT).astype(np.intp)]
        behind = np.flatnonzero(self._hashes[places] < hashes)
        places[behind] = np.searchsorted(self._hashes, hashes[behind])
        return np.where(self._hashes[places] == hashes, self._ranks[places], _NEVER)


def _cuts_of(sums: Hashes, table: _RankTable) -> Indices:
    """sums: [pieces, length + 1]. A cut lies before the character of its number, and each merge removes one."""
    count, end = len(sums), sums.shape[1] - 1
    rows = np.arange(count)
    before = np.tile(np.arange(-1, end, dtype=np.int8), (count, 1))
    after = before + 2
    ranks = np.full(sums.shape, _NEVER, np.int32)

    def rank_merge_at(cut: Indices) -> None:
        inner = np.flatnonzero((cut > 0) & (cut < end))
        cut = cut[inner]
        start = before[inner, cut]
        hashes = (sums[inner, after[inner, cut]] - sums[inner, start]) * _INVERSE_POWERS[start]
        ranks[inner, cut] = table.ranks_of(hashes)

    pairs = (sums[:, 2:] - sums[:, :-2]) * _INVERSE_POWERS[: end - 1]
    ranks[:, 1:end] = table.ranks_of(pairs.ravel()).reshape(count, -1)
    is_stuck = np.zeros(count, np.bool_)
    for _ in range(end - 2):
        cut = ranks.argmin(axis=1)
        is_stuck |= ranks[rows, cut] == _NEVER
        cut[is_stuck] = after[is_stuck, 0]  # Any cut will do, so that all pieces can go on together.
        left = before[rows, cut].astype(np.intp)
        right = after[rows, cut].astype(np.intp)
        ranks[rows, cut] = _NEVER
        after[rows, left] = right
        before[rows, right] = left
        rank_merge_at(left)
        rank_merge_at(right)
    return np.where(is_stuck, 0, after[:, 0]).astype(np.intp)
