"""Compute pipelines, each with an entry in the disk cache."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import vulkan as vk

from infer.cache import cached_file, fingerprint
from infer.errors import InferError
from infer.host import core_count
from infer.lang import Kernel
from infer_vulkan.adapter import Adapter
from infer_vulkan.api import NULL, Handle, VulkanError, check, create, ffi, lib
from infer_vulkan.dialect import uses_subgroups

_REQUIRE_FULL_SUBGROUPS = 0x2  # A flag of a shader stage, which the package leaves out.


@dataclass(frozen=True)
class Layout:
    """The descriptor set layout and pipeline layout for kernels that take some number of storage buffers."""

    set: Handle
    pipeline: Handle


@dataclass(frozen=True)
class Pipeline:
    """A compiled kernel."""

    handle: Handle
    layout: Layout
    writes: tuple[bool, ...]
    """Whether the kernel writes to each of its bindings."""


class Pipelines:
    """Compiles a device's pipelines on several threads, and owns them until it is closed."""

    def __init__(self, device: Handle, adapter: Adapter) -> None:
        self._device = device
        self._adapter = adapter
        self._layouts: dict[int, Layout] = {}
        self._cleanup = ExitStack()

    def compile(self, kernels: Sequence[tuple[Kernel, bytes]]) -> list[Pipeline]:
        jobs = [(kernel, code, self._layout(len(kernel.parameters))) for kernel, code in kernels]
        with ThreadPoolExecutor(core_count()) as threads:
            return list(threads.map(lambda job: self._pipeline(*job), jobs))  # A fault or Ctrl-C cancels the rest.

    def close(self) -> None:
        self._cleanup.close()

    def _create(self, kind: str, description: object, cleanup: ExitStack) -> Handle:
        handle = create(kind, self._device, description)
        cleanup.callback(getattr(lib, f"vkDestroy{kind}"), self._device, handle, NULL)
        return handle

    def _layout(self, count: int) -> Layout:
        if count not in self._layouts:
            bindings = [
                (i, vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1, vk.VK_SHADER_STAGE_COMPUTE_BIT) for i in range(count)
            ]
            set = self._create(
                "DescriptorSetLayout", vk.VkDescriptorSetLayoutCreateInfo(pBindings=bindings), self._cleanup
            )
            pipeline = self._create("PipelineLayout", vk.VkPipelineLayoutCreateInfo(pSetLayouts=[set]), self._cleanup)
            self._layouts[count] = Layout(set, pipeline)
        return self._layouts[count]

    def _pipeline(self, kernel: Kernel, code: bytes, layout: Layout) -> Pipeline:
        subgroup = kernel.subgroup if uses_subgroups(kernel) else 0
        handles = []

        def build(path: Path) -> None:
            with ExitStack() as scratch:
                cache = self._cache(b"", scratch)
                handles.append(self._build(code, layout, subgroup, cache))
                path.write_bytes(self._contents(cache))

        try:
            key = fingerprint(self._adapter.identity, code, str(subgroup))
            entry = cached_file("vulkan", key, build, "Compiling kernels")
            if not handles:
                with ExitStack() as scratch:
                    handles.append(self._build(code, layout, subgroup, self._cache(entry.read_bytes(), scratch)))
        except VulkanError as error:
            raise InferError(
                f"cannot compile the kernel {kernel.name}: {error}. Update the driver, or choose another backend."
            ) from None
        return Pipeline(handles[0], layout, tuple(memory.writable for memory in kernel.parameters))

    def _cache(self, contents: bytes, cleanup: ExitStack) -> Handle:
        data = ffi.from_buffer(contents) if contents else None
        description = vk.VkPipelineCacheCreateInfo(initialDataSize=len(contents), pInitialData=data)
        return self._create("PipelineCache", description, cleanup)

    def _contents(self, cache: Handle) -> bytes:
        size = ffi.new("size_t *")
        check(lib.vkGetPipelineCacheData(self._device, cache, size, NULL))
        data = ffi.new("char[]", size[0])
        check(lib.vkGetPipelineCacheData(self._device, cache, size, data))
        return bytes(ffi.buffer(data, size[0]))

    def _build(self, code: bytes, layout: Layout, subgroup: int, cache: Handle) -> Handle:
        with ExitStack() as scratch:
            module = self._create("ShaderModule", vk.VkShaderModuleCreateInfo(codeSize=len(code), pCode=code), scratch)
            size = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=subgroup)
            stage = vk.VkPipelineShaderStageCreateInfo(
                pNext=size if subgroup and self._adapter.sets_subgroup_size else None,
                flags=_REQUIRE_FULL_SUBGROUPS if subgroup else 0,
                stage=vk.VK_SHADER_STAGE_COMPUTE_BIT,
                module=module,
                pName="main",
            )
            description = vk.VkComputePipelineCreateInfo(stage=stage, layout=layout.pipeline)
            handle = ffi.new("VkPipeline *")
            check(lib.vkCreateComputePipelines(self._device, cache, 1, ffi.addressof(description), NULL, handle))
        self._cleanup.callback(lib.vkDestroyPipeline, self._device, handle[0], NULL)
        return handle[0]
