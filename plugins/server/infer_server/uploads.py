"""Takes in the bodies of requests, within limits on their size, their time, and the memory that they share."""

from __future__ import annotations

import asyncio
import gc
import json
import re
from typing import Any, NoReturn

from starlette.requests import Request

from infer.errors import format_bytes
from infer.text.unicode import well_formed
from infer_server.problems import Problem

SMALL = 1 << 20
"""A body of so many bytes never waits for a turn."""
HUGE = 8 << 20
PAUSE_S = 20
WHOLE_S = 120
MAX_MEMBERS = 250_000
"""Of objects, lists and fields together."""
MAX_VALUES = 4_000_000

_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


class Turns:
    """How many bodies of each size may be in memory while they are read and checked."""

    def __init__(self) -> None:
        self._large = asyncio.Semaphore(2)
        self._huge = asyncio.Semaphore(1)

    def for_size(self, size: int) -> asyncio.Semaphore:
        return self._huge if size > HUGE else self._large


class Upload:
    """The body of one request. A large one takes a turn, from its first megabyte until it has become a prompt."""

    def __init__(self, turns: Turns) -> None:
        self._turns = turns
        self._turn: asyncio.Semaphore | None = None
        self._data = bytearray()

    async def receive(self, request: Request, most: int) -> None:
        too_large = f"the request has more than {format_bytes(most)}. Send less, or raise --max-body."
        if int(request.headers.get("content-length", 0)) > most:
            raise Problem(413, too_large)
        chunks = request.stream()
        clock = asyncio.get_running_loop().time
        deadline = clock() + WHOLE_S
        try:
            while chunk := await asyncio.wait_for(anext(chunks, b""), min(PAUSE_S, deadline - clock())):
                self._data += chunk
                if len(self._data) > most:
                    raise Problem(413, too_large)
                if len(self._data) > SMALL and not self._turn:
                    turn = self._turns.for_size(int(request.headers.get("content-length", most)))
                    await turn.acquire()
                    self._turn = turn
                    deadline = clock() + WHOLE_S
        except TimeoutError:
            late = f"the request paused for {PAUSE_S} s, or did not arrive within {WHOLE_S} s. Send it again."
            raise Problem(408, late) from None

    def take_json(self) -> Any:
        """The value, with U+FFFD where a client has cut a character in half. The bytes are let go."""
        try:
            text = self._data.decode("utf-8-sig")
            self._data = bytearray()
            _check_size(text)
            value = json.loads(text, parse_constant=_refuse_constant)
            return well_formed(value) if _SURROGATE_ESCAPE.search(text) else value
        except (RecursionError, ValueError) as error:
            raise Problem(400, f"the body is not valid JSON: {error}.") from None

    def release(self) -> None:
        """Ends the turn."""
        if self._turn:
            self._turn.release()
            self._turn = None

    def close(self) -> None:
        """The request is over. If it was large and has failed, its traceback's cycles still hold its text."""
        self._data = bytearray()
        if self._turn:
            gc.collect()
        self.release()


def _check_size(text: str) -> None:
    """A parsed value takes tens of times the memory of its text. Signs within strings are taken out only if need be."""

    def is_within(signs: str) -> bool:
        return sum(map(signs.count, "[{:")) <= MAX_MEMBERS and signs.count(",") <= MAX_VALUES

    if not is_within(text) and not is_within(_STRING.sub("", text, count=MAX_VALUES)):
        raise Problem(
            413, f"the request has more than {MAX_MEMBERS:,} objects and fields, or {MAX_VALUES:,} values. Send less."
        )


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number that JSON has")
