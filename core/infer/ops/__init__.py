"""The ops that a graph is made of. Each has its shapes, a NumPy definition, and portable kernels."""

from infer.ops.attention import Attend, Rotary
from infer.ops.base import Floats, Op, RowKernel
from infer.ops.elementwise import Elementwise
from infer.ops.gather import Concatenate, Embed, Select
from infer.ops.matmul import GatedMatMul, MatMul
from infer.ops.norm import AddNorm, RmsNorm
from infer.ops.pick import Pick
from infer.ops.rope import Angles, Rotate

__all__ = [
    "AddNorm",
    "Angles",
    "Attend",
    "Concatenate",
    "Elementwise",
    "Embed",
    "Floats",
    "GatedMatMul",
    "MatMul",
    "Op",
    "Pick",
    "RmsNorm",
    "Rotary",
    "Rotate",
    "RowKernel",
    "Select",
]
