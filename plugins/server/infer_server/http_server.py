"""Runs the application on a socket, until a signal has drained it."""

from __future__ import annotations

import asyncio
import ipaddress
import logging
import os
import signal
import socket

import uvicorn

from infer.errors import InferError
from infer.serving import note
from infer_server.app import create_app
from infer_server.config import Config
from infer_server.connections import ACCEPTED_AT_ONCE, IDLE_S, Connection
from infer_server.protocols import LoadRequest, ModelManager
from infer_server.routing import RouteTable

log = logging.getLogger("infer")

_BACKLOG = 2048
_ERROR_DELIVERY_S = 2
_MOST_NAMES_SHOWN = 5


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
    """uvicorn's server, with our connection timeouts and a shutdown that drains requests for a bounded time."""

    def __init__(self, models: ModelManager, config: Config, table: RouteTable) -> None:
        app = create_app(models, config, table)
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
        self._models = models
        self._drain_timeout = config.drain_timeout

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """asyncio has one number for how many it accepts at once and how many may wait. Here they differ."""
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(_BACKLOG)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Requests that outlast the drain are ended by closing their models, so that each is told why."""
        draining = asyncio.ensure_future(super().shutdown(sockets))
        await asyncio.wait([draining], timeout=self._drain_timeout)
        if not draining.done():
            await asyncio.to_thread(self._models.close)
            await asyncio.wait([draining], timeout=_ERROR_DELIVERY_S)
            for connection in list(self.server_state.connections):  # Their clients neither send nor read.
                connection.transport.abort()
        await draining


def run(
    models: ModelManager,
    config: Config,
    table: RouteTable,
    listener: socket.socket,
    first_model: LoadRequest | None = None,
) -> None:
    """Load `first_model`, if there is one, and serve until a signal comes."""
    asyncio.run(_serve(models, config, table, listener, first_model))


async def _serve(
    models: ModelManager, config: Config, table: RouteTable, listener: socket.socket, first_model: LoadRequest | None
) -> None:
    if first_model:
        await models.load(first_model)
    address, port, *_ = listener.getsockname()
    try:
        listener.listen()
    except OSError as error:  # Two servers that start together can both bind a port.
        raise _cannot_listen(address, port, error) from None
    server = Server(models, config, table)
    # Once it has drained, uvicorn raises the signal again. By default that would kill the process, models and all.
    signal.signal(signal.SIGTERM, server.handle_exit)
    if not config.api_key and not ipaddress.ip_address(address).is_loopback:
        log.warning("whoever can reach this machine can use the server. Set --api-key to prevent that.")
    offered = [offer.name for offer in await models.offers()]
    names = f"{len(offered)} models" if len(offered) > _MOST_NAMES_SHOWN else ", ".join(offered) or "no model yet"
    host = f"[{address}]" if ":" in address else address
    note(f"serving {names} at http://{host}:{port}")
    await server.serve([listener])
