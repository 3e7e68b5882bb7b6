"""One request and its answer, as a route sees them."""

from __future__ import annotations

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AsyncExitStack
from typing import Annotated, Protocol, TypeVar

from fastapi import Depends, Request, Response
from fastapi.responses import StreamingResponse
from pydantic_core import to_json

from infer import Completion
from infer.prompts import Messages
from infer.text.reply import Delta
from infer_server.bodies import Body
from infer_server.config import Config
from infer_server.images import check_images, images_in
from infer_server.metrics import Metrics
from infer_server.problems import Json, Problem, no_such_model
from infer_server.service import Models, Run, Runner, Status, Task

B = TypeVar("B", bound=Body)


class Writer(Protocol):
    """Puts replies in one API's form: whole, or as server-sent events. `index` is that of the task."""

    def whole(self, completions: Sequence[Completion]) -> Json: ...

    def start(self) -> Iterable[bytes]: ...

    def add(self, index: int, delta: Delta) -> Iterable[bytes]: ...

    def finish(self, index: int, completion: Completion) -> Iterable[bytes]: ...

    def fail(self, problem: Problem) -> Iterable[bytes]: ...


class Exchange:
    """What it borrows is given back when the answer has been sent, or the client has left."""

    def __init__(self, request: Request, borrowed: AsyncExitStack) -> None:
        self.models: Models = request.app.state.models
        self.config: Config = request.app.state.config
        self.metrics: Metrics = request.app.state.metrics
        self._request, self._borrowed, self._started = request, borrowed, time.perf_counter()

    def read(self, kind: type[B]) -> B:
        return kind.parse(self._request.state.body)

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
        return await self._borrowed.enter_async_context(runner.prepare(tasks))

    async def prepare_chat(self, runner: Runner, messages: Messages, options: Sequence[Json]) -> Run:
        """A reply for each set of options. Each holds its own copy of the images, so each counts."""
        if urls := images_in(messages) * len(options):
            await asyncio.to_thread(check_images, urls, self.config)
        return await self.prepare(runner, [Task(messages, each) for each in options])

    async def answer(self, runner: Runner, run: Run, writer: Writer, *, stream: bool) -> Response:
        if stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(self._events(runner.name, run, writer), 200, headers, "text/event-stream")
        done: dict[int, Completion] = {}
        async for news in run.news(with_deltas=False):
            done |= {index: part for index, part in news if isinstance(part, Completion)}
        for completion in done.values():
            self.metrics.count_tokens(runner.name, completion.usage)
        return json_response(await asyncio.to_thread(writer.whole, [done[index] for index in sorted(done)]))

    async def _events(self, model: str, run: Run, writer: Writer) -> AsyncIterator[bytes]:
        yield b"".join(writer.start())
        is_first = True
        try:
            async for news in run.news(with_deltas=True):
                if is_first:
                    self.metrics.count_first_token(model, self._started)
                events, is_first = list[bytes](), False
                for index, part in news:
                    if isinstance(part, Completion):
                        self.metrics.count_tokens(model, part.usage)
                        events += writer.finish(index, part)
                    else:
                        events += writer.add(index, part)
                yield b"".join(events)
        except Exception as error:  # The status has been sent, so the stream itself must say so.
            yield b"".join(writer.fail(Problem.of(error)))


async def _exchange(request: Request) -> AsyncIterator[Exchange]:
    async with AsyncExitStack() as borrowed:
        yield Exchange(request, borrowed)


Current = Annotated[Exchange, Depends(_exchange)]


def json_response(value: Json, status: int = 200) -> Response:
    return Response(to_json(value, inf_nan_mode="null"), status, media_type="application/json")


def event(data: Json, name: str | None = None) -> bytes:
    """A server-sent event."""
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + to_json(data, inf_nan_mode="null") + b"\n\n"


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex[:24]
