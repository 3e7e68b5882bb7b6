"""A buffer on the device, as the buffer pool sees it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from infer.buffers import OutOfMemory, PoolError
from infer.errors import InferError
from infer_vulkan.api import Handle
from infer_vulkan.heap import Heap
from infer_vulkan.queue import Queue


class VulkanMemory:
    """A buffer of the heap's, which is written and read through the queue."""

    def __init__(self, heap: Heap, queue: Queue, nbytes: int, verify: Callable[[], None] | None = None) -> None:
        """`verify` is called before any result is handed out."""
        self._heap = heap
        self._queue = queue
        self._verify = verify
        self.nbytes = nbytes
        try:
            self._buffer: Handle | None = heap.create_buffer(max(nbytes, 16))
        except OutOfMemory as error:
            raise MemoryError(str(error)) from None

    def buffer(self, end: int = 0) -> Handle:
        """The handle, checked for use up to byte `end`. Vulkan checks nothing itself."""
        if self._buffer is None:
            raise PoolError("device memory is used after it was freed")
        if end > self.nbytes:
            raise ValueError(f"{end} bytes do not fit in a buffer of {self.nbytes}")
        return self._buffer

    def write(self, data: NDArray[Any], offset: int = 0) -> None:
        self._queue.upload(data.reshape(-1).view(np.uint8), self.buffer(offset + data.nbytes), offset)

    def read(self, nbytes: int) -> NDArray[np.uint8]:
        data = self._queue.download(self.buffer(nbytes), nbytes)
        if self._verify:
            self._verify()
        return data

    def copy_from(self, other: Self, nbytes: int) -> None:
        self._queue.copy(other.buffer(nbytes), self.buffer(nbytes), nbytes)

    def free(self) -> None:
        buffer = self.buffer()
        self._buffer = None
        with contextlib.suppress(InferError):  # If the queue has failed or is closed, closing frees the buffer.
            self._queue.wait()
            self._heap.destroy_buffer(buffer)
