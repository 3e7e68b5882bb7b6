"""Physical devices: what each offers, and a logical device with just the features that are wanted of it."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import vulkan as vk

from infer.backend import DeviceInfo, Limits
from infer.forking import in_this_process
from infer.gpu import LARGEST_BINDING, WATCHDOG_WORK, Feature
from infer.host import memory_size
from infer_vulkan.api import NULL, Handle, chain, check, create, ffi, lib, listed, text
from infer_vulkan.vendors import Claims, best_tile

V1_1, V1_2, V1_3 = (1 << 22 | minor << 12 for minor in (1, 2, 3))

_SIZE_CONTROL = "VK_EXT_subgroup_size_control"
_COOPERATIVE_MATRIX = "VK_KHR_cooperative_matrix"
_DOT = "VK_KHR_shader_integer_dot_product"
_FLOAT16 = "VK_KHR_shader_float16_int8"
_MEMORY_MODEL = "VK_KHR_vulkan_memory_model"
_DRIVER = "VK_KHR_driver_properties"
_PORTABILITY_LIST = "VK_KHR_portability_enumeration"
_PORTABILITY_SUBSET = "VK_KHR_portability_subset"
_BUFFER_SIZE = "VK_KHR_maintenance4"
_CORE_SINCE = {_SIZE_CONTROL: V1_3, _DOT: V1_3, _BUFFER_SIZE: V1_3, _FLOAT16: V1_2, _MEMORY_MODEL: V1_2, _DRIVER: V1_2}
_SWITCHES = {  # Each extension's struct of features, and those in it that must be on.
    _SIZE_CONTROL: (vk.VkPhysicalDeviceSubgroupSizeControlFeatures, ("subgroupSizeControl", "computeFullSubgroups")),
    _DOT: (vk.VkPhysicalDeviceShaderIntegerDotProductFeatures, ("shaderIntegerDotProduct",)),
    _FLOAT16: (vk.VkPhysicalDeviceShaderFloat16Int8Features, ("shaderFloat16",)),
    _MEMORY_MODEL: (vk.VkPhysicalDeviceVulkanMemoryModelFeatures, ("vulkanMemoryModel",)),
    _COOPERATIVE_MATRIX: (vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR, ("cooperativeMatrix",)),
}
_NEEDS = {
    Feature.SUBGROUPS: {_SIZE_CONTROL},
    Feature.INT8_DOT: {_DOT},
    Feature.F16: {_FLOAT16},
    Feature.MATRIX: {_COOPERATIVE_MATRIX, _MEMORY_MODEL, _FLOAT16, _SIZE_CONTROL},
}
_SUBGROUP_OPERATIONS = (
    vk.VK_SUBGROUP_FEATURE_BASIC_BIT | vk.VK_SUBGROUP_FEATURE_ARITHMETIC_BIT | vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT
)
_AMD = 0x1002
_COMPUTE = vk.VK_SHADER_STAGE_COMPUTE_BIT


class Instance:
    """A Vulkan instance. Drivers keep threads for it until it is closed, or until none of its adapters is left."""

    def __init__(self) -> None:
        # MoltenVK's devices are listed only for those who ask for drivers that do not conform in full.
        portable = _PORTABILITY_LIST in _extensions(lib.vkEnumerateInstanceExtensionProperties)
        description = vk.VkInstanceCreateInfo(
            flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if portable else 0,
            pApplicationInfo=vk.VkApplicationInfo(pApplicationName="infer", apiVersion=V1_3),
            ppEnabledExtensionNames=[_PORTABILITY_LIST] if portable else [],
        )
        handle = ffi.new("VkInstance *")
        check(lib.vkCreateInstance(ffi.addressof(description), NULL, handle))
        self.handle = handle[0]
        self.close = weakref.finalize(self, in_this_process(lib.vkDestroyInstance), self.handle, NULL)

    def adapters(self) -> list[Adapter]:
        """The physical devices that have Vulkan 1.1 and a queue for compute."""
        handles = listed(lib.vkEnumeratePhysicalDevices, "VkPhysicalDevice", self.handle)
        adapters = [Adapter(self, handle) for handle in handles]
        return [adapter for adapter in adapters if adapter.properties.apiVersion >= V1_1 and adapter.queue_families]


class Adapter:
    """A physical device, which can be described without being opened."""

    def __init__(self, instance: Instance, handle: Handle) -> None:
        self._instance = instance
        self._handle = handle
        self.properties = ffi.new("VkPhysicalDeviceProperties *")
        lib.vkGetPhysicalDeviceProperties(handle, self.properties)
        self.name = text(self.properties.deviceName)
        self.memory = ffi.new("VkPhysicalDeviceMemoryProperties *")
        lib.vkGetPhysicalDeviceMemoryProperties(handle, self.memory)
        self._extensions = _extensions(lib.vkEnumerateDeviceExtensionProperties, handle)
        families = listed(lib.vkGetPhysicalDeviceQueueFamilyProperties, "VkQueueFamilyProperties", handle)
        self.queue_families = sorted(
            (index for index, family in enumerate(families) if family.queueFlags & vk.VK_QUEUE_COMPUTE_BIT),
            key=lambda index: families[index].queueFlags & vk.VK_QUEUE_GRAPHICS_BIT,
        )
        """The queue families that can compute. First come any that the desktop does not draw with."""

    @property
    def heaps(self) -> list[int]:
        """The heaps that buffers go in, in order. An integrated GPU may mark only a part of its memory as local."""
        heaps = self.memory.memoryHeaps
        by_size = sorted(range(self.memory.memoryHeapCount), key=lambda index: -heaps[index].size)
        local = [index for index in by_size if heaps[index].flags & vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT]
        if self.properties.deviceType != vk.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU:
            return local[:1]
        if self.properties.vendorID != _AMD:  # Another maker's heaps may be views of the same memory.
            return by_size[:1]
        return local[:1] + [index for index in by_size if index not in local][:1]

    @property
    def claims(self) -> Claims:
        def stated(extension: str, struct: Any) -> Any:
            return self._query(struct) if self._has(extension) else struct

        dot = stated(_DOT, vk.VkPhysicalDeviceShaderIntegerDotProductProperties())
        return Claims(
            self.properties.vendorID,
            stated(_DRIVER, vk.VkPhysicalDeviceDriverProperties()).driverID,
            is_discrete=self.properties.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU,
            is_integrated=self.properties.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU,
            min_subgroup=stated(_SIZE_CONTROL, vk.VkPhysicalDeviceSubgroupSizeControlProperties()).minSubgroupSize,
            accelerates_dot=bool(dot.integerDotProduct4x8BitPackedSignedAccelerated),
            accelerates_mixed_dot=bool(dot.integerDotProduct4x8BitPackedMixedSignednessAccelerated),
        )

    @property
    def identity(self) -> str:
        """A cache key of all that compiled code depends on."""
        device = self.properties
        uuid = bytes(device.pipelineCacheUUID).hex()
        return f"{self.name} {device.vendorID} {device.deviceID} {device.driverVersion} {uuid}"

    @property
    def sets_subgroup_size(self) -> bool:
        sizes = self._query(vk.VkPhysicalDeviceSubgroupSizeControlProperties())
        return bool(sizes.requiredSubgroupSizeStages & _COMPUTE)

    def describe(self, id: str) -> DeviceInfo:
        limits = self.properties.limits
        software = self.properties.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_CPU
        working = {extension for extension in _SWITCHES if self._works(extension)}
        features = {feature for feature, needs in _NEEDS.items() if needs <= working}
        claims = self.claims
        if not software:
            features -= claims.slow_features
        workgroup = min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0])
        subgroup, most_subgroups = self._subgroups(software) if Feature.SUBGROUPS in features else (0, 0)
        # lavapipe lists its matrices for subgroups of 16 too, and then crashes on them.
        tile = self._tile() if Feature.MATRIX in features and (subgroup == 8 if software else subgroup) else None
        if not subgroup:
            features.discard(Feature.SUBGROUPS)
        if not tile:
            features.discard(Feature.MATRIX)
        bindings = min(
            limits.maxPerStageDescriptorStorageBuffers,
            limits.maxDescriptorSetStorageBuffers,
            limits.maxPerStageResources,
        )
        return DeviceInfo(
            "vulkan",
            id,
            self.name,
            "software" if software else "gpu",
            frozenset(features),
            self._usable_memory(),
            claims.priority,
            self._driver(),
            Limits(
                binding=min(limits.maxStorageBufferRange, self._largest_buffer(), LARGEST_BINDING) // 256 * 256,
                bindings=bindings - 1 if software else bindings,  # One may go to the `LoopAlarm`.
                groups=min(limits.maxComputeWorkGroupCount),
                workgroup=min(workgroup, subgroup * most_subgroups) if subgroup else workgroup,
                shared=limits.maxComputeSharedMemorySize,
                work=Limits.work if software else WATCHDOG_WORK,
            ),
            subgroup,
            tile,
            cores=self._cores(),
            is_integrated=claims.is_integrated,
        )

    def free_memory(self) -> int | None:
        """What the system would still let this process have of the heaps, if the driver tells."""
        if not self._has("VK_EXT_memory_budget"):
            return None
        head = vk.VkPhysicalDeviceMemoryProperties2()
        budget = vk.VkPhysicalDeviceMemoryBudgetPropertiesEXT()
        lib.vkGetPhysicalDeviceMemoryProperties2(self._handle, chain(head, [budget]))
        return sum(max(int(budget.heapBudget[heap] - budget.heapUsage[heap]), 0) for heap in self.heaps)

    def keep_instance(self) -> None:
        """Never destroy the instance, because a device of it cannot be."""
        self._instance.close.detach()

    def create_device(self, features: Iterable[str]) -> Handle:
        """A logical device, with one queue of the first family."""
        wanted = {extension for feature in features for extension in _NEEDS.get(feature, ())}
        switches = [struct(**dict.fromkeys(names, 1)) for name, (struct, names) in _SWITCHES.items() if name in wanted]
        queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=self.queue_families[0], queueCount=1, pQueuePriorities=[1])
        extensions = sorted((wanted | {_PORTABILITY_SUBSET}) & self._extensions)
        description = vk.VkDeviceCreateInfo(pQueueCreateInfos=[queue], ppEnabledExtensionNames=extensions)
        chain(description, switches)
        return create("Device", self._handle, description)

    def _has(self, extension: str) -> bool:
        return extension in self._extensions or self.properties.apiVersion >= _CORE_SINCE.get(extension, 2**32)

    def _works(self, extension: str) -> bool:
        if not self._has(extension):
            return False
        struct, names = _SWITCHES[extension]
        head = vk.VkPhysicalDeviceFeatures2()
        switches = struct()
        lib.vkGetPhysicalDeviceFeatures2(self._handle, chain(head, [switches]))
        return all(getattr(switches, name) for name in names)

    def _query(self, struct: Any) -> Any:
        head = vk.VkPhysicalDeviceProperties2()
        lib.vkGetPhysicalDeviceProperties2(self._handle, chain(head, [struct]))
        return struct

    def _usable_memory(self) -> int:
        """MoltenVK lists all of a Mac's memory. Metal aborts work that outgrows a working set of about two thirds."""
        size = sum(int(self.memory.memoryHeaps[heap].size) for heap in self.heaps)
        claims = self.claims
        total = memory_size() if claims.is_on_metal and claims.is_integrated else None
        return min(size, total * 2 // 3) if total else size

    def _cores(self) -> int:
        if self._has("VK_NV_shader_sm_builtins"):
            return int(self._query(vk.VkPhysicalDeviceShaderSMBuiltinsPropertiesNV()).shaderSMCount)
        if self._has("VK_AMD_shader_core_properties2"):
            return int(self._query(vk.VkPhysicalDeviceShaderCoreProperties2AMD()).activeComputeUnitCount)
        if self._has("VK_AMD_shader_core_properties"):
            core = self._query(vk.VkPhysicalDeviceShaderCorePropertiesAMD())
            return int(core.shaderEngineCount * core.shaderArraysPerEngineCount * core.computeUnitsPerShaderArray)
        return 0

    def _largest_buffer(self) -> int:
        sizes = [self._query(vk.VkPhysicalDeviceMaintenance3Properties()).maxMemoryAllocationSize]
        if self._has(_BUFFER_SIZE):
            sizes.append(self._query(vk.VkPhysicalDeviceMaintenance4Properties()).maxBufferSize)
        return int(min(sizes))

    def _driver(self) -> str:
        if not self._has(_DRIVER):
            return f"version {self.properties.driverVersion:#x}"
        driver = self._query(vk.VkPhysicalDeviceDriverProperties())
        return f"{text(driver.driverName)} {text(driver.driverInfo)}".strip()

    def _subgroups(self, software: bool) -> tuple[int, int]:
        """The size that subgroups can be held to, or 0; and how many a workgroup may have."""
        support = self._query(vk.VkPhysicalDeviceSubgroupProperties())
        sizes = self._query(vk.VkPhysicalDeviceSubgroupSizeControlProperties())
        # Where there is a choice, 16 on Intel and 32 on AMD leave each lane the most registers that it can use.
        size = min(max(sizes.minSubgroupSize, 16), sizes.maxSubgroupSize)
        usable = (
            support.supportedStages & _COMPUTE
            and support.supportedOperations & _SUBGROUP_OPERATIONS == _SUBGROUP_OPERATIONS
            and (self.sets_subgroup_size or sizes.minSubgroupSize == sizes.maxSubgroupSize)
            and not (software and size > 16)  # lavapipe can be told to be wider, and then sums wrongly.
        )
        return (size, sizes.maxComputeWorkgroupSubgroups) if usable else (0, 0)

    def _tile(self) -> tuple[int, int, int] | None:
        """The best of the listed shapes that multiply halves into floats, if the kernels take any."""
        name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
        function = ffi.cast(f"PFN_{name}", lib.vkGetInstanceProcAddr(self._instance.handle, name.encode()))
        stages = self._query(vk.VkPhysicalDeviceCooperativeMatrixPropertiesKHR()).cooperativeMatrixSupportedStages
        if function == NULL or not stages & _COMPUTE:
            return None
        blank = vk.VkCooperativeMatrixPropertiesKHR()
        shapes = [
            (each.MSize, each.NSize, each.KSize)
            for each in listed(function, "VkCooperativeMatrixPropertiesKHR", self._handle, blank=blank)
            if each.AType == each.BType == vk.VK_COMPONENT_TYPE_FLOAT16_KHR
            and each.CType == each.ResultType == vk.VK_COMPONENT_TYPE_FLOAT32_KHR
            and each.scope == vk.VK_SCOPE_SUBGROUP_KHR
            and not each.saturatingAccumulation
        ]
        return best_tile(shapes)


def _extensions(function: Any, *device: Handle) -> set[str]:
    return {text(each.extensionName) for each in listed(function, "VkExtensionProperties", *device, NULL)}
