"""How much memory a GPU is planned with, and which heaps hold its buffers, on drivers that describe it oddly."""

from contextlib import ExitStack, closing

import numpy as np
import pytest

from devices import require
from infer.host import memory_size
from infer_vulkan.backend import find_adapters
from infer_vulkan.vendors import Claims

MIB = 1 << 20
AMD, INTEL, APPLE = 0x1002, 0x8086, 0x106B
INTEGRATED, DISCRETE = 1, 2
LOCAL = 1
MOLTEN_VK = 14


@pytest.fixture
def adapter():
    info = require("vulkan")
    if info.kind != "software":
        pytest.skip("only a software driver's memory can be described anew")
    with ExitStack() as cleanup:
        yield find_adapters(cleanup)[int(info.id)]


def describe_as(adapter, vendor, kind, heaps):
    """`heaps` has the size and the flags of each. Each gets one memory type, which is the driver's own but for that."""
    adapter.properties.vendorID = vendor
    adapter.properties.deviceType = kind
    memory = adapter.memory
    memory.memoryHeapCount = memory.memoryTypeCount = len(heaps)
    for index, (size, flags) in enumerate(heaps):
        memory.memoryHeaps[index] = {"size": size, "flags": flags}
        memory.memoryTypes[index] = {"propertyFlags": memory.memoryTypes[0].propertyFlags, "heapIndex": index}
    return adapter.describe("0")


@pytest.mark.parametrize(
    ("vendor", "kind", "heaps", "usable"),
    [
        (AMD, INTEGRATED, [(4096, 0), (8192, LOCAL)], 12288),
        (AMD, INTEGRATED, [(256, LOCAL), (7936, 0), (256, LOCAL)], 8192),
        (AMD, DISCRETE, [(8192, LOCAL), (16384, 0), (256, LOCAL)], 8192),
        (INTEL, INTEGRATED, [(128, LOCAL), (8192, 0)], 8192),
    ],
    ids=["RADV's APU", "an APU with a small carve-out", "a card", "another maker's"],
)
def test_the_memory_is_that_of_every_heap_that_is_used(adapter, vendor, kind, heaps, usable):
    info = describe_as(adapter, vendor, kind, [(size * MIB, flags) for size, flags in heaps])
    assert (info.memory, info.is_integrated) == (usable * MIB, kind == INTEGRATED)


def test_an_apu_fills_its_local_heap_and_then_the_other(adapter, monkeypatch):
    from infer_vulkan.driver import VulkanDriver
    from infer_vulkan.heap import Heap

    def allocate(heap, size, type):
        if size == 4 * MIB:
            types.append(type)
        return real_allocate(heap, size, 0)  # The software driver has only one type.

    def unbound_buffer(heap, nbytes):
        buffer, needs = real_unbound_buffer(heap, nbytes)
        needs.memoryTypeBits = 0b11
        return buffer, needs

    types = []
    real_allocate = Heap._allocate
    real_unbound_buffer = Heap._unbound_buffer
    monkeypatch.setattr(Heap, "_allocate", allocate)
    monkeypatch.setattr(Heap, "_unbound_buffer", unbound_buffer)
    info = describe_as(adapter, AMD, INTEGRATED, [(9 * MIB, 0), (18 * MIB, LOCAL)])
    with closing(VulkanDriver(adapter, info)) as driver:
        buffers = [driver.allocate(4 * MIB) for _ in range(6)]
        assert types == [1, 1, 1, 1, 0, 0]
        with pytest.raises(MemoryError):
            driver.allocate(4 * MIB)
        buffers[-1].write(np.int32([7]))
        assert buffers[-1].read(4).view(np.int32)[0] == 7
        buffers[0].free()
        driver.allocate(4 * MIB)
        assert types[-1] == 1


def test_an_apus_free_memory_is_that_of_both_heaps(adapter, monkeypatch):
    from infer_vulkan.api import ffi

    class Library:
        def vkGetPhysicalDeviceMemoryProperties2(self, _, head):
            budget = ffi.cast("VkPhysicalDeviceMemoryBudgetPropertiesEXT *", head.pNext)
            budget.heapBudget[0:2] = 400, 800
            budget.heapUsage[0:2] = 10, 20

    describe_as(adapter, AMD, INTEGRATED, [(4096, 0), (8192, LOCAL)])
    adapter._extensions.add("VK_EXT_memory_budget")
    with monkeypatch.context() as patch:
        patch.setattr("infer_vulkan.adapter.lib", Library())
        assert adapter.free_memory() == 1170


def test_moltenvk_is_planned_within_metals_working_set(adapter, monkeypatch):
    monkeypatch.setattr(type(adapter), "claims", Claims(APPLE, MOLTEN_VK, is_integrated=True))
    assert describe_as(adapter, APPLE, INTEGRATED, [(memory_size(), LOCAL)]).memory == memory_size() * 2 // 3


def test_webgpu_on_metal_is_planned_within_its_working_set():
    from infer_webgpu.adapters import adapters
    from infer_webgpu.library import Instance

    class OnAMac:
        def __getattr__(self, name):
            return getattr(library, name)

        def wgpuAdapterGetInfo(self, adapter, about):
            library.wgpuAdapterGetInfo(adapter, about)
            about.backendType = library.WGPUBackendType_Metal
            about.adapterType = library.WGPUAdapterType_IntegratedGPU

    require("webgpu")
    with closing(Instance()) as instance:
        library = instance.lib
        instance.lib = OnAMac()
        info = adapters(instance)[0][0]
    assert (info.memory, info.is_integrated) == (memory_size() * 2 // 3, True)


@pytest.mark.parametrize(
    ("extension", "fields", "cores"),
    [
        ("VK_NV_shader_sm_builtins", {"shaderSMCount": 132}, 132),
        ("VK_AMD_shader_core_properties2", {"activeComputeUnitCount": 84}, 84),
        (
            "VK_AMD_shader_core_properties",
            {"shaderEngineCount": 6, "shaderArraysPerEngineCount": 2, "computeUnitsPerShaderArray": 8},
            96,
        ),
        ("VK_KHR_nothing", {}, 0),
    ],
)
def test_cores_come_from_the_makers_extension(adapter, monkeypatch, extension, fields, cores):
    def query(struct):
        if not (fields and all(hasattr(struct, name) for name in fields)):
            return real_query(struct)
        for name, value in fields.items():
            setattr(struct, name, value)
        return struct

    real_query = adapter._query
    adapter._extensions.add(extension)
    monkeypatch.setattr(adapter, "_query", query)
    assert adapter.describe("0").cores == cores
