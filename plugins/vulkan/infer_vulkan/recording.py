"""Dispatches in a command buffer that is recorded once, and submitted at every step."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextlib import ExitStack

import vulkan as vk

from infer.gpu import Dispatch
from infer_vulkan.api import NULL, Handle, check, create, ffi, lib
from infer_vulkan.commands import COMPUTE, TRANSFER, Barrier, create_command_buffer
from infer_vulkan.queue import Queue

_BIND_POINT = vk.VK_PIPELINE_BIND_POINT_COMPUTE
_STORAGE_BUFFER = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
_WHOLE_SIZE = 2**64 - 1


class Recording:
    """A command buffer of dispatches. Calling it submits them."""

    def __init__(self, queue: Queue, dispatches: Sequence[Dispatch], cleanup: ExitStack) -> None:
        """What it holds goes on `cleanup`, which is called once it has been dropped and the queue has drained."""
        self._queue = queue
        device = queue.device
        pool = create("CommandPool", device, vk.VkCommandPoolCreateInfo(queueFamilyIndex=queue.family))
        cleanup.callback(lib.vkDestroyCommandPool, device, pool, NULL)
        weakref.finalize(self, queue.retired.append, cleanup.close)
        self._commands = commands = create_command_buffer(device, pool)
        begin = vk.VkCommandBufferBeginInfo(flags=vk.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT)
        sets = _descriptor_sets(device, dispatches, cleanup) if dispatches else []
        check(lib.vkBeginCommandBuffer(commands, ffi.addressof(begin)))
        Barrier((COMPUTE, TRANSFER), COMPUTE).record(commands)
        between = Barrier((COMPUTE,), COMPUTE)
        for dispatch, set, waits in zip(dispatches, sets, must_wait(dispatches), strict=True):
            if waits:
                between.record(commands)
            lib.vkCmdBindPipeline(commands, _BIND_POINT, dispatch.pipeline.handle)
            lib.vkCmdBindDescriptorSets(commands, _BIND_POINT, dispatch.pipeline.layout.pipeline, 0, 1, [set], 0, NULL)
            lib.vkCmdDispatch(commands, *dispatch.groups)
        check(lib.vkEndCommandBuffer(commands))

    def __call__(self) -> None:
        self._queue.submit(self._commands)


def must_wait(dispatches: Sequence[Dispatch]) -> list[bool]:
    """Whether each needs a barrier before it. Those that write nothing that another one touches may overlap."""
    waits: list[bool] = []
    touched: set[object] = set()
    written: set[object] = set()
    for dispatch in dispatches:
        writes = {memory for memory, writes in zip(dispatch.memories, dispatch.pipeline.writes, strict=True) if writes}
        waits.append(not (written.isdisjoint(dispatch.memories) and touched.isdisjoint(writes)))
        if waits[-1]:
            touched.clear()
            written.clear()
        touched.update(dispatch.memories)
        written.update(writes)
    return waits


def _descriptor_sets(device: Handle, dispatches: Sequence[Dispatch], cleanup: ExitStack) -> list[Handle]:
    bound = [(n, binding, memory) for n, each in enumerate(dispatches) for binding, memory in enumerate(each.memories)]
    sizes = vk.VkDescriptorPoolCreateInfo(maxSets=len(dispatches), pPoolSizes=[(_STORAGE_BUFFER, max(len(bound), 1))])
    pool = create("DescriptorPool", device, sizes)
    cleanup.callback(lib.vkDestroyDescriptorPool, device, pool, NULL)
    layouts = [dispatch.pipeline.layout.set for dispatch in dispatches]
    description = vk.VkDescriptorSetAllocateInfo(descriptorPool=pool, pSetLayouts=layouts)
    sets = ffi.new("VkDescriptorSet[]", len(dispatches))
    check(lib.vkAllocateDescriptorSets(device, ffi.addressof(description), sets))
    buffers = ffi.new("VkDescriptorBufferInfo[]", [(memory.buffer(), 0, _WHOLE_SIZE) for _, _, memory in bound])
    one = vk.VkWriteDescriptorSet(descriptorCount=1, descriptorType=_STORAGE_BUFFER)
    writes = ffi.new("VkWriteDescriptorSet[]", [one] * len(bound))
    for index, (write, (n, binding, _)) in enumerate(zip(writes, bound, strict=True)):
        write.dstSet = sets[n]
        write.dstBinding = binding
        write.pBufferInfo = buffers + index
    lib.vkUpdateDescriptorSets(device, len(bound), writes, 0, NULL)
    return list(sets)
