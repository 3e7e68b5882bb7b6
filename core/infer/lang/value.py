"""Traced values: Python's operators, recorded."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn, TypeAlias

from infer.lang.ir import Argument, Let, Scalar, type_of

if TYPE_CHECKING:
    from infer.lang.kernel import Kernel

Number: TypeAlias = "Value | int | float"

COMPARISONS = frozenset({"lt", "le", "gt", "ge", "eq", "ne"})
_INTEGER_ONLY = frozenset({"floordiv", "mod", "shl", "shr"})
_BITWISE = frozenset({"and", "or", "xor"})
_RIGHT_IDENTITY = {"add": 0, "sub": 0, "mul": 1, "floordiv": 1, "shl": 0, "shr": 0, "or": 0, "xor": 0}


def _operator(op: str) -> Callable[[Value, Number], Value]:
    return lambda self, other: binary(self.kernel, op, self, other)


def _with_reflection(op: str) -> tuple[Callable[[Value, Number], Value], Callable[[Value, Number], Value]]:
    return _operator(op), lambda self, other: binary(self.kernel, op, other, self)


class Value:
    """A 32-bit scalar that is known only when the kernel runs.

    Integers wrap. `//` and `%` take non-negative operands, and `>>` keeps the sign. An integer that meets a float
    becomes one. Floats are never reassociated or contracted.
    """

    def __init__(self, kernel: Kernel, let: Let) -> None:
        self.kernel = kernel
        self.let = let

    @property
    def type(self) -> Scalar:
        return self.let.type

    __add__, __radd__ = _with_reflection("add")
    __sub__, __rsub__ = _with_reflection("sub")
    __mul__, __rmul__ = _with_reflection("mul")
    __truediv__, __rtruediv__ = _with_reflection("div")
    __floordiv__, __rfloordiv__ = _with_reflection("floordiv")
    __mod__, __rmod__ = _with_reflection("mod")
    __lshift__, __rlshift__ = _with_reflection("shl")
    __rshift__, __rrshift__ = _with_reflection("shr")
    __and__, __rand__ = _with_reflection("and")
    __or__, __ror__ = _with_reflection("or")
    __xor__, __rxor__ = _with_reflection("xor")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = map(_operator, ("eq", "ne"))  # type: ignore[assignment]

    def __neg__(self) -> Value:
        return self.kernel.emit("neg", self.type, self)

    def __abs__(self) -> Value:
        return self.kernel.emit("abs", Scalar.F32, as_float(self))

    def __bool__(self) -> NoReturn:
        raise TypeError("a kernel value has no truth while tracing: use `where`, or `with kernel.when(...)`")


def argument(number: Number) -> Argument:
    return number.let if isinstance(number, Value) else number


def scalar_of(number: Number) -> Scalar:
    return type_of(argument(number))


def as_float(number: Number) -> Number:
    if not isinstance(number, Value):
        return float(number)
    return number if number.type is Scalar.F32 else number.kernel.emit("to_float", Scalar.F32, number)


def unify(a: Number, b: Number) -> tuple[Scalar, Number, Number]:
    """Bring two operands to one type."""
    types = {scalar_of(a), scalar_of(b)}
    if len(types) == 1:
        return types.pop(), a, b
    if Scalar.BOOL in types:
        raise TypeError("a comparison is not a number: use `where`")
    return Scalar.F32, as_float(a), as_float(b)


def binary(kernel: Kernel, op: str, a: Number, b: Number) -> Value:
    scalar, a, b = (Scalar.F32, as_float(a), as_float(b)) if op == "div" else unify(a, b)
    if (scalar is Scalar.F32 and op in _INTEGER_ONLY | _BITWISE) or (scalar is Scalar.BOOL and op not in _BITWISE):
        raise TypeError(f"`{op}` is not defined on {scalar.value}")
    if scalar is Scalar.I32 or op == "mul":
        if op in ("add", "mul", "or", "xor") and not isinstance(a, Value):
            a, b = b, a
        if isinstance(a, Value) and not isinstance(b, Value) and _RIGHT_IDENTITY.get(op) == b:
            return a
    return kernel.emit(op, Scalar.BOOL if op in COMPARISONS else scalar, a, b)
