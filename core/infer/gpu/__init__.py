"""The kit for GPU backends: a backend brings a `Driver`, and gets weight layouts, kernels and limits from here.

The kit is provisional: its names may change in any release.
"""

from infer.gpu.attention.pages import HalfPages
from infer.gpu.attention.plan import AttentionPlanner
from infer.gpu.attention.tile import AttentionKernel, AttentionProblem, ListedTile
from infer.gpu.attention.work import TileShape
from infer.gpu.attention_candidates import matrix_attention_candidate
from infer.gpu.candidates import gpu_candidates
from infer.gpu.device import GpuDevice
from infer.gpu.driver import LARGEST_BINDING, WATCHDOG_WORK, Dispatch, Driver, Feature
from infer.gpu.halves import HalfActivations
from infer.gpu.layout import PackedRows
from infer.gpu.matmul import MatmulProblem
from infer.gpu.matmul_sites import for_each_matmul_op
from infer.gpu.split_k import SplitK
from infer.gpu.staging import StagedLoop, Stager
from infer.gpu.tiled_candidates import TiledKernel
from infer.gpu.variants import schedule_for
from infer.gpu.watchdog import Receipts, Watchdog, receipt_kernel

__all__ = ["LARGEST_BINDING", "WATCHDOG_WORK", "Dispatch", "Driver", "Feature", "GpuDevice", "gpu_candidates"]
__all__ += ["Receipts", "Watchdog", "receipt_kernel", "schedule_for"]
# For a backend's own matmul.
__all__ += ["HalfActivations", "MatmulProblem", "PackedRows", "SplitK", "StagedLoop", "Stager", "TiledKernel"]
__all__ += ["for_each_matmul_op"]
# For a backend's own attention.
__all__ += ["AttentionKernel", "AttentionPlanner", "AttentionProblem", "HalfPages", "ListedTile", "TileShape"]
__all__ += ["matrix_attention_candidate"]
