"""Ops that Vulkan defines too loosely, spelled in the kernel language.

Its sine and cosine are good to 11 bits, and only within ±π, whereas rotary angles reach the length of the context.
Its conversions of halves may flush subnormals, and may round either way.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from infer.lang import Kernel, Scalar, Value, bits_of, float_from_bits, fma, round_to_int, to_float, where
from infer.lang.ir import Statement

# Terms that add up to π/2. All but the last have seven bits at most, so their multiples are exact up to 2^17 quarters.
_QUARTER_TURN = (1.5625, 0.00830078125, -4.470348358154297e-06, 1.5893254712295857e-08)


@functools.cache
def trace(routine: Callable[..., Value], types: tuple[Scalar, ...]) -> tuple[Sequence[str], Sequence[Statement], str]:
    """The names of a routine's parameters, its body, and the name of its result."""
    kernel = Kernel(routine.__name__)
    parameters = [kernel.emit("parameter", type, number) for number, type in enumerate(types)]
    start = len(kernel.body)
    result = routine(*parameters)
    return [parameter.let.name for parameter in parameters], kernel.body[start:], result.let.name


def sin(x: Value) -> Value:
    return _sine(x, 0)


def cos(x: Value) -> Value:
    return _sine(x, 1)


def _sine(x: Value, quarters_ahead: int) -> Value:
    quarters = round_to_int(x * (2 / math.pi))
    for term in _QUARTER_TURN:
        x = fma(to_float(quarters), -term, x)
    quadrant = quarters + quarters_ahead
    square = x * x
    magnitude = where((quadrant & 1) == 0, x * _taylor(square, 9), _taylor(square, 10))
    result: Value = where((quadrant & 2) == 0, magnitude, -magnitude)
    return result


def _taylor(square: Value, degree: int) -> Value:
    """The series of cos x if the degree is even, and of sin x / x if it is odd."""
    first, second, *rest = [(-1) ** (power // 2) / math.factorial(power) for power in range(degree, -1, -2)]
    return functools.reduce(lambda total, term: fma(total, square, term), rest, fma(square, first, second))


def from_half(bits: Value) -> Value:
    size = bits & 0x7FFF
    rebiased = (size << 13) + where(size < 0x7C00, (127 - 15) << 23, (255 - 31) << 23)
    magnitude = where(size < 0x400, bits_of(to_float(size) * 2.0**-24), rebiased)
    result: Value = float_from_bits(magnitude | (bits & 0x8000) << 16)
    return result


def pack_halves(low: Value, high: Value) -> Value:
    return _to_half(low) | _to_half(high) << 16


def _to_half(x: Value) -> Value:
    size = bits_of(x) & 0x7FFFFFFF
    normal = (size + (0xFFF - ((127 - 15) << 23)) + (size >> 13 & 1)) >> 13
    magnitude: Value = where(abs(x) < 2.0**-14, round_to_int(abs(x) * 2.0**24), normal)
    sign: Value = bits_of(x) >> 16 & 0x8000
    return magnitude | sign
