"""WebGPU as a backend: a device for each adapter on Vulkan, Metal or Direct3D 12."""

from __future__ import annotations

from contextlib import closing
from importlib.util import find_spec
from typing import TYPE_CHECKING

from infer.backend import Advice, Device, DeviceInfo, InstalledGpu, Unavailable
from infer_webgpu.library import INSTALL, Instance

if TYPE_CHECKING:
    from infer import Settings


class WebGpuBackend:
    """Lists wgpu's adapters as devices, and opens them."""

    name = "webgpu"

    def devices(self) -> list[DeviceInfo]:
        from infer_webgpu.adapters import adapters

        with closing(Instance()) as instance:
            found = [info for info, _ in adapters(instance)]
        if not found:
            raise Unavailable(
                "WebGPU finds no device on Vulkan, Metal or Direct3D 12. Install your GPU's driver; on Debian or "
                "Ubuntu, libvulkan1 and mesa-vulkan-drivers cover AMD, Intel and a software device."
            )
        return found

    def advice_for(self, gpu: InstalledGpu) -> Advice:
        return Advice("`infer doctor` says what WebGPU lacks." if find_spec("wgpu") else INSTALL, 100)

    def open(self, device: DeviceInfo, settings: Settings) -> Device:
        from infer.gpu import GpuDevice
        from infer_webgpu.driver import WebGpuDriver

        return GpuDevice(device, WebGpuDriver(device), settings)
