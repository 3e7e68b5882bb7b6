"""Queues several decode steps on a GPU at once, so that the card does not idle while the host reads each token.

To the scheduler a burst is a draft, which the device fills in as it goes. The host still samples every token itself,
and keeps only the steps that followed from its own choices. So a burst never changes a reply.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from infer.engine.engine import BatchEntry, Engine
from infer.engine.job import Job
from infer.engine.scheduler import ScheduledChunk
from infer.runtime.multi_step import MOST_STEPS

SECONDS = 0.04
"""About how long a burst lasts: what a stream or a new request waits, and the most that a reply's end wastes."""


class MultiStepDecode:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._steps = self._agreed = 1
        """In the next burst if it has room, and in the last."""

    def draft(self, jobs: Sequence[Job], rows: int) -> None:
        """Ask for a burst of at most so many rows, if all the jobs are decoding and a device can choose for them."""
        engine = self._engine
        if not (jobs and self._steps > 1 and engine.can_multi_step(len(jobs))):
            return
        if all(_is_decoding(job) and job.sampling_params(engine.width, 1) for job in jobs):
            more = min(self._steps - 1, rows // len(jobs) - 1, *(job.most_draft for job in jobs))
            for job in jobs:
                job.draft = [0] * more

    def agree(self, turns: Sequence[ScheduledChunk]) -> bool:
        """All take as many steps as the one that was given least room. Whether that is more than one."""
        more = min(len(turn.job.draft) for turn in turns)
        for turn in turns:
            del turn.job.draft[more:]
        self._agreed = 1 + more
        return more > 0

    def start(self, turns: Sequence[ScheduledChunk], feeds: Sequence[BatchEntry]) -> Callable[[], Any]:
        """As `Engine.start`. Once the function has returned, the drafts are the tokens that the device went on with."""
        jobs, engine = [turn.job for turn in turns], self._engine
        sampling_params = [each for job in jobs if (each := job.sampling_params(engine.width, 1 + len(job.draft)))]
        wait = engine.start_multi_step(feeds, sampling_params)

        def results() -> Any:
            shortlists, tokens = wait()
            for job, chosen in zip(jobs, tokens, strict=True):
                job.draft = chosen[:-1]
            return shortlists

        return results

    def time(self, feeds: Sequence[BatchEntry], seconds: float) -> None:
        """The last batch took so long. One that had a prompt in it says nothing of the next."""
        was_decode = all(len(feed.tokens) == self._agreed for feed in feeds)
        self._steps = min(int(SECONDS * self._agreed / max(seconds, 1e-6)), MOST_STEPS) if was_decode else 1


def _is_decoding(job: Job) -> bool:
    """The last token of a prompt is not decoded: it may be an image's, and its time is the prefill's."""
    return job.table is not None and job.prompt_tokens <= job.table.length == len(job.tokens) - 1
