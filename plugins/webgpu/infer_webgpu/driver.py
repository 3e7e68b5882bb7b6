"""The driver that the shared GPU device runs on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakSet

import numpy as np

from infer.backend import DeviceInfo, DeviceLost
from infer.buffers import OutOfMemory
from infer.errors import InferError
from infer.gpu import Dispatch, receipt_kernel, schedule_for
from infer.lang import Kernel
from infer_webgpu import probes
from infer_webgpu.device import Device
from infer_webgpu.dialect import ALARM_AT_REST, Wgsl
from infer_webgpu.memory import Storage, Transfers
from infer_webgpu.pipelines import Pipeline, Recording


class WebGpuDriver:
    """The GPU kit's `Driver` for one adapter. It probes the adapter's driver for faults as it opens."""

    def __init__(self, info: DeviceInfo) -> None:
        self.device = Device(info)
        self._largest = info.limits.binding
        self._spent: WeakSet[Recording] = WeakSet()
        self._transfers = Transfers(self.device, flush=lambda: self.record([])(), meanwhile=self._encode_ahead)
        self.dialect = Wgsl()
        try:
            pipeline = Pipeline(self.device, self.source(receipt_kernel()), [True])
            words = Storage(self._transfers, 16, self.device.receipt_buffer)
            self._receipt = Dispatch(pipeline, [words], (1, 1, 1))
            self._adapt(info)
        except BaseException:
            self.close()
            raise

    @property
    def quirks(self) -> tuple[bool, bool]:
        """The faults that the probe found, for which the dialect has workarounds."""
        return self.dialect.flushes_halves, self.dialect.cuts_loops

    def source(self, kernel: Kernel) -> str:
        return self.dialect.source(kernel)

    def compile(self, kernels: Sequence[tuple[Kernel, str]]) -> list[Pipeline]:
        return [self._compile(kernel, source) for kernel, source in kernels]

    def allocate(self, nbytes: int) -> Storage:
        if nbytes > self._largest:
            raise MemoryError(f"a buffer holds {self._largest} bytes at most")
        return Storage(self._transfers, max(nbytes, 16))

    def record(self, dispatches: Sequence[Dispatch]) -> Recording:
        alarmed = [replace(each, memories=(*each.memories, *self._alarms)) for each in dispatches]
        # In the same pass as the work, since on Metal each pass is a command buffer that can be aborted on its own.
        return Recording(self.device, [*alarmed, self._receipt], self._spent)

    def close(self) -> None:
        self.device.close()

    @property
    def _alarms(self) -> list[Storage]:
        return [self._transfers.alarm] if self._transfers.alarm else []

    def _compile(self, kernel: Kernel, source: str) -> Pipeline:
        writable = [memory.writable for memory in kernel.parameters] + [True] * len(self._alarms)
        try:
            return Pipeline(self.device, source, writable)
        except (DeviceLost, OutOfMemory):
            raise
        except InferError as error:
            raise InferError(f"the kernel {kernel.name} does not compile. {error}") from None

    def _encode_ahead(self) -> None:
        """What ran in this step will most likely run in the next."""
        while self._spent:
            self._spent.pop().prepare()

    def _adapt(self, info: DeviceInfo) -> None:
        """Try on the device what WebGPU neither promises nor tells."""
        try:
            schedule = schedule_for(info)
            if schedule.subgroup and not probes.has_full_subgroups(self, schedule.subgroup, schedule.workgroup):
                raise InferError(
                    f"{info.name} does not run full subgroups of {info.subgroup}. Pass --hide-features subgroups."
                )
            flushes_halves = not probes.keeps_subnormal_halves(self)
            cuts_loops = info.kind == "software" and not probes.finishes_long_loops(self)
            if cuts_loops:
                self._transfers.alarm = self.allocate(16)
                self._transfers.alarm.write(np.array(ALARM_AT_REST, np.int32))
        except MemoryError:
            raise OutOfMemory(f"{info.name} has no free memory. Close other programs that use it.") from None
        self.dialect = Wgsl(flushes_halves=flushes_halves, cuts_loops=cuts_loops)
