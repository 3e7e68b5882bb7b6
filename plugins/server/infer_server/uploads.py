"""Takes in the bodies of requests, within limits on their size, their time, and the memory that they share."""

from __future__ import annotations

import asyncio
import gc
import json
import re
from typing import Any, NoReturn

from starlette.requests import Request
from starlette.types import Message

from infer.serving import format_bytes, well_formed
from infer_server.errors import ApiError

LARGE_BYTES = 1 << 20
"""A body of at most so many bytes needs no permit."""
HUGE_BYTES = 8 << 20
PAUSE_S = 20
DEADLINE_S = 120
MAX_MEMBERS = 250_000
"""The limit for objects, lists and fields together."""
MAX_VALUES = 4_000_000

_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


class UploadLimiter:
    """Bounds how many large bodies are in memory at once while they are read and checked."""

    def __init__(self) -> None:
        self._large = asyncio.Semaphore(2)
        self._huge = asyncio.Semaphore(1)

    def for_size(self, size: int) -> asyncio.Semaphore:
        return self._huge if size > HUGE_BYTES else self._large


class Upload:
    """The body of one request. A large one holds a permit from its first megabyte until it has become a prompt."""

    def __init__(self, limiter: UploadLimiter) -> None:
        self._limiter = limiter
        self._permit: asyncio.Semaphore | None = None
        self._data = bytearray()
        self._was_replayed = False

    async def receive(self, request: Request, max_bytes: int) -> None:
        too_large = f"the request has more than {format_bytes(max_bytes)}. Send less, or raise --max-body."
        if int(request.headers.get("content-length", 0)) > max_bytes:
            raise ApiError(413, too_large)
        chunks = request.stream()
        clock = asyncio.get_running_loop().time
        deadline = clock() + DEADLINE_S
        try:
            while chunk := await asyncio.wait_for(anext(chunks, b""), min(PAUSE_S, deadline - clock())):
                self._data += chunk
                if len(self._data) > max_bytes:
                    raise ApiError(413, too_large)
                if len(self._data) > LARGE_BYTES and not self._permit:
                    permit = self._limiter.for_size(int(request.headers.get("content-length", max_bytes)))
                    await permit.acquire()
                    self._permit = permit
                    deadline = clock() + DEADLINE_S
        except TimeoutError:
            late = f"the request paused for {PAUSE_S} s, or did not arrive within {DEADLINE_S} s. Send it again."
            raise ApiError(408, late) from None

    async def replay(self) -> Message:
        """The ASGI `receive` of a route. It gives the body and then nothing, since the guard watches the client."""
        if self._was_replayed:
            await asyncio.Future[None]()
        self._was_replayed = True
        return {"type": "http.request", "body": bytes(self._data)}

    def take_json(self) -> Any:
        """Parse the body and drop its bytes. U+FFFD stands where a client has cut a character in half."""
        try:
            text = self._data.decode("utf-8-sig")
            self._data = bytearray()
            _check_size(text)
            value = json.loads(text, parse_constant=_refuse_constant)
            return well_formed(value) if _SURROGATE_ESCAPE.search(text) else value
        except (RecursionError, ValueError) as error:
            raise ApiError(400, f"the body is not valid JSON: {error}.") from None

    def release(self) -> None:
        """Give the permit back."""
        if self._permit:
            self._permit.release()
            self._permit = None

    def close(self) -> None:
        """Free the body. If a large request has failed, its traceback's cycles still hold its text."""
        self._data = bytearray()
        if self._permit:
            gc.collect()
        self.release()


def _check_size(text: str) -> None:
    """A parsed value takes tens of times the memory of its text. Strings are left out of the count only if need be."""

    def is_within(punctuation: str) -> bool:
        return sum(map(punctuation.count, "[{:")) <= MAX_MEMBERS and punctuation.count(",") <= MAX_VALUES

    if not is_within(text) and not is_within(_STRING.sub("", text, count=MAX_VALUES)):
        raise ApiError(
            413, f"the request has more than {MAX_MEMBERS:,} objects and fields, or {MAX_VALUES:,} values. Send less."
        )


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number that JSON has")
