"""Products with matrices that stay as they lie in the file. A format's description runs on a row to each lane."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

from infer.formats import Block, Format
from infer.lang import Element, Kernel, Scalar
from infer.lang.ir import Argument, Let, Memory, type_of
from infer.packing import CHUNK
from infer.tensor import InPlace, Matrix
from infer_cpu.dialect import C
from infer_cpu.native import Native

_LARGEST_SPAN = 4096
"""Bytes of a row that a thread's own memory has room to turn at a time."""


def fits(matrix: Matrix) -> bool:
    format = matrix.layout.format
    is_small = format.size_of((_span(format),)) <= _LARGEST_SPAN
    return isinstance(matrix.layout, InPlace) and matrix.columns % CHUNK == 0 and is_small


def _span(format: Format) -> int:
    """The fewest weights that are whole blocks and whole chunks."""
    return math.lcm(format.weights, CHUNK)


@functools.cache
def panel(format: Format) -> Native:
    k, span = Kernel("decode"), _span(format)
    words, weights = k.buffer("words", Element.I32), k.buffer("weights", Element.F32, writable=True)
    row = Block(lambda at: words[at >> 2] >> (at & 3) * 8 & 255)
    for i, weight in enumerate(format.run(row, k.group_x if span > CHUNK else 0, CHUNK)):
        weights[i] = weight
    decode = " \\\n".join(_Lanes().body(k))
    defines = ("SPAN", span), ("SPAN_BYTES", format.size_of((span,))), ("DECODE", decode)
    return Native("panel_in_place.c", "panel_in_place", defines)


class _Lanes(C):
    """Prints the body of `decode` in `panel_in_place.c`. Whatever follows from a row's words is a vector."""

    OPS = {**C.OPS, "group_x": "chunk", "group_y": "0"}  # noqa: RUF012
    ON_VECTORS = {  # noqa: RUF012
        **{op: C.OPS[op] for op in ("add", "sub", "mul", "div", "neg", "and", "or", "xor", "shr")},
        **{op: C.OPS[op] for op in ("lt", "le", "gt", "ge", "eq", "ne")},
        "shl": "(vu){0} << (vu){1}",
        "select": "choose({0}, (vf){1}, (vf){2})",
        "to_float": "to_floats({0})",
        "from_bits": "{0}",
        "from_half": "from_halves({0})",
    }
    """Each is cast to its type, and truth is a mask. Any other op goes lane by lane."""

    def __init__(self) -> None:
        self._vectors: set[Argument] = set()

    def body(self, kernel: Kernel) -> Iterator[str]:
        yield from (self.declaration(memory) for memory in kernel.memories if memory.space == "table")
        yield from self.lines(kernel.body)

    def let(self, let: Let) -> str:
        varying = not self._vectors.isdisjoint(let.args)
        if not varying and not (let.memory and let.memory.key == "words"):
            return super().let(let)
        self._vectors.add(let)
        type = "vf" if let.type is Scalar.F32 else "vi"
        if let.memory:
            value = self._look_up(let.memory, let.args[1], type)
        elif let.op in self.ON_VECTORS:
            value = self.ON_VECTORS[let.op].format(*map(self._vector, let.args))
        else:
            lanes = (f"{self._vector(each)}[lane]" for each in let.args)
            value = f"BY_LANE({type}, {self.OPS[let.op].format(*lanes)})"
        return f"const {type} {let.name} = ({type})({value});"

    def store(self, memory: Memory, row: Argument, column: Argument, value: str) -> str:
        return f"weights[{self.atom(column)}] = {value} - (vf){{0}};"

    def _look_up(self, memory: Memory, index: Argument, type: str) -> str:
        at = self.atom(index)
        if memory.key == "words":
            return f"BY_LANE(vi, words[{at}[lane]][lane])" if index in self._vectors else f"words[{at}]"
        if type == "vi" and memory.length <= 16 and all(-128 <= entry < 128 for entry in memory.values):
            return f"(vi)((vu)translate((int8_t[16]){{{', '.join(map(str, memory.values))}}}, {at}) << 24) >> 24"
        return f"gather((const int *){memory.name}, {at})"

    def _vector(self, argument: Argument) -> str:
        spread = {Scalar.BOOL: "splat_int(-{})", Scalar.I32: "splat_int({})", Scalar.F32: "splat({})"}
        return ("{}" if argument in self._vectors else spread[type_of(argument)]).format(self.atom(argument))
