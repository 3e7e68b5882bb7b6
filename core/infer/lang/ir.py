"""What a traced kernel is made of: single-assignment values and memory, in structured control flow."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal


class Scalar(Enum):
    """The type of a value."""

    BOOL = "bool"
    I32 = "i32"
    F32 = "f32"


class Element(Enum):
    """How values lie in memory. Loads widen to 32 bits; stores truncate integers and round floats to nearest."""

    U8 = "u8"
    U16 = "u16"
    I32 = "i32"
    F16 = "f16"
    F32 = "f32"

    @property
    def scalar(self) -> Scalar:
        return Scalar.F32 if self.value.startswith("f") else Scalar.I32

    @property
    def nbytes(self) -> int:
        return int(self.value[1:]) // 8


@dataclass(frozen=True, eq=False)
class Memory:
    """An array: a kernel argument, one that a workgroup shares, an invocation's own, or a table of constants."""

    name: str
    space: Literal["argument", "workgroup", "private", "table"]
    element: Element
    length: int = 0
    """Elements in the array; for an argument, in one of its rows."""
    writable: bool = True
    key: Hashable = None
    """What an argument stands for. It means nothing to the language."""
    values: tuple[float, ...] = ()


@dataclass(frozen=True, eq=False)
class Let:
    """`name = op(*args)`. `load` has a memory and takes (row, column); `index` is a loop's counter."""

    name: str
    type: Scalar
    op: str
    args: tuple[Argument, ...] = ()
    memory: Memory | None = None


Argument = Let | bool | int | float


@dataclass(frozen=True, eq=False)
class Store:
    memory: Memory
    row: Argument
    column: Argument
    value: Argument


@dataclass(frozen=True, eq=False)
class Loop:
    index: Let
    start: Argument
    stop: Argument
    step: int
    body: list[Statement] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class If:
    condition: Argument
    body: list[Statement] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Barrier:
    """Every invocation of the workgroup arrives, and sees what the others wrote to workgroup memory."""


Statement = Let | Store | Loop | If | Barrier


def type_of(argument: Argument) -> Scalar:
    if isinstance(argument, Let):
        return argument.type
    if isinstance(argument, bool):
        return Scalar.BOOL
    return Scalar.I32 if isinstance(argument, int) else Scalar.F32
