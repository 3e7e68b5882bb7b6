"""What GPU backends share. A backend brings a `Driver`; the layouts and the kernels are here."""

from infer.gpu.candidates import gpu_candidates
from infer.gpu.device import GpuDevice
from infer.gpu.driver import Dispatch, Driver

__all__ = ["Dispatch", "Driver", "GpuDevice", "gpu_candidates"]
