"""A line on a terminal that says what the cache is building, for as long as that takes."""

from __future__ import annotations

import logging
import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

PROGRESS = logging.getLogger("infer.progress")
"""`infer.cache` logs the start and the end of each build here."""


class StatusLine(logging.Handler):
    """Writes at the cursor and moves back, so that whatever comes next takes the line's place."""

    def __init__(self) -> None:
        super().__init__()
        self._running: list[str] = []
        self._done = Counter[str]()
        self._width = 0

    def emit(self, record: logging.LogRecord) -> None:
        activity = vars(record)["activity"]
        if vars(record)["has_ended"]:
            self._running.remove(activity)
            self._done[activity] += 1
        else:
            self._running.append(activity)
        latest = self._running[-1] if self._running else None
        self._show(f"{latest}, only this once: {self._done[latest]} done" if latest else "")

    def _show(self, text: str) -> None:
        padded = text.ljust(self._width)
        self._width = len(text)
        with suppress(OSError):
            sys.stderr.write(padded + "\b" * len(padded))
            sys.stderr.flush()


@contextmanager
def status_line() -> Iterator[None]:
    """Show the line, if stderr is a terminal that can draw."""
    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        yield
        return
    handler = StatusLine()
    PROGRESS.addHandler(handler)
    PROGRESS.setLevel(logging.DEBUG)
    PROGRESS.propagate = False
    try:
        yield
    finally:
        PROGRESS.removeHandler(handler)
        PROGRESS.setLevel(logging.NOTSET)
        PROGRESS.propagate = True
