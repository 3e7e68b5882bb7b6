"""One HTTP request as a route sees it, from reading its body to streaming its response."""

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

from infer import InferError, Usage
from infer.serving import Delta
from infer_server.bodies import Body
from infer_server.config import Config
from infer_server.errors import ApiError, Json
from infer_server.images import check_images, image_urls
from infer_server.metrics import Metrics
from infer_server.protocols import (
    GenerationGroup,
    GenerationRequest,
    Messages,
    ModelManager,
    Output,
    Reply,
    Runner,
    Text,
)
from infer_server.request_log import RequestRecord
from infer_server.response_store import ResponseStore
from infer_server.uploads import Upload

log = logging.getLogger("infer")

B = TypeVar("B", bound=Body)
T = TypeVar("T")

KEEP_ALIVE_S = 10.0
"""The longest that a stream stays silent. Clients and proxies give up on one that is idle."""
_MAX_LOGGED_AS_IGNORED = 200
_WRITE_BYTES = 1 << 16


class Writer(Protocol):
    """Puts the replies to one request in an API's form: as one JSON response, or as the events of a stream.

    `index` says which generation of the request's group a piece or a reply belongs to.
    """

    def full_response(self, replies: Sequence[Reply]) -> Json:
        """The body of a response that is not streamed."""

    def start(self, group: GenerationGroup) -> Iterable[bytes]:
        """The events that open a stream, once the prompts have been accepted."""

    def keep_alive(self) -> Iterable[bytes]:
        """Events that say only that the server is there. They may come before those of `start`."""

    def add(self, index: int, delta: Delta) -> Iterable[bytes]:
        """The events for the next piece of a reply."""

    def finish(self, index: int, reply: Reply) -> Iterable[bytes]:
        """The events that end a reply."""

    def fail(self, error: ApiError) -> Iterable[bytes]:
        """The events that end a stream that has failed after its status was sent."""


