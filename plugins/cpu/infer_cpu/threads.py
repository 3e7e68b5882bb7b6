"""The thread pool of `kernels/threads.c`, and the lists of launches that it replays."""

from __future__ import annotations

import ctypes
import errno
import os
import struct
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from infer.errors import InferError
from infer.host import HostMemory, core_count
from infer.kernels import PerRows
from infer.settings import Settings
from infer_cpu.native import Native

POOL = Native("threads.c", "pool_run")

Call = tuple[int, Sequence[int | float], Sequence[int | PerRows]]
"""A launch with nothing left but numbers: the kernel's address, its arguments, and its grid."""


def thread_count(settings: Settings) -> int:
    return settings.threads or core_count()


class ThreadPool:
    def __init__(self, library: Path, threads: int) -> None:
        self._process: int | None = None
        """Where the threads run. A forked child has none of them, and may have been left their locks."""
        self._library, self._count = ctypes.CDLL(str(library)), threads
        self._library.pool_size.restype = ctypes.c_size_t
        self._start()

    def record(self, calls: Sequence[Call], table: int) -> Callable[[], None]:
        """One C call, without the GIL, that runs them all for the step table at an address."""
        packed = [b"".join(struct.pack("d" if isinstance(a, float) else "q", a) for a in call[1]) for call in calls]
        arguments = np.frombuffer(b"".join(packed), np.int64).copy()
        launches, address = np.empty((len(calls), 4), np.int64), arguments.ctypes.data
        for i, (kernel, values, grid) in enumerate(calls):
            launches[i] = kernel, address, *(-axis.count if isinstance(axis, PerRows) else axis for axis in grid)
            address += 8 * len(values)
        run, call = self._library.pool_run, (ctypes.c_void_p(launches.ctypes.data), len(calls), ctypes.c_void_p(table))

        def replay(keep_alive: object = (arguments, launches)) -> None:
            if self._process != os.getpid():
                self._start()
            run(self._pool, *call)

        return replay

    def close(self) -> None:
        if self._process == os.getpid():
            self._process = None
            self._library.pool_stop(self._pool)
            self._memory.free()

    def __del__(self) -> None:
        self.close()  # The threads must not outlive their memory.

    def _start(self) -> None:
        try:
            self._memory = HostMemory.allocate(self._library.pool_size(self._count))
            self._pool = ctypes.c_void_p(self._memory.array.ctypes.data)
            error = self._library.pool_start(self._pool, self._count)
        except MemoryError:
            error = errno.ENOMEM
        if error:
            raise InferError(f"cannot start {self._count} threads: {os.strerror(error)}. Use fewer, with --threads.")
        self._process = os.getpid()
