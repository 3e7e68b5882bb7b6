"""CUDA's own instructions, for traced kernels. kernels/ptx.cuh says how a warp's lanes hold a matrix.

All but `exp2` need sm_80.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from infer.lang import Array, Float, Int, Kernel, Scalar, Value

HalfKind = Literal["f16", "bf16"]


def mma(kind: HalfKind, sums: Array, at: Int, a: Sequence[Int], b: Sequence[Int]) -> None:
    """Add a · bᵀ to the four floats from `at` of a private array. `a` is four words of halves, and `b` is two.

    The array stays in registers if every index into it is a constant, or comes from a loop with `unroll`.
    """
    sums.kernel.emit(f"mma_{kind}", Scalar.I32, 0, at, *a, *b, memory=sums.memory, pure=False)


def mma_bytes(start: int, a: Sequence[Value], b: Sequence[Value]) -> list[Value]:
    """The four sums of a · bᵀ, each added to `start`. The operands are four and two words of bytes, or two and one."""
    return _lanes(a[0].kernel.emit(f"mma_s8_k{8 * len(a)}", Scalar.I32, start, *a, *b, pure=False))


def ldmatrix(shared: Array, at: Int, *, transposed: bool = False) -> list[Value]:
    """A word of each of four tiles of 8 × 8 halves. Lane l gives the word `at` which row l % 8 of tile l // 8 starts.

    Lane l gets the halves 2 (l % 4) and the next of row l // 4, or if `transposed`, of column l // 4.
    """
    op = "ldmatrix_x4_transposed" if transposed else "ldmatrix_x4"
    return _lanes(shared.kernel.emit(op, Scalar.I32, 0, at, memory=shared.memory))


def copy_async(shared: Array, at: Int, source: Array, row: Int, column: Int, wanted: Value | bool = True) -> None:
    """Start to copy four aligned words of a buffer to workgroup memory. If they are not `wanted`, it writes zeros."""
    k = shared.kernel
    address = k.emit("shared_address", Scalar.I32, 0, at, memory=shared.memory)
    k.emit("copy_async", Scalar.I32, row, column, address, wanted, memory=source.memory, pure=False)


def copy_word_async(shared: Array, at: Int, source: Array, row: Int, column: Int) -> None:
    k = shared.kernel
    address = k.emit("shared_address", Scalar.I32, 0, at, memory=shared.memory)
    k.emit("copy_word_async", Scalar.I32, row, column, address, memory=source.memory, pure=False)


def commit_copies(k: Kernel) -> None:
    """Make a group of the copies that this thread has started since the last group."""
    k.emit("commit_copies", Scalar.I32, pure=False)


def wait_for_copies(k: Kernel, pending: int = 0) -> None:
    """Wait for all but this thread's `pending` latest groups. Other threads see the words only after a barrier."""
    k.emit("wait_for_copies", Scalar.I32, pending, pure=False)


def fma_halves(a: Value, b: Int, c: Int) -> Value:
    """a · b + c on words of two halves, rounded once."""
    return a.kernel.emit("fma_halves", Scalar.I32, a, b, c)


def exp2(x: Value) -> Float:
    """2 to the power of x in one instruction, to about 2⁻²² of the result. A subnormal result is 0."""
    return x.kernel.emit("exp2", Scalar.F32, x)


def _lanes(vector: Value) -> list[Value]:
    return [vector.kernel.emit("lane", Scalar.I32, vector, lane) for lane in range(4)]
