"""Queues several decode steps on a GPU at once, so that the card does not idle while the host reads each token.

To the scheduler those steps are a draft, which the device fills in as it goes. It draws each token with the kernels
and the random number that a single step would use. So multi-step decode never changes a reply.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from infer.engine.engine import BatchEntry, Engine
from infer.engine.job import Job
from infer.engine.scheduler import ScheduledChunk
from infer.runtime.multi_step import MAX_DECODE_STEPS

SECONDS = 0.04
"""About how long the queued steps last: what a stream or a new request waits, and what a reply's end may waste."""


class MultiStepDecode:
    """Decides how many decode steps go to the GPU at once, from how long the last ones took."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._wanted_steps = 1
        self._last_steps = 1
        self._step_seconds = 0.0

    @property
    def expected_seconds(self) -> float:
        """How long the steps that were last queued should take."""
        return self._last_steps * self._step_seconds

    def draft(self, jobs: Sequence[Job]) -> None:
        """Gives each job a blank draft, if all are decoding and the device can sample for them."""
        if self._is_possible(jobs):
            more = min(self._wanted_steps - 1, *(job.max_draft for job in jobs))
            for job in jobs:
                job.draft = [0] * more

    def trim_drafts(self, chunks: Sequence[ScheduledChunk]) -> bool:
        """Cuts every draft to the shortest that the scheduler has allowed. Returns whether any of it is left."""
        more = min(len(chunk.job.draft) for chunk in chunks)
        for chunk in chunks:
            del chunk.job.draft[more:]
        self._last_steps = 1 + more
        return more > 0

    def start(self, chunks: Sequence[ScheduledChunk]) -> Callable[[], list[int]]:
        """As `Engine.start`. Once the function has returned, the drafts are the tokens that the device went on with."""
        jobs = [chunk.job for chunk in chunks]
        batch = [
            BatchEntry(chunk.table, job.tokens[-1:], 1, [job.multi_step_request(self._last_steps)], job.media)
            for chunk, job in zip(chunks, jobs, strict=True)
        ]
        wait = self._engine.start_multi_step([replace(entry, adapter=jobs[0].adapter) for entry in batch])

        def results() -> list[int]:
            rows = []
            for job, tokens in zip(jobs, wait(), strict=True):
                job.draft = tokens[:-1]
                rows += tokens
            return rows

        return results

    def record_time(self, seconds: float, steps: int, *, was_decode: bool) -> None:
        """A batch that had a prompt in it says nothing of how long the next will take."""
        self._step_seconds = max(seconds, 1e-6) / steps
        self._wanted_steps = round(min(SECONDS / self._step_seconds, MAX_DECODE_STEPS)) if was_decode else 1

    def _is_possible(self, jobs: Sequence[Job]) -> bool:
        if not jobs or self._wanted_steps <= 1 or not self._engine.can_multi_step(len(jobs), jobs[0].adapter):
            return False
        return all(_is_decoding(job) and job.can_multi_step for job in jobs)


def _is_decoding(job: Job) -> bool:
    """The last token of a prompt is not decoded: it may be an image's, and its time is the prefill's."""
    return job.table is not None and job.prompt_tokens <= job.table.length == len(job.tokens) - 1
