"""Guesses at the next tokens, which one step then checks all at once.

A guess counts only if it is the token that the job's own sampler picks there. So a reply is the one that it would have
been without it, whatever the options, and a drafter can only cost time.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakKeyDictionary

from infer.engine.job import Job
from infer.engine.scheduler import ScheduledChunk

LONGEST_DRAFT = 15
_ROWS = 32
"""Up to about so many rows, a step waits for memory more than for arithmetic, and more rows are cheap."""
_LONGEST_PAUSE = 64
_GRAM = 3


class Drafter(Protocol):
    """A source of guesses."""

    def propose(self, requests: Sequence[tuple[Job, int]]) -> Sequence[Sequence[int]]:
        """A draft for each job, of up to so many tokens."""


class Speculation(Protocol):
    """A way to speculate, as the batcher uses it."""

    drafted: int
    accepted: int

    def draft(self, jobs: Sequence[Job]) -> bool:
        """Gives some jobs a draft, which may be blank. If it returns False, the step is left to multi-step decode."""

    def complete(self, chunks: Sequence[ScheduledChunk]) -> None:
        """Fills in the blank drafts, now that their pages are reserved."""

    def record_outcome(self, job: Job, accepted: int) -> None:
        """So many tokens of the job's draft were right."""

    def record_round(self, jobs: Sequence[Job], length: int, seconds: float, steps: int) -> None:
        """The jobs were all decoding, for so many steps or with drafts of this length. The time includes drafting."""


@dataclass
class _DraftLength:
    """Drafts grow while they are right. Each that is wholly wrong doubles a pause, and a right one resets that."""

    length: int = 3
    pause: int = 0
    next_pause: int = 1


class Speculator:
    """Decides which jobs get a draft and how long it is, and counts how the drafts fare."""

    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter
        self._lengths = WeakKeyDictionary[Job, _DraftLength]()
        self.drafted = self.accepted = 0

    def draft(self, jobs: Sequence[Job]) -> bool:
        requests = []
        for job in jobs:
            if job.table and job.table.length == len(job.tokens) - 1 and job.max_draft:
                state = self._lengths.setdefault(job, _DraftLength())
                count = min(state.length, job.max_draft, _ROWS // len(jobs) - 1)
                if state.pause:
                    state.pause -= 1
                elif count > 0:
                    requests.append((job, count))
        for (job, count), draft in zip(requests, self._drafter.propose(requests) if requests else (), strict=True):
            job.draft = list(draft[:count])
        return True

    def complete(self, chunks: Sequence[ScheduledChunk]) -> None:
        """Its drafts are never blank."""

    def record_round(self, jobs: Sequence[Job], length: int, seconds: float, steps: int) -> None:
        """Its lengths follow from the outcomes alone."""

    def record_outcome(self, job: Job, accepted: int) -> None:
        state = self._lengths[job]
        self.drafted += len(job.draft)
        self.accepted += accepted
        if accepted == len(job.draft):
            state.length = min(2 * state.length + 1, LONGEST_DRAFT)
            state.next_pause = 1
        else:
            state.length = max((state.length + accepted) // 2, 2)
        if not accepted:
            state.pause = state.next_pause
            state.next_pause = min(2 * state.next_pause, _LONGEST_PAUSE)


class NGrams:
    """Finds the latest tokens earlier in the context, and guesses that what followed them there follows again."""

    def __init__(self) -> None:
        self._seen = WeakKeyDictionary[Job, tuple[dict[tuple[int, ...], list[int]], int]]()

    def propose(self, requests: Sequence[tuple[Job, int]]) -> list[list[int]]:
        return [self._continue(job, count) for job, count in requests]

    def _continue(self, job: Job, count: int) -> list[int]:
        tokens = job.tokens
        ends, indexed = self._seen.get(job, ({}, _GRAM))
        for end in range(indexed, len(tokens)):
            ends.setdefault(tuple(tokens[end - _GRAM : end]), []).append(end)
        self._seen[job] = ends, max(len(tokens), _GRAM)

        def matched(end: int) -> int:
            most = min(end, 2 * LONGEST_DRAFT)
            return next((back for back in range(_GRAM, most) if tokens[end - 1 - back] != tokens[-1 - back]), most)

        places = ends.get(tuple(tokens[-_GRAM:]))
        if not places:
            return []
        length, end = max((matched(end), end) for end in places[-8:])
        # A short match is often chance, so it is trusted less far. One that runs into the present is a loop.
        return (tokens[end : end + count] * count)[: min(count, length - 1)]
