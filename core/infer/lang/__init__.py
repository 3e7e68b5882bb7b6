"""The kernel language: Python that, when run, records one SIMT kernel for any dialect to print.

    k = Kernel("double", Schedule(workgroup=64))
    x = k.buffer("x", Element.F32, stride=width, writable=True)
    for i in k.spread(width):
        x[k.group_x, i] = 2.0 * x[k.group_x, i]

Plain Python numbers and loops are worked out while tracing. The functions also take numbers and NumPy arrays.
"""

from infer.lang.functions import (
    Float,
    Int,
    bits_of,
    cos,
    dot4,
    exp,
    float_from_bits,
    float_from_half,
    fma,
    lookup,
    maximum,
    minimum,
    pack_halves,
    permute_bytes,
    round_to_int,
    sin,
    sqrt,
    tanh,
    to_float,
    where,
)
from infer.lang.ir import Element, Scalar
from infer.lang.kernel import Kernel, Schedule
from infer.lang.memory import Array, Variable
from infer.lang.prefetch import DeferredRead, Prefetch
from infer.lang.value import Value

__all__ = ["Array", "Element", "Float", "Int", "Kernel", "Scalar", "Schedule", "Value", "Variable"]
__all__ += ["cos", "dot4", "exp", "fma", "maximum", "minimum", "permute_bytes", "sin", "sqrt", "tanh"]  # Arithmetic.
__all__ += ["bits_of", "float_from_bits", "float_from_half", "pack_halves", "round_to_int", "to_float"]  # Conversions.
__all__ += ["DeferredRead", "Prefetch"]  # For loads that are issued ahead.
__all__ += ["lookup", "where"]  # In place of Python's indexing and `if`.
