"""One request and its answer, as a route sees them."""

from __future__ import annotations

import asyncio
import hashlib
import itertools
import json
import logging
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Annotated, Any, Protocol, TypeVar

from fastapi import Depends, Request, Response
from fastapi.responses import StreamingResponse
from pydantic_core import to_json

from infer import InferError
from infer.model.prompts import Messages
from infer.text.reply import Delta
from infer_server.bodies import Body
from infer_server.config import Config
from infer_server.images import check_images, images_in
from infer_server.metrics import Metrics
from infer_server.problems import Json, Problem, no_such_model
from infer_server.service import Models, News, Reply, Run, Runner, Status, Task
from infer_server.uploads import Upload

log = logging.getLogger("infer")

B = TypeVar("B", bound=Body)
T = TypeVar("T")

SILENCE_S = 10.0
"""The longest that a stream says nothing. Clients and proxies give up on one that is idle."""
_MOST_REPORTED = 200
_BUNDLE = 1 << 16


class Writer(Protocol):
    """Puts replies in one API's form: whole, or as server-sent events. `index` is that of the task."""

    def whole(self, replies: Sequence[Reply]) -> Json: ...

    def start(self, run: Run) -> Iterable[bytes]: ...

    def keep_alive(self) -> Iterable[bytes]:
        """Events that say only that the server is there. They may come before the start."""

    def add(self, index: int, delta: Delta) -> Iterable[bytes]: ...

    def finish(self, index: int, reply: Reply) -> Iterable[bytes]: ...

    def fail(self, problem: Problem) -> Iterable[bytes]: ...


