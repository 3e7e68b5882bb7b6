"""Queues several decode steps on a GPU at once, so that the card does not idle while the host reads each token.

To the scheduler those steps are a draft, which the device fills in as it goes. The host still samples every token
itself, and keeps only the steps that followed from its own choices. So multi-step decode never changes a reply.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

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

    def draft(self, jobs: Sequence[Job], budget: int) -> None:
        """Gives each job a blank draft, if all are decoding and the device can sample for them."""
        engine = self._engine
        if not (jobs and self._wanted_steps > 1 and engine.can_multi_step(len(jobs))):
            return
        if all(_is_decoding(job) and job.sampling_params(engine.width, 1) for job in jobs):
            more = min(self._wanted_steps - 1, budget // len(jobs) - 1, *(job.max_draft for job in jobs))
            for job in jobs:
                job.draft = [0] * more

    def trim_drafts(self, chunks: Sequence[ScheduledChunk]) -> bool:
        """Cuts every draft to the shortest that the scheduler has allowed. Returns whether any of it is left."""
        more = min(len(chunk.job.draft) for chunk in chunks)
        for chunk in chunks:
            del chunk.job.draft[more:]
        self._last_steps = 1 + more
        return more > 0

    def start(self, jobs: Sequence[Job], batch: Sequence[BatchEntry]) -> Callable[[], Any]:
        """As `Engine.start`. Once the function has returned, the drafts are the tokens that the device went on with."""
        params = [job.sampling_params(self._engine.width, 1 + len(job.draft)) for job in jobs]
        wait = self._engine.start_multi_step(batch, list(filter(None, params)))

        def results() -> Any:
            rows, tokens = wait()
            for job, chosen in zip(jobs, tokens, strict=True):
                job.draft = chosen[:-1]
            return rows

        return results

    def record_time(self, batch: Sequence[BatchEntry], seconds: float) -> None:
        """A batch that had a prompt in it says nothing of how long the next will take."""
        was_decode = all(len(entry.tokens) == self._last_steps for entry in batch)
        self._wanted_steps = (
            min(int(SECONDS * self._last_steps / max(seconds, 1e-6)), MAX_DECODE_STEPS) if was_decode else 1
        )


def _is_decoding(job: Job) -> bool:
    """The last token of a prompt is not decoded: it may be an image's, and its time is the prefill's."""
    return job.table is not None and job.prompt_tokens <= job.table.length == len(job.tokens) - 1
