"""The shortest list of BPE merges that encodes as a longer one, or as SentencePiece's scores do.

No merge crosses the ends of a token while it forms, so it forms in any text just as it does alone, and always by the
same last merge. Converters list every way to cut a token in two, and loading them all doubles time and memory.
"""

from __future__ import annotations

import operator
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import repeat
from typing import TypeVar

from infer.text.last_cuts import LONGEST, last_cuts

Merge = str | Sequence[str]
"""Two tokens, as a pair or with a space between them."""

_MAX_WORK = 1 << 27
"""A limit on the sum of the squares of the tokens' lengths, which is what finding their last merges costs."""

Key = TypeVar("Key", bound=Hashable)


def from_scores(scores: Mapping[str, float]) -> list[tuple[str, str]]:
    """The merges of a SentencePiece model, which joins the neighbours that make the piece with the highest score."""
    if _is_too_costly(scores):
        raise ValueError(f"its tokens are too long, with up to {max(map(len, scores)):,} characters")
    # It takes the leftmost of equals, so that a run of spaces grows to its longest piece before another starts.
    pieces = sorted(sorted(scores, key=len, reverse=True), key=scores.__getitem__, reverse=True)
    ranks = dict(zip(pieces, range(len(pieces)), strict=True))
    merges = (
        (piece[:cut], piece[cut:]) if cut else len(piece) > LONGEST and _last_merge(piece, ranks, operator.add)
        for piece, cut in zip(pieces, last_cuts(pieces), strict=True)
    )
    return [merge for merge in merges if merge and merge[0] in ranks and merge[1] in ranks]


def pruned(merges: Sequence[Merge], vocab_size: int) -> Sequence[Merge]:
    """The merges without those that can never happen, if they outnumber the tokens."""
    if len(merges) <= vocab_size:
        return merges
    ranks = {tuple(merge.split(" ") if isinstance(merge, str) else merge): rank for rank, merge in enumerate(merges)}
    ways = Counter(map("".join, ranks))
    if _is_too_costly(token for token, count in ways.items() if count > 1):
        return merges
    last = {_last_merge(token, ranks, lambda *pair: pair) for token, count in ways.items() if count > 1}
    return sorted((pair for pair in ranks if pair in last or ways["".join(pair)] == 1), key=ranks.__getitem__)


def _is_too_costly(tokens: Iterable[str]) -> bool:
    return sum(len(token) ** 2 for token in tokens) > _MAX_WORK


def _last_merge(token: str, ranks: Mapping[Key, int], key: Callable[[str, str], Key]) -> tuple[str, str] | None:
    """Merge the token's characters, lowest rank first, until two parts are left. None if it never gets there."""
    parts = list(token)
    never = sys.maxsize
    rank_of = ranks.get
    neighbours = list(map(rank_of, map(key, token, token[1:]), repeat(never)))
    for last in range(len(parts) - 2, 0, -1):  # The index of the last part, after this merge.
        lowest = min(neighbours)
        if lowest == never:
            return None
        at = neighbours.index(lowest)
        del neighbours[at]
        parts[at] += parts.pop(at + 1)
        if at > 0:
            neighbours[at - 1] = rank_of(key(parts[at - 1], parts[at]), never)
        if at < last:
            neighbours[at] = rank_of(key(parts[at], parts[at + 1]), never)
    return (parts[0], parts[1]) if len(parts) == 2 else None