class Exchange:
    """What it borrows is given back when the answer has been sent, or the client has left."""

    def __init__(self, request: Request, borrowed: AsyncExitStack) -> None:
        self.models: Models = request.app.state.models
        self.config: Config = request.app.state.config
        self.metrics: Metrics = request.app.state.metrics
        self.cache_scope = ""
        """Once the body has been read, it stands for the key and for whom the body names."""
        self._request = request
        self._upload: Upload = request.state.upload
        self._body: Body | None = None
        self._borrowed = borrowed
        self._started = time.perf_counter()
        self._last_sent = self._started
        self._awaited: asyncio.Future[Any] | None = None

    async def read(self, kind: type[B]) -> B:
        return await asyncio.to_thread(self._read, kind)

    def problem_of(self, error: Exception) -> Problem:
        return Problem.of(error, self._body.field_at_fault(str(error)) if self._body else None)

    def find(self, name: str | None) -> Status:
        """A server whose one model cannot change answers to any name, as many clients have theirs built in."""
        statuses = {status.name: status for status in self.models.statuses()}
        if len(statuses) == 1 and not (name and self.config.model_dirs):
            return next(iter(statuses.values()))
        if not name and statuses:
            raise Problem(400, f"model is missing. Choose from: {', '.join(statuses)}.", param="model")
        if name not in statuses:
            raise no_such_model(name or "", list(statuses))
        return statuses[name]

    async def lease(self, name: str | None, places: int = 1) -> Runner:
        return await self._borrowed.enter_async_context(self.models.lease(self.find(name).name, places))

    async def prepare(self, runner: Runner, tasks: Sequence[Task]) -> Run:
        scoped = [Task(task.prompt, {**task.options, "cache_scope": self.cache_scope}) for task in tasks]
        run = await self._borrowed.enter_async_context(runner.prepare(scoped))
        self.end_upload()
        return run

    async def prepare_chat(self, runner: Runner, messages: Messages, options: Sequence[Json]) -> Run:
        """A reply for each set of options."""
        if urls := images_in(messages):
            await asyncio.to_thread(check_images, urls, self.config)
        return await self.prepare(runner, [Task(messages, each) for each in options])

    def end_upload(self) -> None:
        """The body has been turned into tokens, so another large one may come in."""
        self._upload.release()

    async def answer(self, runner: Runner, preparing: Awaitable[Run], writer: Writer, *, stream: bool) -> Response:
        """A fault that `preparing` finds gets its own status, unless it is so slow that the stream has had to begin."""
        if stream:
            prepared = self._start(preparing)
            await self._ends_in_time(prepared)
            if prepared.done():
                prepared.result()
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(self._events(runner.name, prepared, writer), 200, headers, "text/event-stream")
        run = await preparing
        done: dict[int, Reply] = {}
        async for news in run.news(with_deltas=False):
            done |= {index: part for index, part in news if isinstance(part, Reply)}
        for reply in done.values():
            self.metrics.count_tokens(runner.name, reply.usage)
        return await asyncio.to_thread(lambda: json_response(writer.whole([done[index] for index in sorted(done)])))

    async def stop_waiting(self) -> None:
        """Cancels whatever a stream is waiting for."""
        if self._awaited:
            self._awaited.cancel()
            await asyncio.gather(self._awaited, return_exceptions=True)

    def _read(self, kind: type[B]) -> B:
        body = kind.parse(self._upload.take_json())
        self._body = body
        users = list(dict.fromkeys(json.dumps(user, sort_keys=True) for user in body.users() if user not in (None, "")))
        scope = [self._request.state.key, users, body.prompt_cache_key, body.cache_salt]
        self.cache_scope = hashlib.sha256(json.dumps(scope, sort_keys=True).encode()).hexdigest()
        reported: set[str] = self._request.app.state.reported
        for what in body.passed_over():
            if what not in reported and len(reported) < _MOST_REPORTED:
                reported.add(what)
                log.warning("a request to %s has %s, which is passed over.", self._request.scope["route"].path, what)
        return body

    def _start(self, work: Awaitable[T]) -> asyncio.Future[T]:
        """Runs it beside the stream, one at a time."""
        self._awaited = future = asyncio.ensure_future(work)
        return future

    async def _ends_in_time(self, future: asyncio.Future[T]) -> bool:
        """Waits for it until the stream has been silent for too long."""
        patience = self._last_sent + SILENCE_S - time.perf_counter()
        if patience > 0:
            await asyncio.wait([future], timeout=patience)
        return patience > 0 and future.done()

    async def _events(self, model: str, prepared: asyncio.Future[Run], writer: Writer) -> AsyncIterator[bytes]:
        try:
            while not await self._ends_in_time(prepared):
                yield self._keep_alive(writer)
            run = prepared.result()
            updates = run.news(with_deltas=True)
            events = writer.start(run)
            for count in itertools.count():
                for data in _bundled(events):
                    self._last_sent = time.perf_counter()
                    yield data
                coming = self._start(anext(updates, None))
                while not await self._ends_in_time(coming):
                    yield self._keep_alive(writer)
                news = coming.result()
                if news is None:
                    break
                if count == 0:
                    self.metrics.count_first_token(model, self._started)
                events = itertools.chain.from_iterable(self._events_of(model, each, writer) for each in news)
        except Exception as error:  # The status has been sent, so the stream itself must say so.
            yield b"".join(writer.fail(self.problem_of(error)))

    def _keep_alive(self, writer: Writer) -> bytes:
        self._last_sent = time.perf_counter()
        return b"".join(writer.keep_alive())

    def _events_of(self, model: str, news: News, writer: Writer) -> Iterable[bytes]:
        index, part = news
        if isinstance(part, Delta):
            return writer.add(index, part)
        self.metrics.count_tokens(model, part.usage)
        return writer.finish(index, part)


def _bundled(events: Iterable[bytes]) -> Iterator[bytes]:
    """Events go out together, in writes of a bounded size."""
    data = bytearray()
    for each in events:
        data += each
        if len(data) >= _BUNDLE:
            yield bytes(data)
            data.clear()
    if data:
        yield bytes(data)


async def _exchange(request: Request) -> AsyncIterator[Exchange]:
    async with AsyncExitStack() as borrowed:
        exchange = Exchange(request, borrowed)
        try:
            yield exchange
        except InferError as error:
            raise exchange.problem_of(error) from None
        finally:
            await exchange.stop_waiting()


Current = Annotated[Exchange, Depends(_exchange)]


def json_response(value: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(value, inf_nan_mode="null"), status, headers, media_type="application/json")


def event(data: Json, name: str | None = None) -> bytes:
    """A server-sent event."""
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + to_json(data, inf_nan_mode="null") + b"\n\n"


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex[:24]
