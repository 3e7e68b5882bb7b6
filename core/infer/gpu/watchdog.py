"""Defences against a driver that aborts work and does not say so, or whose wait for that work never returns."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from infer.backend import DeviceInfo, DeviceLost
from infer.lang import Element, Kernel

_SECONDS_FOR_A_WAIT = 120.0
"""A driver may compile a kernel, or page memory back in, when work first runs."""
_SECONDS_FOR_A_SUBMISSION = 2.0
"""What a watchdog allows. Submissions are sized to take a twentieth of it."""
_LONGEST_PAUSE = 1e-3


class Watchdog:
    """Sets the deadline for a driver's waits, and words the errors for work that did not finish."""

    def __init__(self, info: DeviceInfo) -> None:
        self._name = info.name
        self._is_software = info.kind != "gpu"

    def timeout(self, submissions: int) -> float:
        """The seconds to wait for so many submissions. A software driver may take any time, and is never reset."""
        return math.inf if self._is_software else _SECONDS_FOR_A_WAIT + _SECONDS_FOR_A_SUBMISSION * submissions

    def poll(self, is_done: Callable[[], object], submissions: int) -> bool:
        """Wait for a driver that has no timed wait of its own. Returns False if the time ran out."""
        timeout = self.timeout(submissions)
        started = time.monotonic()
        waited = 0.0
        while not is_done():
            if waited > timeout:  # This was measured before the poll, so a process that was suspended is not misled.
                return False
            time.sleep(min(waited / 128, _LONGEST_PAUSE))  # The end is noticed less than 1% late.
            waited = time.monotonic() - started
        return True

    def timed_out(self, submissions: int) -> DeviceLost:
        return DeviceLost(
            f"{self._name} has not finished its work after {self.timeout(submissions):.0f} s, so it counts as lost. "
            "Load the model again, in a new process."
        )

    def aborted(self) -> DeviceLost:
        return DeviceLost(
            f"{self._name} dropped work without reporting an error, so it counts as lost. A driver does that when "
            "memory runs out or its watchdog fires. Load the model again, with a smaller context or prefill_chunk."
        )


class Receipts:
    """The host's copy of two words on the device, by which a read proves that all the work before it has run.

    The second word is a ticket, which is written anew after any other writes. The first is a sum, to which each
    recording adds the ticket in its last dispatch. If a recording or a batch of writes is dropped, the words differ.
    """

    NBYTES = 8

    def __init__(self, write: Callable[[NDArray[np.uint32], int], None]) -> None:
        """`write` queues words for the device's buffer, at an offset in bytes."""
        self._write = write
        self._sum = 0
        self._ticket = 0
        self._is_in_step = False
        self.has_writes = False
        """The driver sets this when it queues a write that only the next submission carries out."""

    @contextmanager
    def submission(self, *, is_recording: bool) -> Iterator[None]:
        """Wrap each submission. After one that was interrupted, and so may or may not count, the sum starts again."""
        was_in_step = self._is_in_step
        self._is_in_step = False
        if self.has_writes or not was_in_step:
            self._ticket = self._ticket % (2**32 - 1) + 1
            words = np.array([self._sum, self._ticket], np.uint32)
            self._write(words[1:] if was_in_step else words, 4 if was_in_step else 0)
            self.has_writes = False
        yield
        if is_recording:
            self._sum = (self._sum + self._ticket) % 2**32
        self._is_in_step = True

    def match(self, data: NDArray[np.uint8]) -> bool:
        """Whether these bytes, read from the device's buffer after the last submission, are as they should be."""
        return bool(data.view(np.uint32).tolist() == [self._sum, self._ticket])


def receipt_kernel() -> Kernel:
    """The last dispatch of a recording. Its one buffer holds the words of `Receipts`."""
    k = Kernel("receipt")
    words = k.buffer("words", Element.I32, writable=True)
    words[0] += words[1]
    return k
