"""The GPUs that the operating system knows of, whether or not a backend can use them. No GPU library is loaded."""

from __future__ import annotations

import platform
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Vendor = Literal["NVIDIA", "Apple", "AMD", "Intel"]

_PCI_VENDORS: dict[int, Vendor] = {0x10DE: "NVIDIA", 0x1002: "AMD", 0x8086: "Intel"}
_PCI_DISPLAY_CLASS = "0x03"
_WINDOWS_DISPLAY_CLASS = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"
_NAMES = {"NVIDIA": "NVIDIA|GeForce|Quadro|Tesla", "Apple": "Apple", "AMD": "AMD|Radeon|gfx", "Intel": "Intel"}


@dataclass(frozen=True)
class InstalledGpu:
    """A GPU in this machine."""

    vendor: Vendor
    pci_device: int | None = None
    """The vendor's number for the model, if it is known."""
    driver_release: int | None = None
    """For NVIDIA: the driver's major version, such as 580, if one is loaded."""

    def may_be(self, device_name: str) -> bool:
        """Whether a device that a backend lists under this name is from the same vendor."""
        return bool(re.search(_NAMES[self.vendor], device_name, re.IGNORECASE))


def installed_gpus(root: Path = Path("/")) -> list[InstalledGpu]:
    """The GPUs of NVIDIA, Apple, AMD and Intel, in that order."""
    if sys.platform == "darwin":
        found = [InstalledGpu("Apple")] if platform.machine() == "arm64" else []
    else:
        found = _in_registry() if sys.platform == "win32" else _in_sysfs(root)
    return sorted(found, key=lambda gpu: list(_NAMES).index(gpu.vendor))


def _in_sysfs(root: Path) -> list[InstalledGpu]:
    release = None
    with suppress(OSError, ValueError):
        release = int((root / "sys/module/nvidia/version").read_text().partition(".")[0])
    found = []
    for folder in sorted(root.glob("sys/bus/pci/devices/*")):
        with suppress(OSError, ValueError, KeyError):
            if (folder / "class").read_text().startswith(_PCI_DISPLAY_CLASS):
                vendor = _PCI_VENDORS[int((folder / "vendor").read_text(), 16)]
                device = int((folder / "device").read_text(), 16)
                found.append(InstalledGpu(vendor, device, release if vendor == "NVIDIA" else None))
    # WSL and some sandboxes pass a card on without showing its bus.
    signs = "usr/lib/wsl/lib/libcuda.so.1", "dev/nvidiactl"
    if not any(gpu.vendor == "NVIDIA" for gpu in found) and any((root / sign).exists() for sign in signs):
        found.append(InstalledGpu("NVIDIA", driver_release=release))
    return found


def _in_registry() -> list[InstalledGpu]:
    found: list[InstalledGpu] = []
    if sys.platform == "win32":
        import winreg

        with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _WINDOWS_DISPLAY_CLASS) as adapters:
            for index in range(winreg.QueryInfoKey(adapters)[0]):
                with suppress(OSError), winreg.OpenKey(adapters, winreg.EnumKey(adapters, index)) as adapter:
                    hardware_id = winreg.QueryValueEx(adapter, "MatchingDeviceId")[0]
                    found += _from_windows_ids(hardware_id, winreg.QueryValueEx(adapter, "DriverVersion")[0])
    return found


def _from_windows_ids(hardware_id: str, driver_version: str) -> list[InstalledGpu]:
    """The last five digits of NVIDIA's version are its own number: 32.0.15.6094 is 560.94."""
    ids = re.search(r"ven_([0-9a-f]{4})&dev_([0-9a-f]{4})", hardware_id.lower())
    vendor = _PCI_VENDORS.get(int(ids[1], 16)) if ids else None
    if not (ids and vendor):
        return []
    digits = re.search(r"(\d)\.(\d{1,4})$", driver_version)
    release = 100 * int(digits[1]) + int(digits[2]) // 100 if digits and vendor == "NVIDIA" else None
    return [InstalledGpu(vendor, int(ids[2], 16), release)]
