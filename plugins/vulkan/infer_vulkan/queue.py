"""The one queue, and transfers through it.

Writes and copies gather in an open command buffer, which goes out with the next submission. Nothing waits but a read,
a free, or a write that finds the staging buffer full. Every command buffer starts with a barrier against all before it.
A wait has a deadline, and checks that every submission since the last one has left its stamp.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import vulkan as vk
from numpy.typing import NDArray

from infer.backend import DeviceLost
from infer.errors import InferError
from infer.gpu import Watchdog
from infer_vulkan.api import NULL, Handle, check, create, ffi, lib
from infer_vulkan.commands import COMPUTE, TRANSFER, Barrier, create_command_buffer
from infer_vulkan.stamps import Stamps

STAGING_BYTES = 16 << 20
_MOST_IN_FLIGHT = 32
_NO_TIMEOUT = 2**64 - 1


class Queue:
    """A device's compute queue, with the staging buffer that uploads and downloads pass through."""

    def __init__(
        self, device: Handle, family: int, staging: Handle, staged: NDArray[np.uint8], watchdog: Watchdog
    ) -> None:
        """The staging buffer has `STAGING_BYTES`, and then those of the stamps."""
        self.device = device
        self.family = family
        self._staging = staging
        self._staged = staged
        handle = ffi.new("VkQueue *")
        lib.vkGetDeviceQueue(device, family, 0, handle)
        self._handle = handle[0]
        flags = vk.VK_COMMAND_POOL_CREATE_TRANSIENT_BIT
        self._pool = create("CommandPool", device, vk.VkCommandPoolCreateInfo(flags=flags, queueFamilyIndex=family))
        self._fences = ffi.new("VkFence[]", [create("Fence", device, vk.VkFenceCreateInfo())])
        self._stamps = Stamps(device, family, staging, staged)
        self._watchdog = watchdog
        self._transfers: list[Handle] = []
        self._begun = 0  # How many of those have been used since the last wait.
        self._open: Handle | None = None
        self._cursor = 0  # Bytes of the staging buffer in use.
        self._error = 0
        self._loss: DeviceLost | None = None
        """Set when work is lost, though the driver has reported no error."""
        self._is_hung = False
        self.closed = False
        self.retired: deque[Callable[[], object]] = deque()
        """Functions to call after the next wait. Any thread may add to it, as the garbage collector does."""

        # Building a struct takes longer than the calls that use it, so a step builds none.
        self._once = vk.VkCommandBufferBeginInfo(flags=vk.VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT)
        self._batch = ffi.new("VkCommandBuffer[3]")
        self._submission = vk.VkSubmitInfo(commandBufferCount=3, pCommandBuffers=self._batch)
        self._before_transfer = Barrier((COMPUTE, TRANSFER), TRANSFER)

    def upload(self, data: NDArray[np.uint8], target: Handle, offset: int) -> None:
        for start in range(0, len(data), STAGING_BYTES):
            piece = data[start : start + STAGING_BYTES]
            place = self._stage(len(piece))
            self._staged[place : place + len(piece)] = piece
            self._copy(self._staging, place, target, offset + start, len(piece))

    def download(self, source: Handle, nbytes: int) -> NDArray[np.uint8]:
        data = np.empty(nbytes, np.uint8)
        for start in range(0, nbytes, STAGING_BYTES):
            piece = data[start : start + STAGING_BYTES]
            place = self._stage(len(piece))
            self._copy(source, start, self._staging, place, len(piece))
            self.wait()
            piece[:] = self._staged[place : place + len(piece)]
        return data

    def copy(self, source: Handle, target: Handle, nbytes: int) -> None:
        if nbytes:
            self._stage(0)
            self._copy(source, 0, target, 0, nbytes)

    def submit(self, recorded: Handle) -> None:
        """Submit the open transfers, and then a recorded command buffer."""
        self.check_usable()
        if self._stamps.is_last:
            self.wait()
        self._submit([recorded], NULL)

    def wait(self) -> None:
        self.check_usable()
        if self._open is not None or self._stamps.submitted:
            self._check(lib.vkResetFences(self.device, 1, self._fences))
            self._submit([], self._fences[0])
            self._wait_for_fence()
            if not self._stamps.collect():
                self._loss = self._watchdog.aborted()
                self.check_usable()
            self._check(lib.vkResetCommandPool(self.device, self._pool, 0))
            self._begun = 0
            self._cursor = 0
        while self.retired:
            self.retired.popleft()()

    def drain(self) -> bool:
        """Wait before closing, whatever has failed. Returns False if the device may still be running."""
        with suppress(InferError):
            self.wait()
        self.closed = True
        return not self._is_hung

    def close(self) -> None:
        self.closed = True
        lib.vkQueueWaitIdle(self._handle)  # It returns on a lost device too, whose work then counts as done.
        self._stamps.close()
        lib.vkDestroyFence(self.device, self._fences[0], NULL)
        lib.vkDestroyCommandPool(self.device, self._pool, NULL)

    def _submit(self, recorded: list[Handle], fence: Handle) -> None:
        batch = [*recorded, self._stamps.next()]
        transfers = self._open
        self._open = None
        if transfers is not None:
            self._check(lib.vkEndCommandBuffer(transfers))
            batch.insert(0, transfers)
        self._batch[0 : len(batch)] = batch
        self._submission.commandBufferCount = len(batch)
        self._check(lib.vkQueueSubmit(self._handle, 1, ffi.addressof(self._submission), fence))
        self._stamps.submitted += 1

    def _wait_for_fence(self) -> None:
        nanoseconds = int(min(1e9 * self._watchdog.timeout(self._stamps.submitted), _NO_TIMEOUT))
        result = lib.vkWaitForFences(self.device, 1, self._fences, True, nanoseconds)
        if result == vk.VK_TIMEOUT:
            self._is_hung = True
            self._loss = self._watchdog.timed_out(self._stamps.submitted)
            self.check_usable()
        self._check(result)

    def _stage(self, nbytes: int) -> int:
        """Open a command buffer if none is, and take bytes of the staging buffer."""
        self.check_usable()
        if self._cursor + nbytes > STAGING_BYTES or self._begun == _MOST_IN_FLIGHT:
            self.wait()
        if self._open is None:
            if self._begun == len(self._transfers):
                self._transfers.append(create_command_buffer(self.device, self._pool))
            commands = self._transfers[self._begun]
            self._begun += 1
            self._check(lib.vkBeginCommandBuffer(commands, ffi.addressof(self._once)))
            self._open = commands
        place = self._cursor
        self._cursor += nbytes + -nbytes % 256
        return place

    def _copy(self, source: Handle, source_offset: int, target: Handle, target_offset: int, nbytes: int) -> None:
        self._before_transfer.record(self._open)
        lib.vkCmdCopyBuffer(self._open, source, target, 1, [(source_offset, target_offset, nbytes)])

    def _check(self, result: int) -> None:
        """Once work has been lost, all that follows would be wrong, so the error stays."""
        self._error = result
        check(result)

    def check_usable(self) -> None:
        if self.closed:
            raise InferError("the Vulkan device is used after it was closed")
        if self._loss:
            raise DeviceLost(str(self._loss))
        check(self._error)
