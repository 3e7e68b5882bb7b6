"""What a traced kernel is made of: single-assignment values and memory, in structured control flow.

The ops of a `Let`, which a dialect spells. Operands have one type, unless it says otherwise:

    add sub mul neg min max             integers, which wrap, or floats
    div fma abs exp sqrt sin cos tanh   floats; only `fma` may be fused
    floordiv mod                        integers that are not negative
    shl shr                             by 0 to 31 places; `shr` keeps the sign
    and or xor                          integers or booleans
    lt le gt ge eq ne                   to a boolean
    select                              (boolean, then, otherwise)
    to_float, round                     integer to float, and float to the nearest integer, ties to even
    from_bits, to_bits                  between a float and its 32 bits
    from_half                           an integer below 65536 to the half with those bits, subnormals too
    pack_halves                         two floats within a half's range to a word, the first in the low bits
    dot4                                two words, as four signed bytes each
    permute_bytes                       (low, high, selectors), only where the schedule has `permutes`
    load                                (row, column) of `memory`: its element row · length + column
    load4, lane                         the same for four elements from a multiple of four; and (those, 0 to 3)
    prefetch                            (row, column) of `memory`, with no result, only where the schedule has it
    group_x group_y group_z, local      the workgroup, and the invocation within it
    subgroup_add subgroup_max           over the subgroup, whose lanes are consecutive values of `local`
    shuffle_xor                         (value, constant): the value in the lane whose number differs by those bits
    index                               a loop's counter

A value is known by its name. Integer constants may be given as unsigned.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal

__all__ = [
    "Argument",
    "Barrier",
    "Element",
    "Fragment",
    "If",
    "Let",
    "Loop",
    "Memory",
    "Scalar",
    "Statement",
    "Store",
    "TileOp",
    "type_of",
    "walk",
]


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
    """`name = op(*args)`. For `load4`, the type is that of each lane."""

    name: str
    type: Scalar
    op: str
    args: tuple[Argument, ...] = ()
    memory: Memory | None = None


Argument = Let | bool | int | float


@dataclass(frozen=True, eq=False)
class Store:
    """A write of `value` to the element `row · length + column` of a memory."""

    memory: Memory
    row: Argument
    column: Argument
    value: Argument
    vector: int = 1
    """If it is 2 or 4, this and the next statements fill an aligned vector, which a dialect may write at once."""


@dataclass(frozen=True, eq=False)
class Loop:
    """`for index in range(start, stop, step)`, which cannot be left early."""

    index: Let
    start: Argument
    stop: Argument
    step: int
    body: list[Statement] = field(default_factory=list)
    unroll: bool = False
    """Whether its bounds are constants and it is best unrolled, so that private arrays can stay in registers."""


@dataclass(frozen=True, eq=False)
class If:
    """A branch, which has no `else`."""

    condition: Argument
    body: list[Statement] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Barrier:
    """Every invocation of the workgroup arrives, and sees what the others wrote to workgroup memory."""

    buffers: bool = False
    """Whether it also sees what they wrote to arguments."""


@dataclass(frozen=True, eq=False)
class Fragment:
    """A small matrix that a subgroup holds in its registers, for the device's matrix units.

    With the kernel's `tile` as (m, n, k), `a` is [m, k] and `b` is [n, k], of 16-bit floats; `sum` is float32 [m, n].
    """

    name: str
    role: Literal["a", "b", "sum"]
    kind: Literal["f16", "bf16", "f32"]


@dataclass(frozen=True, eq=False)
class TileOp:
    """An operation on fragments, which all lanes of a subgroup execute together.

    `zero` takes (sum), and `multiply` takes (sum, a, b) and adds a · bᵀ to the sum. `load` fills an `a` or `b` from
    words of workgroup memory, two values to a word; `store` writes a sum to floats there. Row r lies at
    `offset + r · stride`, and both are multiples of four.
    """

    op: Literal["zero", "load", "multiply", "store"]
    fragments: tuple[Fragment, ...]
    memory: Memory | None = None
    offset: Argument = 0
    stride: int = 0


Statement = Let | Store | Loop | If | Barrier | TileOp


def walk(statements: Sequence[Statement]) -> Iterator[Statement]:
    """Every statement, nested ones too."""
    for statement in statements:
        yield statement
        if isinstance(statement, Loop | If):
            yield from walk(statement.body)


def type_of(argument: Argument) -> Scalar:
    if isinstance(argument, Let):
        return argument.type
    if isinstance(argument, bool):
        return Scalar.BOOL
    return Scalar.I32 if isinstance(argument, int) else Scalar.F32
