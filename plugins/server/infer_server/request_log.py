"""One line on stderr for each request. Nothing in it is text that the client has chosen."""

from __future__ import annotations

import json
import re
import select
import sys
import time
from dataclasses import dataclass, field
from datetime import datetime
from http import HTTPMethod, HTTPStatus

from infer import Usage
from infer.serving import note

_POLLED_ROUTES = ("/health", "/metrics")
_PLAIN_NAME = re.compile(r"[\w./:@+-]+", re.ASCII)


@dataclass
class RequestRecord:
    """What is noted of a request while it runs. Whatever it never gets to stays None."""

    started: float = field(default_factory=time.perf_counter)
    model: str | None = None
    """The name under which the server offers it, and not the one that the client sent."""
    usages: list[Usage] = field(default_factory=list)
    load_s: float | None = None
    """How long it waited for its model to be loaded."""
    queue_s: float | None = None
    """How long its last reply waited while the model ran others."""
    first_token_s: float | None = None
    stream_error: int | None = None
    """The status of an error that came after the stream had begun."""

    def elapsed(self) -> float:
        return time.perf_counter() - self.started


class RequestLog:
    """Writes the lines. A route that monitors poll gets one only when its status changes."""

    def __init__(self) -> None:
        self._last_statuses: dict[str, int] = dict.fromkeys(_POLLED_ROUTES, HTTPStatus.OK)
        self._dropped = 0

    def write(self, method: str, route: str, status: int, record: RequestRecord) -> None:
        """`route` is the path as the route declares it, with no value in place of a parameter."""
        if route in self._last_statuses:
            if self._last_statuses[route] == status:
                return
            self._last_statuses[route] = status
        now = datetime.now().astimezone().isoformat(timespec="seconds")
        known_method = method if method in HTTPMethod.__members__ else "OTHER"
        if is_stderr_full():
            self._dropped += 1
            return
        dropped = [f"dropped_lines={self._dropped}"] if self._dropped else []
        self._dropped = 0
        note(" ".join([now, known_method, route, str(status), *_fields(record), *dropped]))


def is_stderr_full() -> bool:
    """Whether writing would stop the whole server, as it does on a pipe that nobody reads."""
    try:
        return not select.select([], [sys.stderr], [], 0)[1]
    except (OSError, ValueError):  # Windows can tell that only of a socket.
        return False


def _fields(record: RequestRecord) -> list[str]:
    fields = []
    if record.stream_error:
        fields.append(f"stream_error={record.stream_error}")
    if record.model is not None:  # It may come from the name of a file.
        fields.append(f"model={record.model if _PLAIN_NAME.fullmatch(record.model) else json.dumps(record.model)}")
    if record.usages:
        for name in ("prompt_tokens", "cached_tokens", "completion_tokens"):
            fields.append(f"{name}={sum(getattr(usage, name) for usage in record.usages)}")
    timings = {
        "load": record.load_s,
        "queue": record.queue_s,
        "first_token": record.first_token_s,
        "total": record.elapsed(),
    }
    return fields + [f"{name}={seconds:.3f}s" for name, seconds in timings.items() if seconds is not None]
