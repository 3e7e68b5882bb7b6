"""An open WebGPU device: its errors as exceptions, and its queue.

The library aborts the process if a submission is invalid in any way. So every call before one is checked, a command
buffer is submitted once, buffers are released but never destroyed, and nothing goes to a device known to be lost.
One case is beyond reach: it also aborts if a submission or a wait is the first to learn that the GPU was reset.

On Metal the library reports nothing when a command buffer is aborted, and its own wait may then never return. So
submissions leave receipts, and waiting is done by polling.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from numpy.typing import NDArray

from infer.backend import DeviceInfo, DeviceLost, Unavailable
from infer.buffers import OutOfMemory
from infer.errors import InferError
from infer.gpu import Feature, Receipts, Watchdog
from infer_webgpu.adapters import adapters, limits_of
from infer_webgpu.library import Handle, Instance

MAP_READ = 0x01
COPY_SOURCE = 0x04
COPY_TARGET = 0x08
STORAGE = 0x80 | COPY_SOURCE | COPY_TARGET


class Device(Instance):
    """A logical device and its queue, in an instance of the library that is its own."""

    def __init__(self, info: DeviceInfo) -> None:
        super().__init__()
        self.name = info.name
        self._errors: list[str] = []
        self._interruptions: list[BaseException] = []
        self._ended: InferError | None = None
        self._watchdog = Watchdog(info)
        self._in_flight = 0
        try:
            self.device = self._request(info)
            self.queue = self.own("Queue", self.lib.wgpuDeviceGetQueue(self.device))
            self.receipt_buffer = self.create("Buffer", size=16, usage=STORAGE)
        except BaseException:
            super().close()
            raise
        self._receipts = Receipts(lambda words, offset: self.write(self.receipt_buffer, offset, words))

    def create(self, kind: str, /, **descriptor: object) -> Handle:
        """Call `wgpuDeviceCreate<kind>` with a descriptor of these fields."""
        self.check()
        function = getattr(self.lib, f"wgpuDeviceCreate{kind}")
        handle = self.own(kind, function(self.device, self.struct(f"{kind}Descriptor", **descriptor)))
        self.check(allocating=kind == "Buffer")
        return handle

    def encode(self, commands: Callable[[Handle], None]) -> Handle:
        """A command buffer, with what `commands` gives to the encoder."""
        with self.create("CommandEncoder") as encoder:
            commands(encoder)
            buffer = self.own("CommandBuffer", self.lib.wgpuCommandEncoderFinish(encoder, self.ffi.NULL))
        self.check()
        return buffer

    def write(self, target: Handle, offset: int, data: NDArray[Any]) -> None:
        """Queue a write, which sets out with the next submission."""
        self.check()
        self._receipts.has_writes = True
        self.lib.wgpuQueueWriteBuffer(self.queue, target, offset, self.ffi.from_buffer(data), data.nbytes)
        self.check()

    def submit(self, buffer: Handle, *, is_recording: bool = False) -> None:
        """Submit a command buffer, which cannot be used again. A recording ends with the dispatch for its receipt."""
        self.check()
        with buffer, self._receipts.submission(is_recording=is_recording):
            self._in_flight += 1
            self.lib.wgpuQueueSubmit(self.queue, 1, [buffer])

    def wait(self) -> None:
        """Wait for all the work that has been submitted."""

        def is_idle() -> bool:
            self.check()
            # The header declares 32 bits, and the library sets only the lowest byte.
            return bool(self.lib.wgpuDevicePoll(self.device, False, self.ffi.NULL) & 0xFF)

        if not self._watchdog.poll(is_idle, self._in_flight):
            self._lose(self._watchdog.timed_out(self._in_flight))
        self._in_flight = 0
        self.check()

    def check_receipts(self, data: NDArray[Any]) -> None:
        """Raise unless these bytes, which the last submission copied from `receipt_buffer`, prove that all has run."""
        if not self._receipts.match(data):
            self._lose(self._watchdog.aborted())

    def callback(self, kind: str, function: Callable[..., object]) -> Any:
        """An exception cannot pass through the library, so Ctrl-C in a callback is kept for `check` to raise."""
        interruptions = self._interruptions
        return self.ffi.callback(f"WGPU{kind}Callback", function, onerror=lambda _, e, __: interruptions.append(e))

    def check(self, *, allocating: bool = False) -> None:
        """Raise what the library has reported since the last check."""
        if self._ended:
            raise self._ended.with_traceback(None)
        report = "\n".join(self._errors)
        self._errors.clear()
        short = "not enough memory" in report.lower() or "out of memory" in report.lower()
        # The library gives a device up when it has no memory for anything but a buffer that was asked for.
        if short and not allocating:
            self._ended = OutOfMemory(f"{self.name} ran out of memory. Load again with a smaller model or context.")
        elif "device is lost" in report.lower():
            self._ended = DeviceLost(f"the device {self.name} was lost, to a reset or a fault. Load the model again.")
        if self._interruptions:
            raise self._interruptions.pop()
        if self._ended:
            raise self._ended
        if short:
            raise MemoryError(report)
        if report:
            raise InferError(f"WebGPU refused a call on {self.name}: {report.split('Caused by:')[-1].strip()}")

    def close(self) -> None:
        if self._in_flight:
            with suppress(InferError):
                self.wait()
        if isinstance(self._ended, DeviceLost):
            for handle in (self.queue, self.device):  # Releasing either would wait, and abort when that fails.
                self.ffi.gc(handle, None)
        self._ended = InferError(f"the device {self.name} is closed.")
        super().close()

    def _lose(self, error: DeviceLost) -> NoReturn:
        self._ended = error
        raise error

    def _request(self, info: DeviceInfo) -> Handle:
        lib = self.lib
        errors = self._errors
        text = self.text
        adapter = next((h for found, h in adapters(self) if (found.id, found.name) == (info.id, info.name)), None)
        if adapter is None:
            raise Unavailable(f"the WebGPU device {info.name} is no longer there. See `infer doctor`.")
        self._on_error = self.callback("UncapturedError", lambda _, __, message, *___: errors.append(text(message)))
        self._on_loss = self.callback("DeviceLost", lambda *_: errors.append("the device is lost"))
        features = self.ffi.new(
            "WGPUFeatureName[]", [lib.WGPUNativeFeature_Subgroup] * (Feature.SUBGROUPS in info.features)
        )
        limits = limits_of(self, adapter)
        descriptor = self.struct(
            "DeviceDescriptor",
            requiredFeatureCount=len(features),
            requiredFeatures=features,
            requiredLimits=limits,
            uncapturedErrorCallbackInfo={"callback": self._on_error},
            deviceLostCallbackInfo={"mode": lib.WGPUCallbackMode_AllowSpontaneous, "callback": self._on_loss},
        )
        answers = []
        answer = self.callback("RequestDevice", lambda _, device, message, *__: answers.append((device, text(message))))
        lib.wgpuAdapterRequestDevice(
            adapter, descriptor, {"mode": lib.WGPUCallbackMode_AllowSpontaneous, "callback": answer}
        )
        self.check()
        device, reason = answers.pop()
        if not device:
            raise Unavailable(f"{info.name} does not open: {reason.split('Caused by:')[-1].strip()}")
        return self.own("Device", device)
