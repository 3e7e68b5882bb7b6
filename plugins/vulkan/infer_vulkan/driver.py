"""One logical device, as `infer.gpu` drives it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from infer.backend import DeviceInfo
from infer.forking import in_this_process
from infer.gpu import Dispatch, Watchdog
from infer.lang import Kernel
from infer_vulkan import spirv
from infer_vulkan.adapter import Adapter
from infer_vulkan.api import NULL, lib
from infer_vulkan.dialect import to_spirv
from infer_vulkan.heap import Heap
from infer_vulkan.memory import VulkanMemory
from infer_vulkan.pipelines import Pipeline, Pipelines
from infer_vulkan.queue import STAGING_BYTES, Queue
from infer_vulkan.quirks import LoopAlarm, Quirks, find_quirks
from infer_vulkan.recording import Recording
from infer_vulkan.stamps import STAMP_BYTES


class VulkanDriver:
    """The GPU kit's `Driver` for one Vulkan device. A recording is a command buffer."""

    def __init__(
        self,
        adapter: Adapter,
        info: DeviceInfo,
        on_close: Callable[[], object] = lambda: None,
        *,
        deterministic: bool = False,
    ) -> None:
        """`on_close` is called once the device is destroyed, or has failed to open."""
        self._may_contract = adapter.claims.is_on_metal and not deterministic
        self._unrolls = info.kind != "software"  # lavapipe compiles unrolled loops several times as slowly.
        self.quirks = Quirks()
        self._adapter = adapter
        self._alarm: LoopAlarm | None = None
        self._recordings: weakref.WeakSet[ExitStack] = weakref.WeakSet()
        with ExitStack() as cleanup:
            cleanup.callback(on_close)
            device = adapter.create_device(info.features)
            cleanup.callback(lib.vkDestroyDevice, device, NULL)
            self._heap = Heap(device, adapter)
            self._pipelines = Pipelines(device, adapter)
            cleanup.callback(self._heap.close)
            cleanup.callback(self._pipelines.close)
            cleanup.callback(_close_each, self._recordings)
            staging, staged = self._heap.create_staging(STAGING_BYTES + STAMP_BYTES)
            self._queue = Queue(device, adapter.queue_families[0], staging, staged, Watchdog(info))
            cleanup.callback(self._queue.close)
            self._close = weakref.finalize(self, in_this_process(_close), self._queue, adapter, cleanup.pop_all())
        try:
            self.quirks = find_quirks(self._run_once)
            if self.quirks.cuts_loops:
                self._alarm = LoopAlarm(self.allocate(16), info.driver)
        except BaseException:
            self.close()
            raise

    def source(self, kernel: Kernel) -> bytes:
        return to_spirv(
            self._fitted(kernel), self.quirks.replacements, may_contract=self._may_contract, unrolls=self._unrolls
        )

    def listing(self, source: bytes) -> str:
        return spirv.listing(source)

    def compile(self, kernels: Sequence[tuple[Kernel, bytes]]) -> list[Pipeline]:
        self._queue.check_usable()
        return self._pipelines.compile([(self._fitted(kernel), code) for kernel, code in kernels])

    def allocate(self, nbytes: int) -> VulkanMemory:
        self._queue.check_usable()
        return VulkanMemory(self._heap, self._queue, nbytes, self._alarm.check if self._alarm else None)

    def free_memory(self) -> int | None:
        self._queue.check_usable()
        return self._adapter.free_memory()

    def record(self, dispatches: Sequence[Dispatch]) -> Recording:
        self._queue.check_usable()
        if self._alarm:
            dispatches = [replace(each, memories=(*each.memories, self._alarm.memory)) for each in dispatches]
        cleanup = ExitStack()
        self._recordings.add(cleanup)
        return Recording(self._queue, dispatches, cleanup)

    def close(self) -> None:
        self._close()

    def _fitted(self, kernel: Kernel) -> Kernel:
        return self._alarm.fitted(kernel) if self._alarm else kernel

    def _run_once(self, kernel: Kernel, words: NDArray[np.int32]) -> NDArray[np.int32]:
        memory = self.allocate(words.nbytes)
        (pipeline,) = self.compile([(kernel, self.source(kernel))])
        memory.write(words)
        self.record([Dispatch(pipeline, [memory], (1, 1, 1))])()
        result = memory.read(words.nbytes).view(np.int32)
        memory.free()
        return result


def _close(queue: Queue, adapter: Adapter, cleanup: ExitStack) -> None:
    """Destroying a device waits for its work, so one that hangs is left to the end of the process."""
    if queue.drain():
        cleanup.close()
    else:
        adapter.keep_instance()


def _close_each(recordings: weakref.WeakSet[ExitStack]) -> None:
    for cleanup in list(recordings):
        cleanup.close()
