"""Command buffers, and the barriers that go in them."""

from __future__ import annotations

import vulkan as vk

from infer_vulkan.api import NULL, Handle, check, ffi, lib

COMPUTE = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
TRANSFER = vk.VK_PIPELINE_STAGE_TRANSFER_BIT
HOST = vk.VK_PIPELINE_STAGE_HOST_BIT
_WRITES = {COMPUTE: vk.VK_ACCESS_SHADER_WRITE_BIT, TRANSFER: vk.VK_ACCESS_TRANSFER_WRITE_BIT, HOST: 0}
_READS = {
    COMPUTE: vk.VK_ACCESS_SHADER_READ_BIT,
    TRANSFER: vk.VK_ACCESS_TRANSFER_READ_BIT,
    HOST: vk.VK_ACCESS_HOST_READ_BIT,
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
