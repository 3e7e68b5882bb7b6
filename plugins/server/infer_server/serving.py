"""Runs the application on a socket, until a signal has drained it."""

from __future__ import annotations

import asyncio
import ipaddress
import logging
import os
import signal
import socket

import uvicorn

from infer.cli.output import note
from infer.errors import InferError
from infer_server.app import create_app
from infer_server.config import Config
from infer_server.connections import ACCEPTED_AT_ONCE, IDLE_S, Connection
from infer_server.service import Loading, Models

log = logging.getLogger("infer")

_BACKLOG = 2048
_LAST_WORDS_S = 2


def bind(host: str, port: int) -> socket.socket:
    """A socket that holds its port, and refuses connections until it is served."""
    listener = None
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        if os.name == "posix":  # On Windows this would let two servers share the port.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        raise _cannot_listen(host, port, error) from None
    return listener


def _cannot_listen(host: str, port: int, error: Exception) -> InferError:
    reason = getattr(error, "strerror", None) or error
    return InferError(f"cannot listen on {host}, port {port}: {reason}. Choose another --host or --port.")


class Server(uvicorn.Server):
    def __init__(self, models: Models, config: Config) -> None:
        app = create_app(models, config)
        # With no log_config, uvicorn's records go through the command's handler, which filters control characters.
        super().__init__(
            uvicorn.Config(
                app,
                http=Connection,
                ws="none",
                lifespan="off",
                log_config=None,
                log_level="warning",
                backlog=ACCEPTED_AT_ONCE,
                timeout_keep_alive=IDLE_S,
            )
        )
        self._models, self._patience = models, config.drain_timeout

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """asyncio has one number for how many it accepts at once and how many may wait. Here they differ."""
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(_BACKLOG)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Requests that outlast the drain are ended by closing their models, so that each is told why."""
        draining = asyncio.ensure_future(super().shutdown(sockets))
        await asyncio.wait([draining], timeout=self._patience)
        if not draining.done():
            await asyncio.to_thread(self._models.close)
            await asyncio.wait([draining], timeout=_LAST_WORDS_S)
            for connection in list(self.server_state.connections):  # Their clients neither send nor read.
                connection.transport.abort()
        await draining


def run(models: Models, config: Config, listener: socket.socket, first: Loading | None = None) -> None:
    asyncio.run(_serve(models, config, listener, first))


async def _serve(models: Models, config: Config, listener: socket.socket, first: Loading | None) -> None:
    if first:
        await models.load(first)
    address, port, *_ = listener.getsockname()
    try:
        listener.listen()
    except OSError as error:  # Two servers that start together can both bind a port.
        raise _cannot_listen(address, port, error) from None
    server = Server(models, config)
    # Once it has drained, uvicorn raises the signal again. By default that would kill the process, models and all.
    signal.signal(signal.SIGTERM, server.handle_exit)
    if not config.api_key and not ipaddress.ip_address(address).is_loopback:
        log.warning("whoever can reach this machine can use the server. Set --api-key to prevent that.")
    names = ", ".join(status.name for status in models.statuses()) or "no model yet"
    note(f"serving {names} at http://{f'[{address}]' if ':' in address else address}:{port}")
    await server.serve([listener])
