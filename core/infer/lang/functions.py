"""Functions of the language. Those on `Int` and `Float` mean the same for NumPy arrays and Python numbers."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

import numpy as np

from infer.lang.ir import Scalar
from infer.lang.value import Value, as_float, binary, unify

# A traced value, a NumPy array or a Python number. No static type covers the operators of all three.
Int: TypeAlias = Any
Float: TypeAlias = Any


def _unary(op: str, on_arrays: Callable[[Any], Any]) -> Callable[[Float], Float]:
    return lambda x: x.kernel.emit(op, Scalar.F32, as_float(x)) if isinstance(x, Value) else on_arrays(x)


def _binary(op: str, on_arrays: Callable[[Any, Any], Any]) -> Callable[[Float, Float], Float]:
    def function(a: Float, b: Float) -> Float:
        traced = a if isinstance(a, Value) else b
        return binary(traced.kernel, op, a, b) if isinstance(traced, Value) else on_arrays(a, b)

    return function


exp = _unary("exp", np.exp)
sqrt = _unary("sqrt", np.sqrt)
sin = _unary("sin", np.sin)
cos = _unary("cos", np.cos)
_tanh = _unary("tanh", np.tanh)
minimum = _binary("min", np.minimum)
maximum = _binary("max", np.maximum)


def tanh(x: Float) -> Float:
    # Some drivers build tanh from exp, and divide infinity by infinity. In float32, tanh(15) is already 1.
    return _tanh(minimum(maximum(x, -15.0), 15.0))


def where(condition: Any, then: Float, otherwise: Float) -> Float:
    """Choose between two values. Both are evaluated, so both must be safe to read."""
    if isinstance(condition, bool):
        return then if condition else otherwise
    if not isinstance(condition, Value):
        return np.where(condition, then, otherwise)
    scalar, then, otherwise = unify(then, otherwise)
    return condition.kernel.emit("select", scalar, condition, then, otherwise)


def lookup(table: Sequence[float], index: Int) -> Float:
    """`table[index]`, for a table of all integers or of floats."""
    if isinstance(index, Value):
        return index.kernel.look_up(table, index)
    if isinstance(index, int):
        return table[index]
    return np.array(table, np.int32 if all(isinstance(entry, int) for entry in table) else np.float32)[index]


def to_float(x: Int) -> Float:
    return as_float(x) if isinstance(x, Value | int | float) else np.asarray(x, np.float32)


def float_from_bits(bits: Int) -> Float:
    """The float32 with these 32 bits."""
    if isinstance(bits, Value):
        return bits.kernel.emit("from_bits", Scalar.F32, bits)
    return np.asarray(bits, np.int32).view(np.float32)


def float_from_half(bits: Int) -> Float:
    """The IEEE half with these 16 bits, as a float32."""
    if isinstance(bits, Value):
        return bits.kernel.emit("from_half", Scalar.F32, bits)
    return np.asarray(bits, np.uint16).view(np.float16).astype(np.float32)


def bits_of(x: Float) -> Int:
    return x.kernel.emit("to_bits", Scalar.I32, x) if isinstance(x, Value) else np.asarray(x, np.float32).view(np.int32)


def round_to_int(x: Float) -> Int:
    return x.kernel.emit("round", Scalar.I32, x) if isinstance(x, Value) else np.rint(x).astype(np.int32)


def fma(a: Value, b: Float, c: Float) -> Value:
    """a · b + c, in one step where the device has one."""
    return a.kernel.emit("fma", Scalar.F32, as_float(a), as_float(b), as_float(c))


def pack_halves(low: Value, high: Float) -> Value:
    """Two floats as halves in a word. Both must be within a half's range."""
    return low.kernel.emit("pack_halves", Scalar.I32, as_float(low), as_float(high))


def dot4(a: Value, b: Value) -> Value:
    """The dot product of two words, each read as four signed bytes."""
    return a.kernel.emit("dot4", Scalar.I32, a, b)


def permute_bytes(low: Int, high: Int, selectors: Int) -> Value:
    """Four of the eight bytes of two words. Byte n is the one that nibble n of `selectors` numbers, from 0 to 7.

    The upper 16 bits of `selectors` are ignored. At least one operand must be a traced value.
    """
    k = next(each.kernel for each in (selectors, low, high) if isinstance(each, Value))
    if k.schedule.permutes:
        return k.emit("permute_bytes", Scalar.I32, low, high, selectors)
    result: Int = 0
    for n in range(4):
        word = where(selectors & 4 << 4 * n == 0, low, high)
        result |= (word >> (selectors >> 4 * n & 3) * 8 & 255) << 8 * n
    return cast(Value, result)
