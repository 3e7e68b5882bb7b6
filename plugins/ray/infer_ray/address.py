"""Whether a cluster could be at an address. Ray would try a closed port for a long time, and fill the terminal."""

from __future__ import annotations

import socket
from urllib.parse import urlsplit

from infer.errors import InferError, UsageError

NO_CLUSTER_ADVICE = "Run this on a node of a cluster that `ray start` has started, or use --ray local."
_CONNECT_TIMEOUT_S = 5


def check_reachable(address: str) -> None:
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port and parts.netloc == address):
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), _CONNECT_TIMEOUT_S).close()
    except ValueError:
        raise UsageError(f"--ray cannot be {address!r:.200}: it should be HOST:PORT, auto or local.") from None
    except OSError as error:
        raise InferError(
            f"there is no Ray cluster at {address}: {error.strerror or error}. {NO_CLUSTER_ADVICE}"
        ) from None