class ApiRequest:
    """What a route works with: it reads the body, leases a model, prepares generations and responds with them.

    Leases and generations end when the response has been sent, or the client has left.
    """

    def __init__(self, http_request: Request, cleanup: AsyncExitStack) -> None:
        self.models: ModelManager = http_request.app.state.models
        self.config: Config = http_request.app.state.config
        self.metrics: Metrics = http_request.app.state.metrics
        self.responses: ResponseStore = http_request.app.state.responses
        self.owner = hashlib.sha256(http_request.state.key.encode()).hexdigest()
        """It stands for the client's key, wherever something is kept for that client."""
        self.cache_scope = ""
        """Only requests with equal scopes share cached prefixes. `read` sets it from the key and the body's user."""
        self._http_request = http_request
        self._upload: Upload = http_request.state.upload
        self._body: Body | None = None
        self._cleanup = cleanup
        self._record: RequestRecord = http_request.state.record
        self._started = time.perf_counter()
        self._prepared = self._started
        self._last_sent = self._started
        self._pending: asyncio.Future[Any] | None = None

    async def read(self, kind: type[B]) -> B:
        """Parse and check the body. It can be read only once."""
        return await asyncio.to_thread(self._read, kind)

    async def lease(self, name: str | None, replies: int = 1) -> Runner:
        """Keep a model loaded until this request ends, with queue space for so many replies. It may load first."""
        body = self._body or Body()
        lease = self.models.lease(name, replies, keep_alive=body.keep_alive, task=body.task)
        asked = time.perf_counter()
        try:
            runner = await self._cleanup.enter_async_context(lease)
        finally:
            self._record.load_s = time.perf_counter() - asked
        self._record.model = runner.name
        self._last_sent = time.perf_counter()  # However long the load took, a fault in the request gets its status.
        return runner

    async def prepare(
        self, runner: Runner, prompts: Sequence[Text | Messages], options: Sequence[Json]
    ) -> GenerationGroup:
        """Check and tokenize a generation for each prompt with each set of options, in that order."""
        if any("images" in each for each in options):  # They could be paths.
            raise ApiError(400, "images is not an option here. Put each image in a message.", param="images")
        urls = [url for prompt in prompts for url in image_urls(prompt)]
        if urls:
            await asyncio.to_thread(check_images, urls, self.config)
        scoped = [{**each, "cache_scope": self.cache_scope} for each in options]
        requests = [GenerationRequest(prompt, each) for prompt in prompts for each in scoped]
        group = await self._cleanup.enter_async_context(runner.prepare(requests))
        self._prepared = time.perf_counter()
        self.end_upload()
        return group

    def count_tokens(self, model: str, usage: Usage) -> None:
        """Report finished work to the metrics and the log. `respond` does that for its replies."""
        self.metrics.count_tokens(model, usage)
        self._record.usages.append(usage)

    def end_upload(self) -> None:
        """Let another large body come in, now that this one has been turned into tokens."""
        self._upload.release()

    async def respond(
        self,
        runner: Runner,
        preparing: Awaitable[GenerationGroup],
        writer: Writer,
        *,
        stream: bool,
        stream_type: str = "text/event-stream",
    ) -> Response:
        """Run the generations that `preparing` gives, and have the writer put them in its API's form.

        An error in `preparing` gets its own status, unless it comes so late that the stream has had to begin.
        """
        if not stream:
            return await self._full_response(runner.name, await preparing, writer)
        prepared = self._start(preparing)
        await self._done_before_keep_alive(prepared)
        if prepared.done():
            prepared.result()
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(self._stream(runner.name, prepared, writer), 200, headers, stream_type)

    def fail_stream(self, error: Exception) -> ApiError:
        """Note for the log that a stream has failed after its status was sent, and give the error to end it with."""
        failure = self._as_api_error(error)
        self._record.stream_error = failure.status
        return failure

    def _read(self, kind: type[B]) -> B:
        body = kind.parse(self._upload.take_json())
        self._body = body
        users = list(dict.fromkeys(json.dumps(user, sort_keys=True) for user in body.users() if user not in (None, "")))
        scope = [self._http_request.state.key, users, body.prompt_cache_key, body.cache_salt]
        self.cache_scope = hashlib.sha256(json.dumps(scope, sort_keys=True).encode()).hexdigest()
        self._log_ignored_parts(body)
        return body

    def _log_ignored_parts(self, body: Body) -> None:
        logged: set[str] = self._http_request.app.state.logged_as_ignored
        path = self._http_request.scope["route"].path
        for part in body.ignored_parts():
            if part not in logged and len(logged) < _MAX_LOGGED_AS_IGNORED:
                logged.add(part)
                log.warning("a request to %s has %s, which is passed over.", path, part)

    def _as_api_error(self, error: Exception) -> ApiError:
        return ApiError.of(error, self._body.field_at_fault(str(error)) if self._body else None)

    async def _full_response(self, model: str, group: GenerationGroup, writer: Writer) -> Response:
        finished: dict[int, Reply] = {}
        async for outputs in group.outputs(with_deltas=False):
            for index, part in outputs:
                if isinstance(part, Reply):
                    finished[index] = part
                    self._count_reply(model, part)
        replies = [finished[index] for index in sorted(finished)]
        return await asyncio.to_thread(lambda: json_response(writer.full_response(replies)))

    async def _stream(
        self, model: str, prepared: asyncio.Future[GenerationGroup], writer: Writer
    ) -> AsyncIterator[bytes]:
        try:
            while not await self._done_before_keep_alive(prepared):
                yield self._keep_alive(writer)
            group = prepared.result()
            updates = group.outputs(with_deltas=True)
            events = writer.start(group)
            for count in itertools.count():
                for data in _coalesced(events):
                    self._last_sent = time.perf_counter()
                    yield data
                update = self._start(anext(updates, None))
                while not await self._done_before_keep_alive(update):
                    yield self._keep_alive(writer)
                outputs = update.result()
                if outputs is None:
                    break
                if count == 0 and outputs:
                    self.metrics.count_first_token(model, self._started)
                    self._record.first_token_s = self._record.elapsed()
                events = itertools.chain.from_iterable(self._events_of(model, output, writer) for output in outputs)
        except Exception as error:  # The status has been sent, so the stream itself must report it.
            yield b"".join(writer.fail(self.fail_stream(error)))

    def _events_of(self, model: str, output: Output, writer: Writer) -> Iterable[bytes]:
        index, part = output
        if isinstance(part, Delta):
            return writer.add(index, part)
        self._count_reply(model, part)
        return writer.finish(index, part)

    def _count_reply(self, model: str, reply: Reply) -> None:
        """A reply knows how long its steps took. It spent the rest of its time waiting."""
        self.count_tokens(model, reply.usage)
        record = self._record
        timings = reply.timings
        record.queue_s = max(time.perf_counter() - self._prepared - timings.prefill_s - timings.decode_s, 0)
        if record.first_token_s is None:
            record.first_token_s = record.elapsed() - timings.decode_s

    def _start(self, work: Awaitable[T]) -> asyncio.Future[T]:
        """Run it as a task, so that the stream can send keep-alive events meanwhile. One is pending at a time."""
        future = asyncio.ensure_future(work)
        self._pending = future
        return future

    async def _cancel_pending(self) -> None:
        if self._pending:
            self._pending.cancel()
            await asyncio.gather(self._pending, return_exceptions=True)

    async def _done_before_keep_alive(self, future: asyncio.Future[T]) -> bool:
        """Wait for the future until a keep-alive event is due, and say whether it was done in time."""
        timeout = self._last_sent + KEEP_ALIVE_S - time.perf_counter()
        if timeout <= 0:
            return False
        await asyncio.wait([future], timeout=timeout)
        return future.done()

    def _keep_alive(self, writer: Writer) -> bytes:
        self._last_sent = time.perf_counter()
        return b"".join(writer.keep_alive())


def _coalesced(events: Iterable[bytes]) -> Iterator[bytes]:
    """Join events into few writes of a bounded size."""
    data = bytearray()
    for event in events:
        data += event
        if len(data) >= _WRITE_BYTES:
            yield bytes(data)
            data.clear()
    if data:
        yield bytes(data)


async def _open_request(http_request: Request) -> AsyncIterator[ApiRequest]:
    async with AsyncExitStack() as cleanup:
        request = ApiRequest(http_request, cleanup)
        try:
            yield request
        except InferError as error:
            raise request._as_api_error(error) from None
        finally:
            await request._cancel_pending()


CurrentRequest = Annotated[ApiRequest, Depends(_open_request)]
"""A route's parameter with this annotation gets the `ApiRequest`."""


def json_response(value: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(value, inf_nan_mode="null"), status, headers, media_type="application/json")


def sse_event(data: Json, name: str | None = None) -> bytes:
    """A server-sent event."""
    head = f"event: {name}\n".encode() if name else b""
    return head + b"data: " + to_json(data, inf_nan_mode="null") + b"\n\n"


def json_line(data: Json) -> bytes:
    """A line of a stream of newline-delimited JSON."""
    return to_json(data, inf_nan_mode="null") + b"\n"


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex[:24]
