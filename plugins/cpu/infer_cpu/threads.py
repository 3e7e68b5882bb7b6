"""The thread pool of `kernels/threads.c`, and the lists of launches that it replays."""

from __future__ import annotations

import ctypes
import errno
import logging
import os
import struct
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from infer import Settings
from infer.errors import InferError
from infer.host import HostMemory, core_count
from infer.kernels import PerRows
from infer_cpu.native import Native
from infer_cpu.structs import c_struct
from infer_cpu.topology import placement_here

log = logging.getLogger("infer")

POOL = Native("threads.c", "pool_run")

Call = tuple[int, Sequence[int | float], Sequence[int | PerRows]]
"""A launch with nothing left but numbers: the kernel's address, its arguments, and its grid."""


def thread_count(settings: Settings) -> int:
    return settings.threads or core_count()


def parts_for(tasks: int, threads: int, most: int) -> int:
    """Into how many parts to cut each of a launch's equal tasks: a power of two, up to `most`.

    It is the fewest that give every thread work, and leave few of them idle in the last round.
    """
    parts = 1
    while parts < most and (tasks * parts < threads or -tasks * parts % threads > max(1, tasks * parts // 4)):
        parts *= 2
    return parts


def pack_arguments(values: Iterable[int | float]) -> bytes:
    """A kernel's arguments as C has them, with 8 bytes each."""
    return b"".join(struct.pack("d" if isinstance(value, float) else "q", value) for value in values)


def pack_launch(kernel: int, arguments: int, grid: Sequence[int | PerRows]) -> bytes:
    """A `Launch` of `threads.c`, from the addresses of a kernel and of its arguments."""
    axes = tuple(-axis.count if isinstance(axis, PerRows) else axis for axis in grid)
    return bytes(c_struct(POOL.file, "Launch")(kernel=kernel, arguments=arguments, grid=axes))


class ThreadPool:
    """Native threads that share out the tasks of each launch. The thread that replays is one of them."""

    def __init__(self, library: Path, threads: int) -> None:
        self._process: int | None = None
        """Where the threads run. A forked child has none of them, and may have been left their locks."""
        self._library = ctypes.CDLL(str(library))
        self._count = threads
        self._library.pool_size.restype = ctypes.c_size_t
        self._start()

    def record(self, calls: Sequence[Call], table: int) -> Callable[[], None]:
        """A function that runs them all in one C call, without the GIL, for the step table at the address `table`."""
        arguments = np.frombuffer(b"".join(pack_arguments(values) for _, values, _ in calls), np.int64).copy()
        address = arguments.ctypes.data
        records = []
        for kernel, values, grid in calls:
            records.append(pack_launch(kernel, address, grid))
            address += 8 * len(values)
        launches = np.frombuffer(b"".join(records), np.int64).copy()
        run = self._library.pool_run
        call = ctypes.c_void_p(launches.ctypes.data), len(calls), ctypes.c_void_p(table)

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
        self._place_workers()

    def _place_workers(self) -> None:
        """The thread that replays is the user's, and is left alone. If the system refuses, workers run anywhere."""
        for worker, cpus in enumerate(placement_here(self._count).affinities):
            if worker and cpus:
                mask = sum(1 << cpu for cpu in cpus).to_bytes(max(cpus) // 64 * 8 + 8, "little")
                error = self._library.pool_set_affinity(self._pool, worker, mask, ctypes.c_size_t(len(mask)))
                if error:
                    log.info("threads are not kept to their cores: %s", os.strerror(error))
                    return
