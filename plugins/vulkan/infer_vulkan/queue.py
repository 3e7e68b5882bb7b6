"""The one queue, and transfers through it.

Writes and copies gather in an open command buffer, which goes out with the next submission. Nothing waits but a read,
a free, or a write that finds the staging buffer full. Every command buffer starts with a barrier against all before it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

import numpy as np
import vulkan as vk
from numpy.typing import NDArray

from infer.errors import InferError
from infer_vulkan.api import NULL, Handle, check, create, ffi, lib

STAGING_BYTES = 16 << 20
_MOST_IN_FLIGHT = 32

COMPUTE = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
TRANSFER = vk.VK_PIPELINE_STAGE_TRANSFER_BIT
_HOST = vk.VK_PIPELINE_STAGE_HOST_BIT
_WRITES = {COMPUTE: vk.VK_ACCESS_SHADER_WRITE_BIT, TRANSFER: vk.VK_ACCESS_TRANSFER_WRITE_BIT, _HOST: 0}
_READS = {
    COMPUTE: vk.VK_ACCESS_SHADER_READ_BIT,
    TRANSFER: vk.VK_ACCESS_TRANSFER_READ_BIT,
    _HOST: vk.VK_ACCESS_HOST_READ_BIT,
}


class Barrier:
    """A memory barrier: after it, the `later` stage waits for the `earlier` ones and sees all that they wrote."""

    def __init__(self, earlier: tuple[int, ...], later: int) -> None:
        self._stages = sum(earlier), later
        writes = sum(_WRITES[stage] for stage in earlier)
        self._memory = vk.VkMemoryBarrier(srcAccessMask=writes, dstAccessMask=_READS[later] | _WRITES[later])

    def record(self, commands: Handle) -> None:
        lib.vkCmdPipelineBarrier(commands, *self._stages, 0, 1, ffi.addressof(self._memory), 0, NULL, 0, NULL)


def create_command_buffer(device: Handle, pool: Handle) -> Handle:
    description = vk.VkCommandBufferAllocateInfo(commandPool=pool, commandBufferCount=1)
    commands = ffi.new("VkCommandBuffer *")
    check(lib.vkAllocateCommandBuffers(device, ffi.addressof(description), commands))
    return commands[0]


class Queue:
    """A device's compute queue, with the staging buffer that uploads and downloads pass through."""

    def __init__(self, device: Handle, family: int, staging: Handle, staged: NDArray[np.uint8]) -> None:
        self.device = device
        self.family = family
        self._staging = staging
        self._staged = staged
        handle = ffi.new("VkQueue *")
        lib.vkGetDeviceQueue(device, family, 0, handle)
        self._handle = handle[0]
        flags = vk.VK_COMMAND_POOL_CREATE_TRANSIENT_BIT
        self._pool = create("CommandPool", device, vk.VkCommandPoolCreateInfo(flags=flags, queueFamilyIndex=family))
        self._transfers: list[Handle] = []
        self._begun = 0  # How many of those have been used since the last wait.
        self._open: Handle | None = None
        self._cursor = 0  # Bytes of the staging buffer in use.
        self._busy = False
        self._error = 0
        self.closed = False
        self.retired: deque[Callable[[], object]] = deque()
        """Functions to call after the next wait. Any thread may add to it, as the garbage collector does."""

        # Building a struct takes longer than the calls that use it, so a step builds none.
        self._once = vk.VkCommandBufferBeginInfo(flags=vk.VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT)
        self._batch = ffi.new("VkCommandBuffer[2]")
        self._submission = vk.VkSubmitInfo(commandBufferCount=2, pCommandBuffers=self._batch)
        self._before_transfer = Barrier((COMPUTE, TRANSFER), TRANSFER)
        self._before_host = Barrier((TRANSFER,), _HOST)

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
            self._before_host.record(self._open)
            self.wait()
            piece[:] = self._staged[place : place + len(piece)]
        return data

    def copy(self, source: Handle, target: Handle, nbytes: int) -> None:
        if nbytes:
            self._stage(0)
            self._copy(source, 0, target, 0, nbytes)

    def submit(self, *recorded: Handle) -> None:
        """Submit the open transfers, and then a recorded command buffer if one is given."""
        self.check_usable()
        transfers = self._open
        self._open = None
        if transfers is not None:
            self._check(lib.vkEndCommandBuffer(transfers))
            recorded = (transfers, *recorded)
        if recorded:
            self._busy = True
            self._batch[0 : len(recorded)] = recorded
            self._submission.commandBufferCount = len(recorded)
            self._check(lib.vkQueueSubmit(self._handle, 1, ffi.addressof(self._submission), NULL))

    def wait(self) -> None:
        self.submit()
        if self._busy:
            self._check(lib.vkQueueWaitIdle(self._handle))
            self._check(lib.vkResetCommandPool(self.device, self._pool, 0))
            self._busy = False
            self._begun = 0
            self._cursor = 0
        while self.retired:
            self.retired.popleft()()

    def close(self) -> None:
        self.closed = True
        lib.vkQueueWaitIdle(self._handle)  # It returns on a lost device too, whose work then counts as done.
        lib.vkDestroyCommandPool(self.device, self._pool, NULL)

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
        check(self._error)
