"""The buffer pool. A backend supplies memory; the pool reuses it, counts it, and catches its misuse."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from infer.errors import InferError, format_bytes

__all__ = ["Buffer", "BufferPool", "Memory", "OutOfMemory", "PoolError"]


class Memory(Protocol):
    """An allocation on a device. Reads, writes, copies and freeing are all queued in order with its launches."""

    def write(self, data: NDArray[Any], offset: int = 0) -> None:
        """Upload contiguous `data`, which the caller may reuse on return. Sizes and offsets are multiples of four."""

    def read(self, nbytes: int) -> NDArray[np.uint8]:
        """Read from the start. The result may be a view, valid until the device next runs or is written to."""

    def copy_from(self, other: Self, nbytes: int) -> None: ...

    def free(self) -> None: ...


class PoolError(RuntimeError):
    """A double release, a use after release, or a leak: a fault in the code, never in its input."""


class OutOfMemory(InferError):
    """An allocation exceeds the device's memory, or `memory_limit`."""


class Buffer:
    """A lease on device memory. Memory is reused; a lease never is."""

    def __init__(self, memory: Memory, nbytes: int, label: str) -> None:
        self._memory: Memory | None = memory
        self.nbytes = nbytes
        self.label = label

    @property
    def memory(self) -> Memory:
        if self._memory is None:
            raise PoolError(f"the buffer {self.label!r} is used after its release")
        return self._memory


class BufferPool:
    """Leases one device's memory, and keeps released buffers for the next request of the same size.

    `allocate(nbytes)` may raise MemoryError. `limit` is the most bytes in all, and `largest` the most in one buffer.
    """

    def __init__(self, allocate: Callable[[int], Memory], limit: int | None = None, largest: int | None = None) -> None:
        self._allocate = allocate
        self.limit = limit
        self._largest = largest
        self._leases: dict[Buffer, bool] = {}  # Whether the memory is the allocator's, and so can be reused.
        self._idle: defaultdict[int, list[Memory]] = defaultdict(list)
        self.in_use = 0
        """Bytes under lease."""
        self.held = 0
        """Bytes under lease, or waiting for reuse."""
        self.peak = 0
        """The most that was ever held."""
        self.releases = 0
        """While this count is unchanged, every buffer that was valid still is."""

    def acquire(self, nbytes: int, label: str) -> Buffer:
        """Lease an uninitialised buffer."""
        if self._idle.get(nbytes):
            return self._lease(self._idle[nbytes].pop(), nbytes, label, reusable=True)
        if self._largest is not None and nbytes > self._largest:
            raise self._shortage(nbytes, label, f"a buffer on this device holds {format_bytes(self._largest)}")
        self._check_limit(nbytes, label)
        try:
            memory = self._allocate(nbytes)
        except MemoryError:
            if self.held == self.in_use:
                raise self._shortage(nbytes, label, "the device has no more") from None
            self.trim()
            return self.acquire(nbytes, label)
        self.held += nbytes
        return self._lease(memory, nbytes, label, reusable=True)

    @contextmanager
    def lease(self, nbytes: int, label: str) -> Iterator[Buffer]:
        buffer = self.acquire(nbytes, label)
        try:
            yield buffer
        finally:
            self.release(buffer)

    def adopt(self, memory: Memory, nbytes: int, label: str) -> Buffer:
        """Take charge of memory from elsewhere, which costs the device `nbytes`: nothing, if it is a mapped file."""
        self._check_limit(nbytes, label)
        self.held += nbytes
        return self._lease(memory, nbytes, label, reusable=False)

    def release(self, buffer: Buffer) -> None:
        if buffer not in self._leases:
            fault = "released twice" if buffer._memory is None else "not of this pool"
            raise PoolError(f"the buffer {buffer.label!r} is {fault}")
        memory = buffer.memory
        buffer._memory = None
        self.in_use -= buffer.nbytes
        self.releases += 1
        if self._leases.pop(buffer):
            self._idle[buffer.nbytes].append(memory)
        else:
            memory.free()
            self.held -= buffer.nbytes

    def trim(self) -> None:
        """Give the device back whatever waits for reuse."""
        while self._idle:
            for memory in self._idle.popitem()[1]:
                memory.free()
        self.held = self.in_use

    def close(self) -> None:
        """Free everything. A buffer that is still under lease is a leak."""
        leaked = list(self._leases)
        for buffer in leaked:
            self.release(buffer)
        self.trim()
        if leaked:
            raise PoolError(f"leaked buffers: {', '.join(buffer.label for buffer in leaked)}")

    def _check_limit(self, nbytes: int, label: str) -> None:
        if self.limit is not None and self.held + nbytes > self.limit:
            self.trim()
            if self.held + nbytes > self.limit:
                raise self._shortage(nbytes, label, f"memory_limit is {format_bytes(self.limit)}")

    def _lease(self, memory: Memory, nbytes: int, label: str, *, reusable: bool) -> Buffer:
        buffer = Buffer(memory, nbytes, label)
        self._leases[buffer] = reusable
        self.in_use += nbytes
        self.peak = max(self.peak, self.held)
        return buffer

    def _shortage(self, nbytes: int, label: str, reason: str) -> OutOfMemory:
        return OutOfMemory(
            f"out of memory: {label} needs {format_bytes(nbytes)}, {format_bytes(self.in_use)} is in use, and "
            f"{reason}. Use a smaller model, context or prefill_chunk."
        )
