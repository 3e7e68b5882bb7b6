"""The in-order queue of a device: its transfers, and what its error codes mean."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from infer.backend import DeviceInfo, DeviceLost
from infer.buffers import OutOfMemory
from infer.errors import InferError, format_bytes

SMALL_WRITE = 1 << 16
"""Up to this many bytes are copied and left to the queue. A larger write is waited for."""
WRITES_IN_FLIGHT = 16

_SHORTAGES = frozenset(
    {
        cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
        cl.status_code.OUT_OF_HOST_MEMORY,
        cl.status_code.OUT_OF_RESOURCES,
        cl.status_code.INVALID_BUFFER_SIZE,
    }
)
_LOSSES = frozenset(
    {
        cl.status_code.DEVICE_NOT_AVAILABLE,
        cl.status_code.EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST,
        cl.status_code.INVALID_COMMAND_QUEUE,
        cl.status_code.INVALID_CONTEXT,
    }
)


class Queue:
    """A device's command queue. Every call to the driver is made inside its `checked`."""

    def __init__(self, context: cl.Context, info: DeviceInfo) -> None:
        self.handle = cl.CommandQueue(context)
        self._info = info
        self.allocated = 0
        """Bytes in the device's buffers."""
        self._writes: deque[cl.Event] = deque()  # Each holds its data, and would wait for the queue if dropped.
        self._loss: str | None = None

    @contextlib.contextmanager
    def checked(self) -> Iterator[None]:
        """Turns the driver's errors into ours. Once the device is lost, nothing more is sent to it."""
        if self._loss is None:
            try:
                yield
                return
            except cl.Error as error:
                # OUT_OF_RESOURCES stands both for a shortage and for a reset. Only after a shortage does the queue run.
                if error.code not in _LOSSES and self._drains():
                    raise self._explain(error) from None
                self._loss = str(error)
        raise DeviceLost(
            f"{self._info.name} was reset or removed ({self._loss}). Load the model again; if it happens during long "
            "prompts, use a smaller prefill_chunk."
        )

    def write(self, buffer: cl.Buffer, data: NDArray[Any], offset: int) -> None:
        with self.checked():
            if data.nbytes > SMALL_WRITE:
                cl.enqueue_copy(self.handle, buffer, data, dst_offset=offset)
            elif data.nbytes:
                if len(self._writes) == WRITES_IN_FLIGHT:
                    self._writes.popleft().wait()
                event = cl.enqueue_copy(self.handle, buffer, data.copy(), dst_offset=offset, is_blocking=False)
                self._writes.append(event)

    def read(self, buffer: cl.Buffer, nbytes: int) -> NDArray[np.uint8]:
        data = np.empty(nbytes, np.uint8)
        with self.checked():
            if nbytes:
                cl.enqueue_copy(self.handle, data, buffer)
        return data

    def copy(self, target: cl.Buffer, source: cl.Buffer, nbytes: int) -> None:
        with self.checked():
            if nbytes:
                cl.enqueue_copy(self.handle, target, source, byte_count=nbytes)

    def close(self) -> None:
        self._drains()
        self._writes.clear()
        del self.handle

    def _drains(self) -> bool:
        try:
            self.handle.finish()
        except cl.Error:
            return False
        return True

    def _explain(self, error: cl.Error) -> InferError:
        if error.code in _SHORTAGES:
            return OutOfMemory(
                f"out of memory: {self._info.name} has no room for {format_bytes(self.allocated)} of buffers "
                f"({error}). Use a smaller model, context or prefill_chunk."
            )
        return InferError(
            f"the OpenCL driver of {self._info.name} failed ({error}). Update it, or use another backend."
        )
