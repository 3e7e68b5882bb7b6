"""Vulkan as a backend: a device for each physical one that the loader lists."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

from infer.backend import Device, DeviceInfo, Unavailable
from infer.errors import InferError

if TYPE_CHECKING:
    from infer.settings import Settings
    from infer_vulkan.adapter import Adapter

_GET_A_DRIVER = "Install the GPU's Vulkan driver (mesa-vulkan-drivers or the vendor's on Linux, MoltenVK on macOS)."


class VulkanBackend:
    name = "vulkan"

    @cached_property
    def adapters(self) -> list[Adapter]:
        try:
            import vulkan
        except ImportError:
            raise Unavailable("the vulkan package is missing. Run: pip install 'infer-framework[vulkan]'") from None
        except OSError:
            raise Unavailable(f"there is no Vulkan loader (libvulkan). {_GET_A_DRIVER}") from None
        if not hasattr(vulkan.lib, "vkEnumerateInstanceVersion"):
            raise Unavailable(f"the Vulkan loader is older than version 1.1. {_GET_A_DRIVER}")
        from infer_vulkan.adapter import Instance

        try:
            adapters = Instance().adapters()
        except InferError as error:
            raise Unavailable(f"Vulkan has no working driver: {error}. {_GET_A_DRIVER}") from None
        if not adapters:
            raise Unavailable(f"no device has Vulkan 1.1 and a queue for compute. {_GET_A_DRIVER}")
        return adapters

    def devices(self) -> list[DeviceInfo]:
        return [adapter.describe(str(index)) for index, adapter in enumerate(self.adapters)]

    def open(self, device: DeviceInfo, settings: Settings) -> Device:
        adapter = self.adapters[int(device.id)]
        from infer.gpu import GpuDevice
        from infer_vulkan.driver import VulkanDriver

        return GpuDevice(device, VulkanDriver(adapter, device), settings)
