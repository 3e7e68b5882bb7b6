"""A pool, as the server's routes use it."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing

import numpy as np
from numpy.typing import NDArray

from infer import Completion, Logprob, Tokenizer
from infer.serving import Defaults, NoTokenizer, PoolingInput, PoolingRequest
from infer_ray.client import RemoteGroup, ReplicaClient
from infer_ray.errors import ReplicaLost
from infer_ray.pool import Pool
from infer_ray.prefix_hashes import prefix_hashes
from infer_server.cluster_api import GenerationRequest, ModelStatus, Output, Text


class PooledRunner:
    """The server's `Runner` for a model on Ray. Only the tokenizer is in the server's own process."""

    def __init__(self, pool: Pool, tokenizer: Tokenizer | NoTokenizer, defaults: Defaults) -> None:
        self.pool = pool
        self.name = pool.name
        self.defaults = defaults
        self._tokenizer = tokenizer
        self._created = int(time.time())

    @property
    def context(self) -> int:
        return self.pool.context

    @property
    def sequences(self) -> int:
        return self.pool.sequences

    @property
    def tokenizer(self) -> Tokenizer:
        if isinstance(self._tokenizer, NoTokenizer):
            raise NoTokenizer(*self._tokenizer.args)
        return self._tokenizer

    def status(self) -> ModelStatus:
        replicas = tuple(replica.status() for replica in self.pool.replicas)
        return ModelStatus(self.name, self._created, self.context, self.pool.healthy, self.pool.load, replicas)

    @asynccontextmanager
    async def prepare(self, requests: Sequence[GenerationRequest]) -> AsyncIterator[PooledGroup]:
        group = PooledGroup(self.pool, requests)
        await group.prepare()
        with closing(group):
            yield group

    async def logprobs(
        self, prompt: Text, continuations: Sequence[Text], top: int, cache_scope: str
    ) -> list[list[Logprob]]:
        return await self.pool.call(
            prefix_hashes(prompt), lambda runner: runner.logprobs(prompt, continuations, top, cache_scope)
        )

    async def embed(self, texts: Sequence[Text]) -> NDArray[np.float32]:
        return await self.pool.call((), lambda runner: runner.embed(texts))

    async def pooling_inputs(self, request: PoolingRequest, field: str) -> list[PoolingInput]:
        return await self.pool.call((), lambda runner: runner.pooling_inputs(request, field))

    async def run_pooling(self, inputs: Sequence[PoolingInput], cache_scope: str) -> NDArray[np.float32]:
        return await self.pool.call((), lambda runner: runner.run_pooling(inputs, cache_scope))


class PooledGroup:
    """The `GenerationGroup` of a `PooledRunner`.

    If its replica is lost, the unfinished generations move to another, provided that none of them has given output.
    """

    prompt_tokens: Sequence[int]
    _remote: RemoteGroup

    def __init__(self, pool: Pool, requests: Sequence[GenerationRequest]) -> None:
        self._pool = pool
        self._unfinished = dict(enumerate(requests))
        self._attempts = 0
        self._hashes = prefix_hashes(requests[0].prompt, requests[0].options.get("tools"))

    async def prepare(self) -> None:
        self.prompt_tokens = await self._pool.with_failover(self._hashes, self._send_to)

    async def outputs(self, *, with_deltas: bool) -> AsyncIterator[Sequence[Output]]:
        begun = set[int]()
        while self._unfinished:
            indices = list(self._unfinished)  # The replica numbers only the generations that it was sent.
            try:
                await self._remote.start(with_deltas=with_deltas)
                while self._unfinished:
                    outputs = [(indices[position], part) for position, part in await self._remote.next_outputs()]
                    for index, part in outputs:
                        begun.add(index)
                        if isinstance(part, Completion):
                            del self._unfinished[index]
                    yield outputs
            except ReplicaLost as error:
                self.close()
                if begun & self._unfinished.keys():
                    message = f"a replica of {self._pool.name} was lost in mid-reply: {error}. Ask again."
                    raise ReplicaLost(message) from None
                self._pool.check_attempts(self._attempts, error)
                await self._pool.with_failover(self._hashes, self._send_to)
        self.close()  # A client that reads slowly is no load on the replica.

    def close(self) -> None:
        self._remote.close()

    async def _send_to(self, client: ReplicaClient) -> list[int]:
        self._remote = RemoteGroup(client, list(self._unfinished.values()))
        self._attempts += 1
        try:
            return await self._remote.prompt_tokens()
        except BaseException:
            self.close()
            raise
