"""Which of the two extras suits a card and its driver. Each has a CuPy and an NVRTC for one version of CUDA."""

from __future__ import annotations

from importlib.metadata import PackageNotFoundError, distribution

from infer.backend import InstalledGpu

EXTRAS = {12: "cuda12", 13: "cuda"}
FIRST_ARCHITECTURE = {12: 50, 13: 75}
"""The oldest compute capability that each version's NVRTC compiles for."""

_FIRST_DRIVER_RELEASE = {12: 525, 13: 580}
_FIRST_PCI_DEVICE = {12: 0x1340, 13: 0x1E00}
"""NVIDIA numbers its chips in order. These are the first of Maxwell and of Turing."""


def cuda_version_for(gpu: InstalledGpu) -> int | None:
    """The newest major version that both the card and its driver can run. What is unknown counts as new."""
    for version in sorted(EXTRAS, reverse=True):
        card_fits = gpu.pci_device is None or gpu.pci_device >= _FIRST_PCI_DEVICE[version]
        driver_fits = gpu.driver_release is None or gpu.driver_release >= _FIRST_DRIVER_RELEASE[version]
        if card_fits and driver_fits:
            return version
    return None


def has_cupy_for(version: int) -> bool:
    try:
        distribution(_cupy(version))
    except PackageNotFoundError:
        return False
    return True


def install_advice(version: int) -> str:
    """The commands to run. The two builds of CuPy have the same files, so the other must go first."""
    removals = [f"pip uninstall {_cupy(other)}; " for other in EXTRAS if other != version and has_cupy_for(other)]
    return f"Run: {''.join(removals)}pip install 'infer-framework[{EXTRAS[version]}]'"


def _cupy(version: int) -> str:
    return f"cupy-cuda{version}x"
