"""The in-order queue of a device: its transfers, and what its error codes mean.

OpenCL's own waits have no deadline, so events are polled. What follows a command that was aborted is left to the
driver, so each read checks the receipts of the recordings before it.
"""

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
from infer.forking import keep_for_ever
from infer.gpu import Receipts, Watchdog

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
        self._loss: DeviceLost | None = None
        self._watchdog = Watchdog(info)
        self._in_flight = 0
        self.is_hung = False
        self.receipt_buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE, 16)
        self._receipts = Receipts(lambda words, offset: self.write(self.receipt_buffer, words, offset))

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
                self._loss = self._loss or DeviceLost(
                    f"{self._info.name} was reset or removed ({error}). Load the model again; if it happens during "
                    "long prompts, use a smaller prefill_chunk."
                )
        raise DeviceLost(str(self._loss))

    @contextlib.contextmanager
    def submission(self) -> Iterator[None]:
        """Wrap the dispatches of a recording, the last of which is its receipt."""
        with self.checked(), self._receipts.submission(is_recording=True):
            self._in_flight += 1
            yield
            self.handle.flush()

    def write(self, buffer: cl.Buffer, data: NDArray[Any], offset: int) -> None:
        with self.checked():
            if data.nbytes > SMALL_WRITE:
                self._wait(cl.enqueue_copy(self.handle, buffer, data, dst_offset=offset, is_blocking=False))
            elif data.nbytes:
                if len(self._writes) == WRITES_IN_FLIGHT:
                    self._wait(self._writes.popleft())
                event = cl.enqueue_copy(self.handle, buffer, data.copy(), dst_offset=offset, is_blocking=False)
                self._writes.append(event)

    def read(self, buffer: cl.Buffer, nbytes: int) -> NDArray[np.uint8]:
        data = np.empty(nbytes, np.uint8)
        receipts = np.zeros(Receipts.NBYTES, np.uint8)
        with self.checked():
            if nbytes:
                with self._receipts.submission(is_recording=False):
                    events = [
                        cl.enqueue_copy(self.handle, data, buffer, is_blocking=False),
                        cl.enqueue_copy(self.handle, receipts, self.receipt_buffer, is_blocking=False),
                    ]
                self._wait(*self._writes, *events)
                self._writes.clear()
                self._in_flight = 0
                if not self._receipts.match(receipts):
                    self._loss = self._watchdog.aborted()
                    raise self._loss
        return data

    def finish(self) -> None:
        """Wait for all that is queued. It raises the driver's own errors."""
        self._wait(cl.enqueue_marker(self.handle))
        self.handle.finish()

    def copy(self, target: cl.Buffer, source: cl.Buffer, nbytes: int) -> None:
        with self.checked():
            if nbytes:
                cl.enqueue_copy(self.handle, target, source, byte_count=nbytes)

    def close(self) -> None:
        """A queue that hangs is left as it is, since releasing it or its events would wait."""
        if not self.is_hung:
            self._drains()
        if not self.is_hung:
            self._writes.clear()
            del self.handle, self.receipt_buffer

    def _wait(self, *events: cl.Event) -> None:
        """Wait for events that are in the queue's order. It raises the driver's error if one of them has failed."""
        self.handle.flush()

        def has_ended() -> bool:
            return bool(events[-1].command_execution_status <= cl.command_execution_status.COMPLETE)

        if not self._watchdog.poll(has_ended, self._in_flight):
            keep_for_ever((self, events))
            self.is_hung = True
            self._loss = self._watchdog.timed_out(self._in_flight)
            raise self._loss
        for event in events:
            event.wait()

    def _drains(self) -> bool:
        try:
            self.finish()
        except (cl.Error, DeviceLost):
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
