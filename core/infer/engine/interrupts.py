"""Holds Ctrl-C back while a thread works on state that other callers share."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A Ctrl-C takes effect when the block ends. A second one does not wait."""
    usual = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield
        return
    held: list[FrameType | None] = []
    process = os.getpid()

    def hold(number: int, frame: FrameType | None) -> None:
        held.append(frame)
        if len(held) > 1 or os.getpid() != process:  # In a child of another thread, the block never ends.
            held.clear()
            usual(number, frame)

    try:
        signal.signal(signal.SIGINT, hold)
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if held:
            usual(signal.SIGINT, held.pop())
