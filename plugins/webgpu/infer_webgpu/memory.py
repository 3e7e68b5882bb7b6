"""Storage buffers, and the moving of bytes to and from them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from infer.buffers import OutOfMemory, PoolError
from infer.errors import InferError, format_bytes
from infer_webgpu.device import Device
from infer_webgpu.library import Handle

_MAP_READ = 0x01
_COPY_SOURCE = 0x04
_COPY_TARGET = 0x08
_STORAGE = 0x80
_STAGING = 32 << 20
"""The library holds a copy of whatever is written until the device has taken it. This many bytes may be waiting."""


class Transfers:
    """Allocates, writes, copies and reads a device's buffers. It calls `meanwhile` while it waits for a result."""

    def __init__(self, device: Device, meanwhile: Callable[[], None]) -> None:
        self.device = device
        self._meanwhile = meanwhile
        self.alarm: Storage | None = None
        """Its first word is set once a kernel has had a loop cut short."""
        self._staged = 0
        self._mapped: list[int] = []
        mapped = self._mapped
        self._on_mapped = device.callback("BufferMap", lambda status, *_: mapped.append(status))

    def allocate(self, nbytes: int, usage: int = _STORAGE | _COPY_SOURCE | _COPY_TARGET) -> Handle:
        try:
            return self.device.create("Buffer", size=nbytes, usage=usage)
        except MemoryError:
            self.drain()  # What was freed comes back only once the work that uses it is done.
            return self.device.create("Buffer", size=nbytes, usage=usage)

    def drain(self) -> None:
        self.device.submit(self.device.encode(lambda encoder: None))  # Writes set out with the next submission.
        self.device.wait()
        self._staged = 0

    def write(self, target: Handle, offset: int, data: NDArray[np.uint8]) -> None:
        device = self.device
        for start in range(0, len(data), _STAGING):
            part = data[start : start + _STAGING]
            if self._staged + len(part) > _STAGING:
                self.drain()
            device.check()
            device.lib.wgpuQueueWriteBuffer(
                device.queue, target, offset + start, device.ffi.from_buffer(part), len(part)
            )
            device.check()
            self._staged += len(part)

    def copy(self, *copies: tuple[Handle, Handle, int, int]) -> None:
        """Submit copies, each of which is (source, target, offset in the target, bytes)."""

        def commands(encoder: Handle) -> None:
            for source, target, offset, nbytes in copies:
                self.device.lib.wgpuCommandEncoderCopyBufferToBuffer(encoder, source, 0, target, offset, nbytes)

        self.device.submit(self.device.encode(commands))

    def read(self, source: Handle, nbytes: int) -> NDArray[np.uint8]:
        # A buffer for each read: one that an interruption had left mapped would abort the next submission.
        try:
            target = self.allocate(nbytes + 4, _MAP_READ | _COPY_TARGET)
        except MemoryError:
            raise OutOfMemory(f"out of memory: no room to read {format_bytes(nbytes)} of results.") from None
        with target:
            alarm = [(self.alarm.handle, target, nbytes, 4)] if self.alarm else []
            self.copy((source, target, 0, nbytes), *alarm)
            self._meanwhile()
            data = self._map(target, nbytes + 4)
        self._staged = 0
        if self.alarm and data[nbytes:].any():
            raise InferError(
                f"the driver of {self.device.name} stops a kernel's loops after 65,535 rounds, and this work needs "
                "more, so its results would be wrong. Install a newer Mesa, or use --backend cpu."
            )
        return data[:nbytes]

    def _map(self, buffer: Handle, nbytes: int) -> NDArray[np.uint8]:
        device = self.device
        lib = device.lib
        device.wait()
        self._mapped.clear()
        then = {"mode": lib.WGPUCallbackMode_AllowSpontaneous, "callback": self._on_mapped}
        lib.wgpuBufferMapAsync(buffer, _MAP_READ, 0, nbytes, then)
        device.wait()
        if self._mapped != [lib.WGPUMapAsyncStatus_Success]:
            raise InferError(f"{device.name} did not give its results back. Load the model again.")
        view = device.ffi.buffer(lib.wgpuBufferGetConstMappedRange(buffer, 0, nbytes), nbytes)
        return np.frombuffer(view, np.uint8).copy()


class Storage:
    """A buffer that kernels bind. Its memory lasts for as long as a recording or the queue still refers to it."""

    def __init__(self, transfers: Transfers, nbytes: int) -> None:
        self._transfers = transfers
        self.nbytes = nbytes
        self._handle: Handle | None = transfers.allocate(nbytes)

    @property
    def handle(self) -> Handle:
        if self._handle is None:
            raise PoolError("device memory is used after it was freed")
        return self._handle

    def write(self, data: NDArray[Any], offset: int = 0) -> None:
        self._transfers.write(self.handle, offset, data.reshape(-1).view(np.uint8))

    def read(self, nbytes: int) -> NDArray[np.uint8]:
        return self._transfers.read(self.handle, nbytes)

    def copy_from(self, other: Self, nbytes: int) -> None:
        self._transfers.copy((other.handle, self.handle, 0, nbytes))

    def free(self) -> None:
        self._handle = None
