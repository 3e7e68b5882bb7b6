"""Storage buffers, and the moving of bytes to and from them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from infer.buffers import OutOfMemory, PoolError
from infer.errors import InferError, format_bytes
from infer.gpu import Receipts
from infer_webgpu.device import COPY_TARGET, MAP_READ, STORAGE, Device
from infer_webgpu.library import Handle

_STAGING = 32 << 20
"""The library holds a copy of whatever is written until the device has taken it. This many bytes may be waiting."""

_Copy = tuple[Handle, Handle, int, int]
"""The source, the target, the offset in the target, and the bytes."""


class Transfers:
    """Allocates, writes, copies and reads a device's buffers."""

    def __init__(self, device: Device, flush: Callable[[], None], meanwhile: Callable[[], None]) -> None:
        """`flush` submits an empty recording. `meanwhile` is called while a result is awaited."""
        self.device = device
        self._flush = flush
        self._meanwhile = meanwhile
        self.alarm: Storage | None = None
        """Its first word is set once a kernel has had a loop cut short."""
        self._staged = 0
        self._mapped: list[int] = []
        mapped = self._mapped
        self._on_mapped = device.callback("BufferMap", lambda status, *_: mapped.append(status))

    def allocate(self, nbytes: int, usage: int = STORAGE) -> Handle:
        try:
            return self.device.create("Buffer", size=nbytes, usage=usage)
        except MemoryError:
            self.drain()  # What was freed comes back only once the work that uses it is done.
            return self.device.create("Buffer", size=nbytes, usage=usage)

    def drain(self) -> None:
        self._flush()  # Writes set out with the next submission, and its receipt proves them.
        self.device.wait()
        self._staged = 0

    def write(self, target: Handle, offset: int, data: NDArray[np.uint8]) -> None:
        for start in range(0, len(data), _STAGING):
            part = data[start : start + _STAGING]
            if self._staged + len(part) > _STAGING:
                self.drain()
            self.device.write(target, offset + start, part)
            self._staged += len(part)

    def copy(self, source: Handle, target: Handle, nbytes: int) -> None:
        """A copy leaves no receipt, so it goes out with a read, which is proved."""
        self.read(source, 0, first=[(source, target, 0, nbytes)])

    def read(self, source: Handle, nbytes: int, first: Sequence[_Copy] = ()) -> NDArray[np.uint8]:
        """The start of a buffer, after the copies in `first`. The alarm and the receipts are read behind it."""
        receipts_at = nbytes + 4
        size = receipts_at + Receipts.NBYTES
        # A buffer for each read: one that an interruption had left mapped would abort the next submission.
        try:
            target = self.allocate(size, MAP_READ | COPY_TARGET)
        except MemoryError:
            raise OutOfMemory(f"out of memory: no room to read {format_bytes(nbytes)} of results.") from None
        with target:
            alarm = [(self.alarm.handle, target, nbytes, 4)] if self.alarm else []
            receipts = self.device.receipt_buffer, target, receipts_at, Receipts.NBYTES
            self._submit_copies([*first, (source, target, 0, nbytes), *alarm, receipts])
            self._meanwhile()
            data = self._map(target, size)
        self._staged = 0
        self.device.check_receipts(data[receipts_at:])
        if data[nbytes:receipts_at].any():
            raise InferError(
                f"the driver of {self.device.name} stops a kernel's loops after 65,535 rounds, and this work needs "
                "more, so its results would be wrong. Install a newer Mesa, or use --backend cpu."
            )
        return data[:nbytes]

    def _submit_copies(self, copies: Sequence[_Copy]) -> None:
        def commands(encoder: Handle) -> None:
            for source, target, offset, nbytes in copies:
                self.device.lib.wgpuCommandEncoderCopyBufferToBuffer(encoder, source, 0, target, offset, nbytes)

        self.device.submit(self.device.encode(commands))

    def _map(self, buffer: Handle, nbytes: int) -> NDArray[np.uint8]:
        device = self.device
        lib = device.lib
        device.wait()
        self._mapped.clear()
        then = {"mode": lib.WGPUCallbackMode_AllowSpontaneous, "callback": self._on_mapped}
        lib.wgpuBufferMapAsync(buffer, MAP_READ, 0, nbytes, then)
        device.wait()
        if self._mapped != [lib.WGPUMapAsyncStatus_Success]:
            raise InferError(f"{device.name} did not give its results back. Load the model again.")
        view = device.ffi.buffer(lib.wgpuBufferGetConstMappedRange(buffer, 0, nbytes), nbytes)
        return np.frombuffer(view, np.uint8).copy()


class Storage:
    """A buffer that kernels bind. Its memory lasts for as long as a recording or the queue still refers to it."""

    def __init__(self, transfers: Transfers, nbytes: int, handle: Handle | None = None) -> None:
        """It allocates a buffer, unless it is given the `handle` of one."""
        self._transfers = transfers
        self.nbytes = nbytes
        self._handle: Handle | None = transfers.allocate(nbytes) if handle is None else handle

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
        self._transfers.copy(other.handle, self.handle, nbytes)

    def free(self) -> None:
        self._handle = None
