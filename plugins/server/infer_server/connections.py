"""Drops connections that are idle or stalled, so that they hold no descriptor and no place in a queue."""

from __future__ import annotations

import asyncio
import sys

from uvicorn.protocols.http.h11_impl import H11Protocol

FIRST_REQUEST_S = 20
"""How long a new connection has to send the head of a request."""
IDLE_S = 65
"""The time allowed between requests. Clients and proxies wait less, so none sends on a connection as it closes."""
STALL_S = 60
"""How long a client may go without reading any of a response that is waiting for it."""
CHECK_EVERY_S = 2
ACCEPTED_AT_ONCE = 32

_SPARE_DESCRIPTORS = 256
"""They are kept for model files, and for connections that have been accepted and not yet counted."""


class Connection(H11Protocol):
    """An HTTP connection with timeouts.

    uvicorn's own waits for ever for a first request, for the rest of a head, and for a client to read.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._last_progress = self.loop.time()
        self._unsent = 0
        self._timer = self.loop.call_later(CHECK_EVERY_S, self._check)
        if len(self.connections) > _max_connections():
            self._drop_longest_idle()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._last_progress = self.loop.time()
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._last_progress = self.loop.time()
        super().resume_writing()

    @property
    def _is_responding(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _check(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent < self._unsent or (self._is_responding and not self._unsent):
            self._last_progress = self.loop.time()
        self._unsent = unsent
        timeout = STALL_S if unsent else IDLE_S if self.cycle else FIRST_REQUEST_S
        if self.loop.time() - self._last_progress > timeout:
            self.transport.abort()
        else:
            self._timer = self.loop.call_later(CHECK_EVERY_S, self._check)

    def _drop_longest_idle(self) -> None:
        """Close the connection that has been idle longest. That is this one, if all the others have work."""
        idle = (
            each
            for each in self.connections
            if isinstance(each, Connection)
            and not (each._is_responding or each.transport.is_closing() or each.transport.get_write_buffer_size())
        )
        min(idle, key=lambda each: each._last_progress, default=self).transport.abort()


def _max_connections() -> int:
    limit = 8192
    if sys.platform != "win32":
        import resource

        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if descriptors != resource.RLIM_INFINITY:
            limit = min(limit, max(descriptors - _SPARE_DESCRIPTORS, descriptors // 2))
    return limit
