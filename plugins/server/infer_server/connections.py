"""Drops connections that are idle or stalled, so that they hold no descriptor and no place in a queue."""

from __future__ import annotations

import asyncio
import sys

from uvicorn.protocols.http.h11_impl import H11Protocol

FIRST_REQUEST_S = 20
"""How long a new connection has to send the head of a request."""
IDLE_S = 65
"""Between requests. It is longer than clients and proxies wait, so that none sends on a connection as it closes."""
STALL_S = 60
"""How long a client may take nothing of what waits for it."""
CHECK_EVERY_S = 2
ACCEPTED_AT_ONCE = 32

_SPARE_DESCRIPTORS = 256
"""For model files, and for connections that have been accepted and not yet counted."""


class Connection(H11Protocol):
    """uvicorn's own waits for ever for a first request, for the rest of a head, and for a client to read."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._last_progress = self.loop.time()
        self._unsent = 0
        self._watch = self.loop.call_later(CHECK_EVERY_S, self._check)
        if len(self.connections) > _most_connections():
            self._make_room()

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._last_progress = self.loop.time()
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._last_progress = self.loop.time()
        super().resume_writing()

    @property
    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _check(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent < self._unsent or (self._is_answering and not self._unsent):
            self._last_progress = self.loop.time()
        self._unsent = unsent
        patience = STALL_S if unsent else IDLE_S if self.cycle else FIRST_REQUEST_S
        if self.loop.time() - self._last_progress > patience:
            self.transport.abort()
        else:
            self._watch = self.loop.call_later(CHECK_EVERY_S, self._check)

    def _make_room(self) -> None:
        """The one that has been idle longest gives way. That is this one, if all the others have work."""
        idle = (
            each
            for each in self.connections
            if isinstance(each, Connection)
            and not (each._is_answering or each.transport.is_closing() or each.transport.get_write_buffer_size())
        )
        min(idle, key=lambda each: each._last_progress, default=self).transport.abort()


def _most_connections() -> int:
    most = 8192
    if sys.platform != "win32":
        import resource

        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if descriptors != resource.RLIM_INFINITY:
            most = min(most, max(descriptors - _SPARE_DESCRIPTORS, descriptors // 2))
    return most
