"""Runs the application on a socket, until a signal has drained it."""

from __future__ import annotations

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
from infer_server.service import Models

log = logging.getLogger("infer")

_KEEP_ALIVE_S = 75
"""Longer than clients keep an idle connection, so that none sends on one that is being closed."""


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
        reason = getattr(error, "strerror", None) or error
        raise InferError(f"cannot listen on {host}, port {port}: {reason}. Choose another --host or --port.") from None
    return listener


def create_server(models: Models, config: Config) -> uvicorn.Server:
    options = uvicorn.Config(
        create_app(models, config),
        log_level="warning",
        lifespan="off",
        ws="none",
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=round(config.drain_timeout),
    )
    return uvicorn.Server(options)


def run(models: Models, config: Config, listener: socket.socket) -> None:
    server, (address, port, *_) = create_server(models, config), listener.getsockname()
    # Once it has drained, uvicorn raises the signal again. By default that would kill the process, models and all.
    signal.signal(signal.SIGTERM, server.handle_exit)
    if not config.api_key and not ipaddress.ip_address(address).is_loopback:
        log.warning("whoever can reach this machine can use the server. Set --api-key to prevent that.")
    listener.listen()
    names = ", ".join(status.name for status in models.statuses()) or "no model yet"
    note(f"serving {names} at http://{f'[{address}]' if ':' in address else address}:{port}")
    server.run([listener])
