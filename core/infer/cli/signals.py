"""Ctrl-C, SIGTERM and a closed terminal each unwind a command, so that no half-written file stays behind."""

from __future__ import annotations

import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_ENDING = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")]


class Terminated(KeyboardInterrupt):
    """A signal other than Ctrl-C, which ends even a chat."""

    def __init__(self, number: int) -> None:
        self.number = number


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Turn each ending signal into an exception. One that is ignored, as under nohup, stays ignored."""
    quiet_until = 0.0

    def unwind(number: int, _: object) -> None:
        nonlocal quiet_until
        if time.monotonic() < quiet_until and isinstance(sys.exception(), KeyboardInterrupt):
            return  # Shells and `timeout` send a signal twice, which would cut the cleaning up short.
        quiet_until = time.monotonic() + 1.0
        raise KeyboardInterrupt if number == signal.SIGINT else Terminated(number)

    with ExitStack() as restore:
        for number in _ENDING if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                restore.callback(signal.signal, number, signal.signal(number, unwind))
        yield
