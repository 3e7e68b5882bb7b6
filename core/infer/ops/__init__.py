"""The ops that a graph is made of. Each has its shapes, a NumPy definition, and portable kernels."""

from infer.ops.attention import Attend, Rotary
from infer.ops.base import Floats, Op, RowKernel
from infer.ops.copy import Copy
from infer.ops.elementwise import Elementwise
from infer.ops.experts import Experts, Mix, Route
from infer.ops.gather import Average, Concatenate, Embed, Interpolate, Overlay, Select, Slice
from infer.ops.matmul import GatedMatMul, MatMul
from infer.ops.norm import AddNorm, LayerNorm, RmsNorm
from infer.ops.pick import TopK
from infer.ops.recurrent import Convolve, DeltaNet
from infer.ops.rope import Angles, Rotate

__all__ = [
    "AddNorm",
    "Angles",
    "Attend",
    "Average",
    "Concatenate",
    "Convolve",
    "Copy",
    "DeltaNet",
    "Elementwise",
    "Embed",
    "Experts",
    "Floats",
    "GatedMatMul",
    "Interpolate",
    "LayerNorm",
    "MatMul",
    "Mix",
    "Op",
    "Overlay",
    "RmsNorm",
    "Rotary",
    "Rotate",
    "Route",
    "RowKernel",
    "Select",
    "Slice",
    "TopK",
]
