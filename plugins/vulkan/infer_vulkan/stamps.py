"""Proof that submissions ran. Each ends by setting a word of its own in memory that the host sees.

MoltenVK can be configured to go on after Metal has aborted a command buffer, and then reports no error.
"""

from __future__ import annotations

import numpy as np
import vulkan as vk
from numpy.typing import NDArray

from infer_vulkan.api import NULL, Handle, check, create, ffi, lib
from infer_vulkan.commands import COMPUTE, HOST, TRANSFER, Barrier, create_command_buffer

STAMP_BYTES = 4096


class Stamps:
    """A command buffer for each submission since the last wait, recorded when first needed and then reused."""

    def __init__(self, device: Handle, family: int, buffer: Handle, mapped: NDArray[np.uint8]) -> None:
        """The words are the last `STAMP_BYTES` of the buffer, whose bytes are `mapped`."""
        self._device = device
        self._buffer = buffer
        self._offset = len(mapped) - STAMP_BYTES
        self._words = mapped[self._offset :].view(np.uint32)
        self._words[:] = 0
        self._pool = create("CommandPool", device, vk.VkCommandPoolCreateInfo(queueFamilyIndex=family))
        self._commands: list[Handle] = []
        self.submitted = 0
        """The submissions since the last `collect`. The queue adds each one."""

    @property
    def is_last(self) -> bool:
        return self.submitted == len(self._words) - 1

    def next(self) -> Handle:
        """The command buffer with which the next submission ends. It also shows the host all earlier transfers."""
        if self.submitted == len(self._commands):
            commands = create_command_buffer(self._device, self._pool)
            begin = vk.VkCommandBufferBeginInfo()
            check(lib.vkBeginCommandBuffer(commands, ffi.addressof(begin)))
            Barrier((COMPUTE, TRANSFER), TRANSFER).record(commands)
            lib.vkCmdFillBuffer(commands, self._buffer, self._offset + 4 * self.submitted, 4, 1)
            Barrier((TRANSFER,), HOST).record(commands)
            check(lib.vkEndCommandBuffer(commands))
            self._commands.append(commands)
        return self._commands[self.submitted]

    def collect(self) -> bool:
        """Whether every submission reached its end. Call it once the queue is idle."""
        words = self._words[: self.submitted]
        self.submitted = 0
        have_all_run = bool(words.all())
        words[:] = 0
        return have_all_run

    def close(self) -> None:
        lib.vkDestroyCommandPool(self._device, self._pool, NULL)
