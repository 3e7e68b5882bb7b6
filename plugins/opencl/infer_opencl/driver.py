"""One context on one device: its memory, and lists of dispatches that are bound once and enqueued at each step."""

from __future__ import annotations

import contextlib
import importlib
import sqlite3
import weakref
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from infer.backend import DeviceInfo, Unavailable
from infer.buffers import OutOfMemory
from infer.forking import keep_for_ever
from infer.gpu import Dispatch, Feature, receipt_kernel
from infer.lang import Kernel
from infer_opencl.compiler import Compiler, Pipeline
from infer_opencl.dialect import OpenClC
from infer_opencl.discovery import find_devices
from infer_opencl.queue import Queue


class DeviceMemory:
    """A buffer on the device, as the buffer pool sees it."""

    def __init__(self, queue: Queue, buffer: cl.Buffer, nbytes: int) -> None:
        self._queue = queue
        self.buffer = buffer
        self._nbytes = nbytes
        queue.allocated += nbytes

    def write(self, data: NDArray[Any], offset: int = 0) -> None:
        self._queue.write(self.buffer, data, offset)

    def read(self, nbytes: int) -> NDArray[np.uint8]:
        return self._queue.read(self.buffer, nbytes)

    def copy_from(self, other: Self, nbytes: int) -> None:
        self._queue.copy(self.buffer, other.buffer, nbytes)

    def free(self) -> None:
        """The driver keeps the bytes until what is queued has finished with them."""
        if self._nbytes:
            self._queue.allocated -= self._nbytes
            self._nbytes = 0
            with contextlib.suppress(cl.Error):  # On a lost device, they are gone already.
                self.buffer.release()


class Recording:
    """Dispatches that are enqueued one by one at each replay, because OpenCL 1.2 has no command buffer.

    A kernel object keeps its arguments, so each dispatch gets its own.
    """

    def __init__(self, queue: Queue, dispatches: Sequence[Dispatch]) -> None:
        self._queue = queue
        with queue.checked():
            self.calls = [self._bind(dispatch) for dispatch in dispatches if all(dispatch.groups)]

    def __call__(self) -> None:
        with self._queue.submission():
            enqueue = cl.enqueue_nd_range_kernel
            handle = self._queue.handle
            for kernel, grid, workgroup in self.calls:
                enqueue(handle, kernel, grid, workgroup)

    @staticmethod
    def _bind(dispatch: Dispatch) -> tuple[cl.Kernel, tuple[int, ...], tuple[int, ...]]:
        pipeline = dispatch.pipeline
        x, y, z = dispatch.groups
        kernel = cl.Kernel(pipeline.program, pipeline.entry)
        for index, memory in enumerate(dispatch.memories):
            kernel.set_arg(index, memory.buffer)
        return kernel, (x * pipeline.workgroup, y, z), (pipeline.workgroup, 1, 1)


class OpenClDriver:
    """The GPU kit's `Driver` for one OpenCL device."""

    def __init__(self, info: DeviceInfo, *, deterministic: bool = False) -> None:
        self._info = info
        self._deterministic = deterministic
        device = find_devices().get(info.id)
        if device is None or device.name.strip() != info.name:
            raise Unavailable(f"the OpenCL device {info.name} is no longer there. See `infer doctor`.")
        try:
            importlib.import_module("pyopencl.invoker")  # Every kernel object needs it, and it opens a database.
        except (OSError, sqlite3.Error) as error:
            raise Unavailable(
                f"pyopencl cannot write to its cache ({error}). Set XDG_CACHE_HOME, or PYOPENCL_NO_CACHE=1."
            ) from None
        try:
            self._context = cl.Context([device])
            self._queue = Queue(self._context, info)
        except cl.Error as error:
            raise Unavailable(f"{info.name} cannot be opened ({error}). Check that it is not full or in use.") from None
        self._compiler = Compiler(self._context, device, version_3=Feature.INT8_DOT in info.features)
        self._pipelines: list[Pipeline] = []
        self._memories: weakref.WeakSet[DeviceMemory] = weakref.WeakSet()
        self._recordings: weakref.WeakSet[Recording] = weakref.WeakSet()
        self._receipt: Dispatch | None = None
        self._closed = False

    def source(self, kernel: Kernel) -> str:
        return OpenClC(deterministic=self._deterministic).source(kernel)

    def compile(self, kernels: Sequence[tuple[Kernel, str]]) -> list[Pipeline]:
        with self._queue.checked():
            pipelines = [self._compiler.compile(kernel, source) for kernel, source in kernels]
        self._pipelines += pipelines
        return pipelines

    def allocate(self, nbytes: int) -> DeviceMemory:
        nbytes = max(nbytes, 16)
        # Some drivers promise any amount, and then swap or kill the process.
        if self._info.memory is not None and self._queue.allocated + nbytes > self._info.memory:
            raise MemoryError
        try:
            with self._queue.checked():
                self._queue.finish()  # What was freed comes back only now.
                buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, nbytes)
                # Other drivers allocate a buffer only at its first use, so use it.
                cl.enqueue_copy(self._queue.handle, buffer, bytes(16))
        except OutOfMemory:
            raise MemoryError from None
        memory = DeviceMemory(self._queue, buffer, nbytes)
        self._memories.add(memory)
        return memory

    def record(self, dispatches: Sequence[Dispatch]) -> Recording:
        if self._receipt is None:
            kernel = receipt_kernel()
            (pipeline,) = self.compile([(kernel, self.source(kernel))])
            self._receipt = Dispatch(pipeline, [DeviceMemory(self._queue, self._queue.receipt_buffer, 0)], (1, 1, 1))
        recording = Recording(self._queue, [*dispatches, self._receipt])
        self._recordings.add(recording)
        return recording

    def close(self) -> None:
        """pyopencl releases an object with the last reference to it, so drop those that callers may still reach."""
        if self._closed:
            return
        self._closed = True
        self._queue.close()
        if self._queue.is_hung:
            keep_for_ever((self, *self._recordings))
            return
        self._receipt = None
        for recording in self._recordings:
            recording.calls.clear()
        for memory in self._memories:
            memory.free()
        for pipeline in self._pipelines:
            del pipeline.program
        del self._compiler, self._context
