"""Which replica takes a request. It is pure policy: no replica is asked what it has cached."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

SLACK = 4
"""A replica keeps its prefixes while its queue is no longer than twice the shortest, and so many more."""
FORKS = 2
"""A prefix earns another replica each time that so many prompts have gone their own ways from it."""
_RECENT = 128


@dataclass(frozen=True)
class Candidate:
    id: int
    """It is never used again once the replica's cache is gone."""
    queue: int
    """Replies that run or wait."""
    sequences: int
    """Most that run."""

    @property
    def is_full(self) -> bool:
        return self.queue >= self.sequences


@dataclass
class _Prefix:
    holders: set[int]
    forks: int = 0


class Router:
    """Each turn of a chat goes on from another place, and stays. All chats fork from a system prompt, which spreads."""

    def __init__(self, capacity: int = 65536) -> None:
        self._prefixes, self._capacity = OrderedDict[Hashable, _Prefix](), capacity
        self._recent = deque[int](maxlen=_RECENT)

    def __len__(self) -> int:
        return len(self._prefixes)

    def choose(self, marks: Sequence[Hashable], candidates: Sequence[Candidate]) -> Candidate:
        chosen, present = min(candidates, key=self._busyness), {each.id for each in candidates}
        known = (self._prefixes[mark] for mark in reversed(marks) if mark in self._prefixes)
        if prefix := next((each for each in known if each.holders & present), None):
            holders = [each for each in candidates if each.id in prefix.holders]
            holder = min(holders, key=self._busyness)
            is_swamped = holder.queue > 2 * chosen.queue + SLACK or (holder.is_full and not chosen.is_full)
            if not (is_swamped or prefix.forks >= FORKS * len(holders)):
                chosen = holder
            prefix.forks += 1
        self._remember(marks, chosen.id, present)
        return chosen

    def _busyness(self, candidate: Candidate) -> tuple[bool, int, int]:
        return candidate.is_full, candidate.queue, self._recent.count(candidate.id)

    def _remember(self, marks: Sequence[Hashable], holder: int, present: set[int]) -> None:
        self._recent.append(holder)
        for mark in reversed(marks):  # So the end of a prompt is forgotten before its start.
            prefix = self._prefixes.setdefault(mark, _Prefix(set()))
            prefix.holders = prefix.holders & present | {holder}
            self._prefixes.move_to_end(mark)
        while len(self._prefixes) > self._capacity:
            self._prefixes.popitem(last=False)
