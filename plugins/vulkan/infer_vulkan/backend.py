"""Vulkan as a backend: a device for each physical one that the loader lists."""

from __future__ import annotations

from contextlib import ExitStack, closing
from importlib.util import find_spec
from typing import TYPE_CHECKING

from infer.backend import Advice, Device, DeviceInfo, InstalledGpu, Unavailable
from infer.errors import InferError

if TYPE_CHECKING:
    from infer import Settings
    from infer_vulkan.adapter import Adapter
    from infer_vulkan.driver import VulkanDriver

_GET_THE_PACKAGE = "Run: pip install 'infer-framework[vulkan]'"
_GET_A_DRIVER = "Install the GPU's Vulkan driver (mesa-vulkan-drivers or the vendor's on Linux, MoltenVK on macOS)."
_GET_A_LOADER = (
    "On Linux install libvulkan1, and on Windows the GPU's driver. On macOS install the Vulkan SDK, or add the folder "
    "of Homebrew's vulkan-loader to DYLD_LIBRARY_PATH."
)


class VulkanBackend:
    """Lists the physical devices that have Vulkan 1.1, and opens them."""

    name = "vulkan"

    def devices(self) -> list[DeviceInfo]:
        with ExitStack() as cleanup:
            return [adapter.describe(str(index)) for index, adapter in enumerate(find_adapters(cleanup))]

    def advice_for(self, gpu: InstalledGpu) -> Advice | None:
        if gpu.vendor == "Apple":  # Vulkan needs an SDK there, and WebGPU needs nothing.
            return None
        return Advice(
            "Install its Vulkan driver: see `infer doctor`." if find_spec("vulkan") else _GET_THE_PACKAGE, 200
        )

    def open(self, device: DeviceInfo, settings: Settings) -> Device:
        from infer.gpu import GpuDevice

        return GpuDevice(device, self.connect(device, deterministic=settings.deterministic), settings)

    def connect(self, device: DeviceInfo, *, deterministic: bool = False) -> VulkanDriver:
        """The driver has an instance of its own, so that nothing of Vulkan's outlasts it."""
        with ExitStack() as cleanup:
            for index, adapter in enumerate(find_adapters(cleanup)):
                if (str(index), adapter.name) == (device.id, device.name):
                    from infer_vulkan.driver import VulkanDriver

                    return VulkanDriver(adapter, device, cleanup.pop_all().close, deterministic=deterministic)
        raise Unavailable(f"the Vulkan device {device.name} is no longer there. See `infer doctor`.")


def find_adapters(cleanup: ExitStack) -> list[Adapter]:
    """One adapter or more, or `Unavailable`. They are valid until `cleanup` is closed."""
    try:
        import vulkan
    except ImportError:
        raise Unavailable(f"the vulkan package is missing. {_GET_THE_PACKAGE}") from None
    except OSError:
        raise Unavailable(f"there is no Vulkan loader (libvulkan). {_GET_A_LOADER}") from None
    if not hasattr(vulkan.lib, "vkEnumerateInstanceVersion"):
        raise Unavailable(f"the Vulkan loader is older than version 1.1. {_GET_A_LOADER}")
    from infer_vulkan.adapter import Instance

    try:
        adapters = cleanup.enter_context(closing(Instance())).adapters()
    except InferError as error:
        raise Unavailable(f"Vulkan has no working driver: {error}. {_GET_A_DRIVER}") from None
    if not adapters:
        raise Unavailable(f"no device has Vulkan 1.1 and a queue for compute. {_GET_A_DRIVER}")
    return adapters
