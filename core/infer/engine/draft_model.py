"""A small model as a drafter."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from infer.backend import DeviceLost
from infer.engine.batcher import Batcher
from infer.engine.engine import Engine
from infer.engine.generation import Generation
from infer.engine.job import Job
from infer.engine.options import greedy
from infer.errors import InferError
from infer.settings import Settings


class DraftModel:
    """Each draft is a greedy request of its own, which finds all but the newest tokens in the prefix cache."""

    def __init__(self, host: Engine, engine: Engine, vocab: int) -> None:
        """Tables are padded differently, so `vocab` is that of the smaller."""
        self._batcher = Batcher(engine, Settings.check("setting", {}))
        self._last_token = vocab - 1
        host.reclaimers.append(weakref.WeakMethod(self._free_memory))

    def propose(self, requests: Sequence[tuple[Job, int]]) -> list[list[int]]:
        context = self._batcher.engine.context
        generations = [Generation(self._known(job.tokens), greedy(count), context) for job, count in requests]
        for generation, (job, _) in zip(generations, requests, strict=True):
            generation.cache_scope = job.cache_scope
        try:
            self._batcher.finish(generations)
        except DeviceLost:
            raise
        except InferError:  # It is out of memory, or has no finite logits. A guess that misses then pauses it.
            return [job.tokens[-1:] for job, _ in requests]
        return [self._known(each.tokens[each.prompt_tokens :]) for each in generations]

    def _known(self, tokens: list[int]) -> list[int]:
        return tokens if max(tokens, default=0) <= self._last_token else [min(t, self._last_token) for t in tokens]

    def _free_memory(self) -> bool:
        self._batcher.scheduler.clear()
        return self._batcher.engine.growth.shrink()
