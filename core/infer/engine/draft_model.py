"""A small model as a drafter."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from infer.buffers import OutOfMemory
from infer.engine.batcher import Batcher
from infer.engine.generation import Generation
from infer.engine.job import Job
from infer.engine.options import greedy


class DraftModel:
    """Each draft is a greedy request of its own, which finds all but the newest tokens in the prefix cache."""

    def __init__(self, batcher: Batcher, vocab: int) -> None:
        """Tables are padded differently, so `vocab` is that of the smaller."""
        self._batcher, self._vocab = batcher, vocab

    def propose(self, wishes: Sequence[tuple[Job, int]]) -> list[list[int]]:
        requests = [
            Generation(
                [min(token, self._vocab - 1) for token in job.tokens],
                greedy(count),
                self._batcher.engine.context,
            )
            for job, count in wishes
        ]
        with suppress(OutOfMemory):  # Memory is better spent on the replies themselves.
            self._batcher.finish(requests)
        return [[min(token, self._vocab - 1) for token in each.tokens[each.prompt_tokens :]] for each in requests]
