"""The command's side of the calls to one loaded replica."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar, cast

import ray

from infer.serving import Load
from infer_ray.errors import PackedError, ReplicaLost, unpacking_errors
from infer_ray.replica import HEARTBEAT_S, PollResult, ReplicaInfo
from infer_server.cluster_api import GenerationRequest, LocalRunner, Output

T = TypeVar("T")

_HEARTBEAT_TIMEOUT_S = 60
"""Ray notices a process or a node that has died, but not a process that is stuck."""


class ReplicaClient:
    """Calls one `Replica` actor, polls it for outputs, and notices when it is lost. A new actor gets a new client."""

    def __init__(self, id: int, actor: Any, info: ReplicaInfo) -> None:
        self.id = id
        self.actor = actor
        self.info = info
        self.load = Load(0, 0, 0, 0, 0)
        self.in_flight = 0
        """How many replies run or wait on the replica."""
        self.idle = asyncio.Event()
        self.idle.set()
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """It is done, with the reason, when the replica can no longer be used."""
        self.queues: dict[int, asyncio.Queue[Sequence[Output] | Exception]] = {}
        """The outputs that have arrived for each `RemoteGroup`, by its id."""
        self.group_ids = itertools.count()

    async def watch(self, stages: Sequence[Any]) -> str:
        """Deliver outputs until the replica or one of its stages is lost, and return the reason."""
        watchers = [asyncio.create_task(self._poll())]
        watchers += [asyncio.create_task(self._probe(stage, number)) for number, stage in enumerate(stages, 1)]
        try:
            await asyncio.wait(list[asyncio.Future[Any]]([self.lost, *watchers]), return_when=asyncio.FIRST_COMPLETED)
            self.mark_lost(next((str(watcher.exception()) for watcher in watchers if watcher.done()), ""))
            return self.lost.result()
        finally:
            self.mark_lost("it was stopped")
            for watcher in watchers:
                watcher.cancel()

    def mark_lost(self, reason: str) -> None:
        """Fail every group that is on the replica. Only the first reason counts."""
        if not self.lost.done():
            self.lost.set_result(reason)
            for queue in self.queues.values():
                queue.put_nowait(ReplicaLost(reason))

    async def result(self, object_ref: Any) -> Any:
        try:
            with unpacking_errors():
                return await object_ref
        except ReplicaLost as error:
            self.mark_lost(str(error))
            raise ReplicaLost(self.lost.result()) from None

    async def call(self, function: Callable[[LocalRunner], Awaitable[T]]) -> T:
        """Pickle a function, and run it in the replica's process with its runner."""
        with self.counting(1):
            object_ref = self.actor.call.remote(function)
            try:
                return cast(T, await self.result(object_ref))
            except asyncio.CancelledError:
                ray.cancel(object_ref, recursive=False)
                raise

    @contextmanager
    def counting(self, replies: int) -> Iterator[None]:
        """Inside, so many more replies count as in flight."""
        self.in_flight += replies
        self.idle.clear()
        try:
            yield
        finally:
            self.in_flight -= replies
            if not self.in_flight:
                self.idle.set()

    async def _poll(self) -> None:
        while True:
            polled: PollResult = await _with_timeout(self.result(self.actor.poll.remote()))
            self.load = polled.load
            for group_id, outputs in polled.outputs:
                if group_id in self.queues:
                    self.queues[group_id].put_nowait(outputs.unpack() if isinstance(outputs, PackedError) else outputs)
            if not polled.healthy:
                raise ReplicaLost("it has lost its device, or a stage")

    async def _probe(self, stage: Any, number: int) -> None:
        """An idle replica would not notice that a stage has died, and a busy one would wait for ever on a stuck one."""
        try:
            while True:
                with unpacking_errors():
                    await _with_timeout(stage.process.remote())
                await asyncio.sleep(HEARTBEAT_S)
        except ReplicaLost as error:
            raise ReplicaLost(f"stage {number} is lost: {error}") from None


class RemoteGroup:
    """A handle to a group of generations on one replica. Making it sends them there, and closing it stops them."""

    def __init__(self, client: ReplicaClient, requests: Sequence[GenerationRequest]) -> None:
        self._client = client
        self._id = next(client.group_ids)
        self._prepared = client.actor.prepare.remote(self._id, requests)
        self._queue = client.queues[self._id] = asyncio.Queue()
        self._cleanup = ExitStack()
        self._cleanup.enter_context(client.counting(len(requests)))
        self._cleanup.callback(client.queues.pop, self._id)
        self._cleanup.callback(client.actor.drop.remote, self._id, self._prepared)

    async def prompt_tokens(self) -> list[int]:
        return list(await self._client.result(self._prepared))

    async def start(self, *, with_deltas: bool) -> None:
        await self._client.result(self._client.actor.start.remote(self._id, with_deltas))

    async def next_outputs(self) -> Sequence[Output]:
        outputs = await self._queue.get()
        if isinstance(outputs, ReplicaLost):
            self._client.mark_lost(str(outputs))
        if isinstance(outputs, Exception):
            raise outputs
        return outputs

    def close(self) -> None:
        self._cleanup.close()


async def _with_timeout(answer: Awaitable[T]) -> T:
    try:
        async with asyncio.timeout(_HEARTBEAT_TIMEOUT_S):
            return await answer
    except TimeoutError:
        raise ReplicaLost(f"it has not answered for {_HEARTBEAT_TIMEOUT_S} s") from None
