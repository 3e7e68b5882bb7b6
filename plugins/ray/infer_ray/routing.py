"""Which replica takes a request. It is pure policy: no replica is asked what it has cached."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

SLACK = 4
"""A replica gets the requests for its prefixes while its queue is at most twice the shortest, plus this many."""
_FORKS_PER_REPLICA = 2
"""A prefix spreads to another replica each time that so many prompts have diverged from it."""
_RECENT_CHOICES = 128


@dataclass(frozen=True)
class Candidate:
    """A replica that is ready, as the router sees it."""

    id: int
    """It is never used again once the replica's cache is gone."""
    queue: int
    """How many replies run or wait on it."""
    sequences: int
    """How many replies it can run at once."""

    @property
    def is_full(self) -> bool:
        return self.queue >= self.sequences


@dataclass
class _Prefix:
    """The replicas that have been sent a prefix, and how many prompts have had it as their longest known one."""

    replicas: set[int]
    forks: int = 0


class Router:
    """Sends a prompt to the replica that probably has its longest prefix cached, unless that one is overloaded.

    Each turn of a chat extends a different prefix, so the chat stays on one replica. All chats fork from the same
    system prompt, so that prefix spreads over the replicas.
    """

    def __init__(self, capacity: int = 65536) -> None:
        self._prefixes = OrderedDict[Hashable, _Prefix]()
        self._capacity = capacity
        self._recent = deque[int](maxlen=_RECENT_CHOICES)

    def __len__(self) -> int:
        return len(self._prefixes)

    def choose(self, hashes: Sequence[Hashable], candidates: Sequence[Candidate]) -> Candidate:
        """`hashes` are those of the prompt's prefixes, from the shortest to the longest."""
        chosen = min(candidates, key=self._busyness)
        ready_ids = {candidate.id for candidate in candidates}
        known = (self._prefixes[key] for key in reversed(hashes) if key in self._prefixes)
        longest = next((prefix for prefix in known if prefix.replicas & ready_ids), None)
        if longest:
            with_prefix = [candidate for candidate in candidates if candidate.id in longest.replicas]
            best = min(with_prefix, key=self._busyness)
            is_overloaded = best.queue > 2 * chosen.queue + SLACK or (best.is_full and not chosen.is_full)
            should_spread = longest.forks >= _FORKS_PER_REPLICA * len(with_prefix)
            if not (is_overloaded or should_spread):
                chosen = best
            longest.forks += 1
        self._remember(hashes, chosen.id, ready_ids)
        return chosen

    def _busyness(self, candidate: Candidate) -> tuple[bool, int, int]:
        return candidate.is_full, candidate.queue, self._recent.count(candidate.id)

    def _remember(self, hashes: Sequence[Hashable], chosen_id: int, ready_ids: set[int]) -> None:
        self._recent.append(chosen_id)
        for key in reversed(hashes):  # So the end of a prompt is forgotten before its start.
            prefix = self._prefixes.setdefault(key, _Prefix(set()))
            prefix.replicas = (prefix.replicas & ready_ids) | {chosen_id}
            self._prefixes.move_to_end(key)
        while len(self._prefixes) > self._capacity:
            self._prefixes.popitem(last=False)
