"""How Ollama writes errors, times and durations."""

from __future__ import annotations

import time
from datetime import UTC, datetime

from infer_server.api import ApiError, Json

NDJSON = "application/x-ndjson"


def error_body(error: ApiError) -> Json:
    """Clients look for the words "not found" before they offer to pull a model."""
    return {"error": f"model not found: {error.message}" if error.code == "model_not_found" else error.message}


def timestamp(seconds: float) -> str:
    """A time since the epoch, in the form of RFC 3339."""
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


def nanoseconds(seconds: float) -> int:
    """It is never 0, since clients divide by durations."""
    return max(round(seconds * 1e9), 1)


class Stopwatch:
    """Times one request, and the part of it that went on waiting for its model."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._load_s = 0.0

    def mark_loaded(self) -> None:
        self._load_s = time.perf_counter() - self._started

    def durations(self) -> Json:
        total_s = time.perf_counter() - self._started
        return {"total_duration": nanoseconds(total_s), "load_duration": nanoseconds(self._load_s)}
