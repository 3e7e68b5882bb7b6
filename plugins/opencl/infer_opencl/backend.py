"""OpenCL as a backend. pyopencl is imported only when devices are asked for."""

from __future__ import annotations

from typing import TYPE_CHECKING

from infer.backend import Unavailable

if TYPE_CHECKING:
    from infer import Settings
    from infer.backend import Device, DeviceInfo


class OpenClBackend:
    """Lists the devices of every installed OpenCL driver, and opens them."""

    name = "opencl"

    def devices(self) -> list[DeviceInfo]:
        try:
            from infer_opencl.discovery import describe, find_devices
        except ImportError as error:
            raise Unavailable(
                f"pyopencl cannot be imported ({error}). Install it with: pip install 'infer-framework[opencl]'"
            ) from None
        return [describe(device, id) for id, device in find_devices().items()]

    def open(self, device: DeviceInfo, settings: Settings) -> Device:
        from infer.gpu import GpuDevice
        from infer_opencl.driver import OpenClDriver

        return GpuDevice(device, OpenClDriver(device, deterministic=settings.deterministic), settings)
