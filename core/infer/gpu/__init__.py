"""The kit for GPU backends: a backend brings a `Driver`, and gets weight layouts, kernels and limits from here.

The kit is provisional: its names may change in any release.
"""

from infer.gpu.candidates import gpu_candidates
from infer.gpu.device import GpuDevice
from infer.gpu.driver import LARGEST_BINDING, WATCHDOG_WORK, Dispatch, Driver, Feature
from infer.gpu.layout import PackedRows
from infer.gpu.matmul import MatmulProblem, OutputTiles
from infer.gpu.tiled_candidates import int8_matrix_candidates
from infer.gpu.variants import schedule_for

__all__ = ["LARGEST_BINDING", "WATCHDOG_WORK", "Dispatch", "Driver", "Feature", "GpuDevice", "gpu_candidates"]
__all__ += ["MatmulProblem", "OutputTiles", "PackedRows", "int8_matrix_candidates", "schedule_for"]  # For own kernels.
