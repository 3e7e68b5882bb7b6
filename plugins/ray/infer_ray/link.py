"""The line to one loaded replica, for as long as it lives."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar, cast

import ray

from infer.engine.batcher import Load
from infer_ray.faults import Carried, Lost, receiving
from infer_ray.replica import HEARTBEAT_S, Facts, Report
from infer_server.runner import LocalRunner
from infer_server.service import News, Task

T = TypeVar("T")

_SILENCE_S = 60
"""Ray notices a process or a node that has died, but not a process that is stuck."""


class Link:
    def __init__(self, id: int, actor: Any, facts: Facts) -> None:
        self.id, self.actor, self.facts = id, actor, facts
        self.queue, self.load = 0, Load(0, 0, 0, 0, 0)
        self.is_idle = asyncio.Event()
        self.loss: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """It is done, with the reason, when the replica can no longer be used."""
        self.inboxes: dict[int, asyncio.Queue[Sequence[News] | Exception]] = {}
        self.numbers = itertools.count()
        self.is_idle.set()

    async def watch(self, stages: Sequence[Any]) -> str:
        """Delivers news until the replica or one of its stages is lost, and says how."""
        watchers = [
            asyncio.create_task(each) for each in (self._listen(), *map(self._probe, stages, itertools.count(1)))
        ]
        try:
            await asyncio.wait(list[asyncio.Future[Any]]([self.loss, *watchers]), return_when=asyncio.FIRST_COMPLETED)
            self.lose(next((str(each.exception()) for each in watchers if each.done()), ""))
            return self.loss.result()
        finally:
            self.lose("it was stopped")
            for watcher in watchers:
                watcher.cancel()

    def lose(self, reason: str) -> None:
        if not self.loss.done():
            self.loss.set_result(reason)
            for inbox in self.inboxes.values():
                inbox.put_nowait(Lost(reason))

    async def result(self, promise: Any) -> Any:
        try:
            with receiving():
                return await promise
        except Lost as error:
            self.lose(str(error))
            raise Lost(self.loss.result()) from None

    async def ask(self, question: Callable[[LocalRunner], Awaitable[T]]) -> T:
        with self.occupied(1):
            promise = self.actor.ask.remote(question)
            try:
                return cast(T, await self.result(promise))
            except asyncio.CancelledError:
                ray.cancel(promise, recursive=False)
                raise

    @contextmanager
    def occupied(self, replies: int) -> Iterator[None]:
        self.queue += replies
        self.is_idle.clear()
        try:
            yield
        finally:
            self.queue -= replies
            if not self.queue:
                self.is_idle.set()

    async def _listen(self) -> None:
        while True:
            report: Report = await _in_time(self.result(self.actor.report.remote()))
            self.load = report.load
            for number, news in report.letters:
                if number in self.inboxes:
                    self.inboxes[number].put_nowait(news.unpacked() if isinstance(news, Carried) else news)
            if not report.healthy:
                raise Lost("it has lost its device, or a stage")

    async def _probe(self, stage: Any, number: int) -> None:
        """An idle replica would not notice that it has died, and a busy one would wait for ever if it is stuck."""
        try:
            while True:
                with receiving():
                    await _in_time(stage.process.remote())
                await asyncio.sleep(HEARTBEAT_S)
        except Lost as error:
            raise Lost(f"stage {number} is lost: {error}") from None


class Ticket:
    """Tasks on one replica. Closing it stops them."""

    def __init__(self, link: Link, tasks: Sequence[Task]) -> None:
        self._link, self._number, self._held = link, next(link.numbers), ExitStack()
        self._prepared = link.actor.prepare.remote(self._number, tasks)
        self._inbox = link.inboxes[self._number] = asyncio.Queue()
        self._held.enter_context(link.occupied(len(tasks)))
        self._held.callback(link.inboxes.pop, self._number)
        self._held.callback(link.actor.drop.remote, self._number, self._prepared)

    async def prompt_tokens(self) -> list[int]:
        return list(await self._link.result(self._prepared))

    async def start(self, *, with_deltas: bool) -> None:
        await self._link.result(self._link.actor.start.remote(self._number, with_deltas))

    async def news(self) -> Sequence[News]:
        if isinstance(news := await self._inbox.get(), Lost):
            self._link.lose(str(news))
        if isinstance(news, Exception):
            raise news
        return news

    def close(self) -> None:
        self._held.close()


async def _in_time(answer: Awaitable[T]) -> T:
    try:
        async with asyncio.timeout(_SILENCE_S):
            return await answer
    except TimeoutError:
        raise Lost(f"it has not answered for {_SILENCE_S} s") from None
