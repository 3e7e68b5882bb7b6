"""Speculation with a model's own multi-token head."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from weakref import WeakKeyDictionary

import numpy as np

from infer.buffers import OutOfMemory
from infer.engine.draft_policy import Acceptance, RoundTimes, untimed_length
from infer.engine.job import Job
from infer.engine.media import Media
from infer.engine.pages import PageTable
from infer.engine.scheduler import ScheduledChunk
from infer.graph.draft_log import LOGGED_TOKENS
from infer.graph.multi_token import has_own_cache
from infer.graph.target import HIDDEN
from infer.ops.sampling_table import ADJUSTMENT_WORDS, SamplingParams, SamplingRequest, with_sampling
from infer.runtime.executor import Floats, HeadInputs, StepInputs
from infer.runtime.program import Program
from infer.step import Span, body_table, head_table

MOST_STREAMS = 16
"""With more streams, a step is bound by arithmetic, and a draft's rows are no longer cheap."""
_MOST_ROWS = 32
_GREEDY = SamplingRequest(SamplingParams(), np.zeros(1, np.float32), np.zeros((0, ADJUSTMENT_WORDS), np.int32))


class DraftHead:
    """Runs a head's program, once for each token of a draft. It works in the pages reserved for that draft."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.max_streams = min(program.capacity.body_buckets[-1], program.capacity.head_buckets[-1])
        self._has_own_cache = has_own_cache(program.graph)

    def fill(self, jobs: Sequence[Job]) -> None:
        """Puts the head's likeliest tokens in place of the jobs' blank drafts."""
        hidden = {job: _table(job).hidden[_table(job).length - 1] for job in jobs}
        for index in range(max(len(job.draft) for job in jobs)):
            jobs = [job for job in jobs if index < len(job.draft)]
            tokens = [job.draft[index - 1] if index else job.tokens[-1] for job in jobs]
            spans = [self.span(_table(job), token, index, job.media) for job, token in zip(jobs, tokens, strict=True)]
            guesses, states = self.run(spans, np.stack([hidden[job] for job in jobs]))
            for job, guess, state in zip(jobs, guesses, states, strict=True):
                job.draft[index] = max(guess if isinstance(guess, int) else int(guess.argmax()), 0)
                hidden[job] = state

    def span(self, table: PageTable, token: int, index: int, media: Media | None = None) -> Span:
        """The head's row for the token that comes `index` after the first one that is not in the table."""
        position = table.length + index if self._has_own_cache else table.length
        here = range(position, position + 1)
        coordinates = media.coordinates_of(here) if media else np.full((1, 3), position, np.int32)
        return Span([token], position if self._has_own_cache else position - 1, table.pages, coordinates=coordinates)

    def run(
        self, spans: Sequence[Span], hidden: Floats, *, wants_logits: bool = False
    ) -> tuple[Sequence[int | Floats], Floats]:
        """Each row's logits, or the best token if a GPU can pick it, and the hidden states to go on from."""
        program = self.program
        rows = len(spans)
        table = head_table(range(rows))
        if program.capacity.has_sampler and not wants_logits:
            head = HeadInputs(with_sampling(table, [_GREEDY] * rows), 0)
        else:
            head = HeadInputs(table, rows)
        wait = program.start(StepInputs(body_table(spans), [head], [(HIDDEN, 0, hidden)]))
        assert program.graph.hidden
        states = program.read(program.graph.hidden, rows).copy()
        ((logits, tokens),) = wait()
        return tokens if logits is None else list(logits), states


class HeadSpeculator:
    """Decides, from how drafts fare and how long steps take, whether the head drafts and how far."""

    def __init__(self, head: DraftHead, *, is_batch_invariant: bool) -> None:
        """Unless a device `is_batch_invariant`, the length of a draft changes how its logits are rounded."""
        self.head = head
        self.drafted = self.accepted = 0
        self._is_batch_invariant = is_batch_invariant
        self._acceptance = Acceptance()
        self._of_seeded = WeakKeyDictionary[Job, Acceptance]()
        self._times = defaultdict[int, RoundTimes](RoundTimes)

    def draft(self, jobs: Sequence[Job]) -> bool:
        if len(jobs) > self.head.max_streams:
            return False
        if not jobs or not all(job.table and job.table.length == len(job.tokens) - 1 for job in jobs):
            return True  # A step with a prompt makes no draft, but keeps the hidden states for the next.
        length = self.length_for(jobs)
        if all(_table(job).length - 1 in _table(job).hidden for job in jobs):
            for job in jobs:
                job.draft = [0] * min(length, job.max_draft)
        # How many steps go to a GPU at once is timed too, and would decide when an untimed job drafts again.
        return length > 0 or any(map(self._is_untimed, jobs))

    def length_for(self, jobs: Sequence[Job]) -> int:
        longest = min(LOGGED_TOKENS, _MOST_ROWS // len(jobs) - 1)
        seeded = next(filter(self._is_untimed, jobs), None)
        if seeded:
            return untimed_length(self._of_seeded.setdefault(seeded, Acceptance()), longest)
        return self._times[len(jobs)].choose(self._acceptance, longest)

    def complete(self, chunks: Sequence[ScheduledChunk]) -> None:
        jobs = [chunk.job for chunk in chunks if chunk.job.draft]
        if jobs:
            with suppress(OutOfMemory):  # Its step table could not grow. The blanks are then wrong guesses.
                self.head.fill(jobs)

    def record_outcome(self, job: Job, accepted: int) -> None:
        self.drafted += len(job.draft)
        self.accepted += accepted
        self._acceptance.record(len(job.draft), accepted)
        if job in self._of_seeded:
            self._of_seeded[job].record(len(job.draft), accepted)

    def record_round(self, jobs: Sequence[Job], length: int, seconds: float, steps: int) -> None:
        if len(jobs) > self.head.max_streams:
            return
        self._times[len(jobs)].record(length, seconds / steps)
        if not length:
            for acceptance in [self._acceptance, *filter(None, map(self._of_seeded.get, jobs))] * steps:
                acceptance.record(0, 0)

    def _is_untimed(self, job: Job) -> bool:
        """Whether timing must have no say, because the job promises the same text in every run."""
        return job.is_repeatable and not self._is_batch_invariant


def _table(job: Job) -> PageTable:
    assert job.table
    return job.table
