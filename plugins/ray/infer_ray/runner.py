"""A pool, as the server's routes use it."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing

import numpy as np
from numpy.typing import NDArray

from infer import Logprob, Tokenizer
from infer.errors import NoTokenizer
from infer.model.model import Text
from infer_ray.marks import marks_of
from infer_ray.pool import Pool
from infer_ray.run import PooledRun
from infer_server.service import Status, Task


class PooledRunner:
    def __init__(self, pool: Pool, tokenizer: Tokenizer | NoTokenizer) -> None:
        self.pool, self.name, self._tokenizer, self._created = pool, pool.name, tokenizer, int(time.time())

    @property
    def context(self) -> int:
        """What fits on every replica."""
        return min((facts.context for facts in self.pool.facts), default=0)

    @property
    def sequences(self) -> int:
        return sum(facts.sequences for facts in self.pool.facts)

    @property
    def tokenizer(self) -> Tokenizer:
        if isinstance(self._tokenizer, NoTokenizer):
            raise NoTokenizer(*self._tokenizer.args)
        return self._tokenizer

    def status(self) -> Status:
        replicas = tuple(member.status() for member in self.pool.members)
        return Status(self.name, self._created, self.context, self.pool.healthy, self.pool.load, replicas)

    @asynccontextmanager
    async def prepare(self, tasks: Sequence[Task]) -> AsyncIterator[PooledRun]:
        await (run := PooledRun(self.pool, tasks)).prepare()
        with closing(run):
            yield run

    async def logprobs(
        self, prompt: Text, continuations: Sequence[Text], top: int, cache_scope: str
    ) -> list[list[Logprob]]:
        return await self.pool.ask(
            marks_of(prompt), lambda runner: runner.logprobs(prompt, continuations, top, cache_scope)
        )

    async def embed(self, texts: Sequence[Text]) -> NDArray[np.float32]:
        return await self.pool.ask((), lambda runner: runner.embed(texts))
