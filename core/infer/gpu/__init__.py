"""What GPU backends share. A backend brings a `Driver`; the layouts and the kernels are here."""

from infer.gpu.candidates import gpu_candidates
from infer.gpu.device import GpuDevice

__all__ = ["GpuDevice", "gpu_candidates"]
