"""What kernels share that pick the best of some scores, such as experts or tokens."""

from __future__ import annotations

from collections.abc import Callable

from infer.lang import Float, Int, bits_of, where
from infer.ops.base import RowKernel

TAKEN = -3.4e38  # Lies below every score, so that none is selected twice.


def is_nan(x: Float) -> Int:
    return bits_of(x) & 0x7FFFFFFF > 0x7F800000


def first_equal(k: RowKernel, count: Int, read: Callable[[Int], Float], value: Float, default: int) -> Int:
    """Trace the lowest i below `count` for which `read(i)` is `value`. No index may be above `default`."""
    return -k.max_over(count, lambda i: where(read(i) == value, -i, -default), -default)
