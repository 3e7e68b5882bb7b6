"""Buffers and the memory behind them.

A device may allow only 4,096 allocations. So small buffers share blocks of 1/128 of the memory, and only those of at
least 1/16 of a block get an allocation of their own. A full device then takes little more than 2,048.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import vulkan as vk
from numpy.typing import NDArray

from infer.buffers import OutOfMemory
from infer_vulkan.adapter import Adapter
from infer_vulkan.api import NULL, Handle, VulkanError, check, create, ffi, lib
from infer_vulkan.ranges import FreeRanges

_USAGE = (
    vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)
_MAPPABLE = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
_CACHED = vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
_ORDINARY = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT | _MAPPABLE | _CACHED
_LARGEST_BLOCK = 2**30  # Every device allows an allocation of this size.


@dataclass(frozen=True, eq=False)
class _Block:
    memory: Handle
    heap: int
    free: FreeRanges
    shared: bool


class Heap:
    """Creates a device's buffers, and suballocates their memory from blocks."""

    def __init__(self, device: Handle, adapter: Adapter) -> None:
        self._device = device
        self._adapter = adapter
        self._sizes: dict[int, int] = {heap: adapter.memory.memoryHeaps[heap].size for heap in adapter.heaps}
        self._blocks: list[_Block] = []
        self._places: dict[Handle, tuple[_Block, int, int]] = {}
        self._staging = contextlib.ExitStack()

    def create_buffer(self, nbytes: int) -> Handle:
        buffer, needs = self._unbound_buffer(nbytes)
        try:
            block, offset = self._place(needs)
        except BaseException:
            lib.vkDestroyBuffer(self._device, buffer, NULL)
            raise
        self._places[buffer] = block, offset, needs.size
        try:
            check(lib.vkBindBufferMemory(self._device, buffer, block.memory, offset))
        except BaseException:
            self.destroy_buffer(buffer)
            raise
        return buffer

    def destroy_buffer(self, buffer: Handle) -> None:
        """Destroy a buffer that the queue has finished with."""
        block, offset, nbytes = self._places.pop(buffer)
        lib.vkDestroyBuffer(self._device, buffer, NULL)
        block.free.give_back(offset, nbytes)
        if block.free.unused:
            self._blocks.remove(block)
            lib.vkFreeMemory(self._device, block.memory, NULL)

    def create_staging(self, nbytes: int) -> tuple[Handle, NDArray[np.uint8]]:
        """A buffer that the host sees too, and its bytes. It lasts until the heap is closed."""
        buffer, needs = self._unbound_buffer(nbytes)
        self._staging.callback(lib.vkDestroyBuffer, self._device, buffer, NULL)
        mappable = {index: type for index, type in self._types(needs) if type.propertyFlags & _MAPPABLE == _MAPPABLE}
        # Reading memory that the host does not cache is some hundred times slower.
        memory = self._allocate(needs.size, max(mappable, key=lambda index: mappable[index].propertyFlags & _CACHED))
        self._staging.callback(lib.vkFreeMemory, self._device, memory, NULL)
        address = ffi.new("void **")
        check(lib.vkBindBufferMemory(self._device, buffer, memory, 0))
        check(lib.vkMapMemory(self._device, memory, 0, nbytes, 0, address))
        return buffer, np.frombuffer(ffi.buffer(address[0], nbytes), np.uint8)

    def close(self) -> None:
        for buffer in list(self._places):
            self.destroy_buffer(buffer)
        self._staging.close()

    def _unbound_buffer(self, nbytes: int) -> tuple[Handle, Any]:
        buffer = create("Buffer", self._device, vk.VkBufferCreateInfo(size=nbytes, usage=_USAGE))
        needs = ffi.new("VkMemoryRequirements *")
        lib.vkGetBufferMemoryRequirements(self._device, buffer, needs)
        return buffer, needs

    def _types(self, needs: Any) -> list[tuple[int, Any]]:
        """The memory types that suit a buffer, plainest first. They are the same for all buffers of one usage."""
        types = enumerate(self._adapter.memory.memoryTypes)
        return [(i, type) for i, type in types if needs.memoryTypeBits >> i & 1 and not type.propertyFlags & ~_ORDINARY]

    def _place(self, needs: Any) -> tuple[_Block, int]:
        block_size = min(sum(self._sizes.values()) // 128, _LARGEST_BLOCK)
        if needs.size < block_size // 16:
            for block in self._blocks:
                offset = block.free.take(needs.size, needs.alignment) if block.shared else None
                if offset is not None:
                    return block, offset
            with contextlib.suppress(OutOfMemory):  # There may be room for the buffer, though not for a whole block.
                return self._new_block(block_size, needs), 0
        return self._new_block(needs.size, needs), 0

    def _new_block(self, size: int, needs: Any) -> _Block:
        """Allocate a block in the first heap with room, and take its start for the buffer that has these needs."""
        types = {type.heapIndex: index for index, type in reversed(self._types(needs))}  # The plainest in each heap.
        heaps = [heap for heap in self._sizes if heap in types]
        if not heaps:
            raise VulkanError("the Vulkan device cannot hold buffers in its largest heap. Choose another backend.")
        for heap in heaps:
            # Some drivers never refuse, and page to the host's memory at a fraction of the speed.
            if size + sum(block.free.size for block in self._blocks if block.heap == heap) <= self._sizes[heap]:
                with contextlib.suppress(OutOfMemory):
                    block = _Block(self._allocate(size, types[heap]), heap, FreeRanges(size), shared=size > needs.size)
                    block.free.take(needs.size, needs.alignment)
                    self._blocks.append(block)
                    return block
        raise OutOfMemory("out of memory: the Vulkan device is full. Use a smaller model, context or prefill_chunk.")

    def _allocate(self, size: int, type: int) -> Handle:
        description = vk.VkMemoryAllocateInfo(allocationSize=size, memoryTypeIndex=type)
        memory = ffi.new("VkDeviceMemory *")
        check(lib.vkAllocateMemory(self._device, ffi.addressof(description), NULL, memory))
        return memory[0]
