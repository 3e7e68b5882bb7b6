"""Carries out the decisions of `residency` on the event loop: it wakes requests, starts loads, and keeps time."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any, Generic

from infer.serving import format_bytes
from infer_server.errors import ApiError
from infer_server.residency import N, Residency, Resident, Ticket

RETRY_AFTER_S = 5.0
"""A load that has failed is not tried again for so long, since each try may cost other models their place."""


class Dispatcher(Generic[N]):
    """Gives requests their turn at a model. Loads and unloads are tasks of its own, which no request can cancel."""

    def __init__(
        self, keep_alive: float, load: Callable[[N], Awaitable[None]], unload: Callable[[str], Awaitable[None]]
    ) -> None:
        self._residency = Residency[N](keep_alive)
        self._load = load
        self._unload = unload
        self._turns: dict[Ticket[N], asyncio.Future[ApiError | None]] = {}
        self._failures: dict[str, tuple[N, ApiError, float]] = {}
        """By name: what failed to load, why, and when."""
        self._tasks = set[asyncio.Task[None]]()
        self._timer: asyncio.TimerHandle | None = None
        self._changed = asyncio.Event()
        self._is_closed = False

    def resident(self, name: str) -> Resident[N] | None:
        return self._residency.residents.get(name)

    def needs(self) -> list[N]:
        """The models that are in memory, or are waited for."""
        in_memory = [resident.need for resident in self._residency.residents.values()]
        return in_memory + [ticket.need for ticket in self._residency.waiting]

    @asynccontextmanager
    async def turn(self, need: N, keep_alive: float | None = None) -> AsyncIterator[None]:
        """Entering waits until the model is loaded. Inside, it is busy."""
        self._raise_recent_failure(need)
        ticket = Ticket(need, keep_alive)
        self._turns[ticket] = asyncio.get_running_loop().create_future()
        self._residency.request(ticket)
        try:
            self._decide()
            refusal = await self._turns[ticket]
            if refusal:
                raise ApiError(*refusal.args)
            yield
        finally:
            del self._turns[ticket]
            self._residency.leave(ticket, time.monotonic())
            self._decide()

    def pin(self, name: str, is_pinned: bool) -> None:
        self._residency.pin(name, is_pinned)
        self._decide()

    def retire(self, name: str) -> None:
        """Unload a model when its present requests have ended, unless it is pinned."""
        self._residency.retire(name)
        self._decide()

    async def until_unloaded(self, name: str) -> None:
        """Wait for a model that is retiring."""
        resident = self.resident(name)
        while resident and resident.is_retiring and self.resident(name) is resident:
            await self._changed.wait()

    def close(self) -> None:
        """Refuse whoever waits, now and from now on. Any thread may call this."""
        self._is_closed = True
        for turn in list(self._turns.values())[:1]:
            turn.get_loop().call_soon_threadsafe(self._decide)

    def _raise_recent_failure(self, need: N) -> None:
        if need.name in self._failures:
            failed, error, when = self._failures[need.name]
            if failed == need and time.monotonic() < when + RETRY_AFTER_S:
                raise ApiError(*error.args)
            del self._failures[need.name]

    def _decide(self) -> None:
        if self._is_closed:
            for ticket in self._residency.waiting:
                self._wake(ticket, ApiError(503, "the server is shutting down."))
            return
        now = time.monotonic()
        decisions = self._residency.decide(now)
        for ticket in decisions.granted:
            self._wake(ticket, None)
        for ticket in decisions.refused:
            self._wake(ticket, _no_room(ticket.need))
        for name in decisions.unloads:
            self._start(self._run_unload(name))
        for need in decisions.loads:
            self._start(self._run_load(need))
        if self._timer:
            self._timer.cancel()
        delay = self._residency.next_expiry(now) - now
        self._timer = asyncio.get_running_loop().call_later(delay, self._decide) if delay < math.inf else None
        self._changed.set()
        self._changed.clear()

    def _wake(self, ticket: Ticket[N], refusal: ApiError | None) -> None:
        if not self._turns[ticket].done():  # Its request has been cancelled, and is about to leave.
            self._turns[ticket].set_result(refusal)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _run_load(self, need: N) -> None:
        try:
            await self._load(need)
        except Exception as cause:
            error = ApiError(*ApiError.of(cause).args)  # The traceback would keep what was loaded so far.
            self._failures[need.name] = need, error, time.monotonic()
            for ticket in self._residency.failed(need.name):
                self._wake(ticket, error)
        else:
            self._residency.loaded(need.name)
        self._decide()

    async def _run_unload(self, name: str) -> None:
        try:
            await self._unload(name)
        finally:
            self._residency.unloaded(name)
            self._decide()


def _no_room(need: N) -> ApiError:
    sizes = f"{need.name} needs {format_bytes(need.nbytes)} of the {format_bytes(need.capacity)} that there are"
    return ApiError(400, f"{sizes}, and the models that an admin has loaded leave less. Unload one.", param="model")
