"""The ops that a graph is made of. Each has its shapes, a NumPy definition, and portable kernels."""

from infer.ops.attention import Attend, Rotary
from infer.ops.base import Floats, Op, RowKernel
from infer.ops.convolve import Convolve
from infer.ops.delta_net import L2_EPS, DeltaNet
from infer.ops.elementwise import Chain, Elementwise, exact_gelu, gelu, silu
from infer.ops.experts import Experts, Mix
from infer.ops.gather import Average, Concatenate, Copy, Embed, Interpolate, Overlay, Select, Slice
from infer.ops.gating import Gating, clamped_swiglu
from infer.ops.head_matmul import HeadMatMul
from infer.ops.latent_attention import LatentAttend
from infer.ops.mamba2 import Mamba2
from infer.ops.matmul import GatedMatMul, MatMul
from infer.ops.norm import AddNorm, LayerNorm, RmsNorm
from infer.ops.rope import Angles, Rotate
from infer.ops.routing import Route
from infer.ops.sample import Sample
from infer.ops.sums import Sums

__all__ = ["Floats", "Op", "RowKernel"]  # For writing an op.
__all__ += ["AddNorm", "Elementwise", "GatedMatMul", "LayerNorm", "MatMul", "RmsNorm"]
__all__ += ["Angles", "Attend", "Convolve", "Copy", "DeltaNet", "Mamba2", "Rotary", "Rotate"]
__all__ += ["HeadMatMul", "LatentAttend"]
__all__ += ["Experts", "Gating", "Mix", "Route", "Sample"]
__all__ += ["Average", "Concatenate", "Embed", "Interpolate", "Overlay", "Select", "Slice"]
# Provisional, for a backend's native kernels.
__all__ += ["L2_EPS", "Chain", "Sums", "clamped_swiglu", "exact_gelu", "gelu", "silu"]
