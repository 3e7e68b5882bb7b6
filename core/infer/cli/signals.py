"""Ctrl-C, SIGTERM and a closed terminal each unwind a command, so that no draft of a file stays behind."""

from __future__ import annotations

import _thread
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

_ENDING = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")]
_ECHO_S = 1.0
"""What comes this soon after a signal is part of it."""


class Terminated(KeyboardInterrupt):
    """A signal that ends even a chat."""


class Signals:
    def __init__(self) -> None:
        self._last, self._heard_at = signal.SIGINT.value, -_ECHO_S
        self._retries: list[threading.Timer] = []
        self._usual_hook = sys.unraisablehook

    @property
    def status(self) -> int:
        """As a shell reports the last one."""
        return 128 + self._last

    @property
    def just_came(self) -> bool:
        """A failure may then be its doing: a library that is being imported turns it into an ImportError."""
        return time.monotonic() < self._heard_at + _ECHO_S

    @contextmanager
    def heeded(self) -> Iterator[None]:
        """Those that are ignored stay so, as under nohup."""
        with ExitStack() as undo:
            if threading.current_thread() is threading.main_thread():
                for number in _ENDING:
                    if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                        undo.callback(signal.signal, number, signal.signal(number, self._unwind))
                undo.callback(self._stop_retrying)
                sys.unraisablehook = self._retry
            yield

    def _unwind(self, number: int, _: FrameType | None) -> None:
        if self.just_came and isinstance(sys.exception(), KeyboardInterrupt):
            return  # Fingers, shells and `timeout` all send it twice, which would cut the cleaning up short.
        self._last, self._heard_at = number, time.monotonic()
        raise KeyboardInterrupt if number == signal.SIGINT else Terminated

    def _retry(self, lost: sys.UnraisableHookArgs) -> None:
        """Python drops what is raised inside a finaliser, so a signal that lands in one is sent again."""
        if isinstance(lost.exc_value, KeyboardInterrupt):
            self._retries.append(threading.Timer(0.01, _thread.interrupt_main, [self._last]))
            self._retries[-1].start()
        else:
            self._usual_hook(lost)

    def _stop_retrying(self) -> None:
        sys.unraisablehook = self._usual_hook
        for retry in self._retries:
            retry.cancel()
