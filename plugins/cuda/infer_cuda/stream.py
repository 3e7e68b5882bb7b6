"""A CUDA stream, and the device memory whose transfers are queued in it."""

from __future__ import annotations

import ctypes
from contextlib import suppress
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from infer.backend import DeviceInfo, DeviceLost
from infer.buffers import OutOfMemory
from infer.errors import InferError

STAGING = 4 << 20
"""Bytes of pinned memory. A step's tables and a few rows of logits pass through it; weights go directly."""

_NO_MEMORY = 2
_FATAL = frozenset({214, 220, 226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 999})
"""Statuses after which a process cannot use the device again. The runtime and the driver number them alike."""


class Stream:
    """Calls to CUDA are made inside `with stream:`, which selects the device for this thread and translates errors."""

    def __init__(self, runtime: Any, driver: Any, info: DeviceInfo) -> None:
        self._runtime = runtime
        self._name = info.name
        self._device = int(info.id)
        self._errors = (runtime.CUDARuntimeError, driver.CUDADriverError)
        self._allocations: set[Allocation] = set()
        self.closed = False
        self._staged = 0
        """Bytes of the staging area that queued copies may still need."""
        with self:
            self.handle = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
            try:
                self._pinned = runtime.hostAlloc(STAGING, runtime.hostAllocDefault)
            except BaseException:
                runtime.streamDestroy(self.handle)
                raise
        self._staging = np.ctypeslib.as_array((ctypes.c_uint8 * STAGING).from_address(self._pinned))

    def __enter__(self) -> None:
        if self.closed:
            raise InferError(f"{self._name} has been closed")
        try:
            self._runtime.setDevice(self._device)
        except self._errors as error:
            raise self._translate(error) from None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, self._errors):
            raise self._translate(error) from None

    def allocate(self, nbytes: int) -> Allocation:
        try:
            with self:
                allocation = Allocation(self, self._runtime.malloc(nbytes))
        except OutOfMemory:
            raise MemoryError from None
        self._allocations.add(allocation)
        return allocation

    def free(self, allocation: Allocation) -> None:
        if allocation in self._allocations:
            self._allocations.remove(allocation)
            self.release(self._runtime.streamSynchronize, self.handle)
            self.release(self._runtime.free, allocation.address)

    def upload(self, address: int, data: NDArray[Any]) -> None:
        kind = self._runtime.memcpyHostToDevice
        with self:
            if data.nbytes > STAGING:
                self._runtime.memcpyAsync(address, data.ctypes.data, data.nbytes, kind, self.handle)
                return self._wait()
            if self._staged + data.nbytes > STAGING:
                self._wait()
            start = self._staged
            self._staged += data.nbytes
            self._staging[start : self._staged] = data.reshape(-1).view(np.uint8)
            self._runtime.memcpyAsync(address, self._pinned + start, data.nbytes, kind, self.handle)

    def download(self, address: int, nbytes: int) -> NDArray[np.uint8]:
        # The copy comes after every upload in the stream, so it may overwrite what they staged.
        data = np.empty(nbytes, np.uint8) if nbytes > STAGING else None
        with self:
            target = self._pinned if data is None else data.ctypes.data
            self._runtime.memcpyAsync(target, address, nbytes, self._runtime.memcpyDeviceToHost, self.handle)
            self._wait()
        return self._staging[:nbytes].copy() if data is None else data

    def copy(self, target: int, source: int, nbytes: int) -> None:
        with self:
            self._runtime.memcpyAsync(target, source, nbytes, self._runtime.memcpyDeviceToDevice, self.handle)

    def release(self, call: Any, handle: int) -> None:
        """Release a handle with `call`. A lost device refuses even that, and what it held goes with the process."""
        with suppress(DeviceLost), self:
            call(handle)

    def close(self) -> None:
        for allocation in list(self._allocations):
            self.free(allocation)
        self.release(self._runtime.freeHost, self._pinned)
        self.release(self._runtime.streamDestroy, self.handle)
        self.closed = True

    def _wait(self) -> None:
        self._runtime.streamSynchronize(self.handle)
        self._staged = 0

    def _translate(self, error: Any) -> InferError:
        if error.status == _NO_MEMORY:
            return OutOfMemory(f"out of memory on {self._name}. Use a smaller model, context or prefill_chunk.")
        if error.status in _FATAL:
            return DeviceLost(f"{self._name} was lost ({error}). CUDA can use it again only in a new process.")
        return InferError(f"CUDA failed on {self._name}: {error}. See `infer doctor`.")


class Allocation:
    """Memory from `cudaMalloc` itself. The core's pool does the reuse, so CuPy's would only hide free bytes."""

    def __init__(self, stream: Stream, address: int) -> None:
        self._stream = stream
        self.address = address

    def write(self, data: NDArray[Any], offset: int = 0) -> None:
        self._stream.upload(self.address + offset, data)

    def read(self, nbytes: int) -> NDArray[np.uint8]:
        return self._stream.download(self.address, nbytes)

    def copy_from(self, other: Self, nbytes: int) -> None:
        self._stream.copy(self.address, other.address, nbytes)

    def free(self) -> None:
        self._stream.free(self)
