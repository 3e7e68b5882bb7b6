"""Prints a kernel in a language of the C family. A dialect adds the signature and whatever it spells differently."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import ClassVar, cast

import numpy as np

from infer.lang.ir import Argument, Barrier, Element, If, Let, Loop, Memory, Scalar, Statement, Store, TileOp
from infer.lang.kernel import Kernel

__all__ = ["Printer"]

_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^", "shr": ">>"},
    **{"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="},
}


class Printer(ABC):
    """Translates a traced kernel to source text. Each C-like dialect is a subclass."""

    SCALARS: ClassVar[Mapping[Scalar, str]] = {Scalar.BOOL: "bool", Scalar.I32: "int", Scalar.F32: "float"}
    ELEMENTS: ClassVar[Mapping[Element, str]] = {
        Element.U8: "unsigned char",
        Element.U16: "unsigned short",
        Element.I32: "int",
        Element.F16: "unsigned short",
        Element.F32: "float",
    }
    OPS: ClassVar[Mapping[str, str]] = {
        **{op: f"{{0}} {symbol} {{1}}" for op, symbol in _INFIX.items()},
        "floordiv": "(int)((unsigned){0} / (unsigned){1})",
        "mod": "(int)((unsigned){0} % (unsigned){1})",
        "shl": "(int)((unsigned){0} << {1})",
        "neg": "-{0}",
        "min": "{0} < {1} ? {0} : {1}",
        "max": "{0} > {1} ? {0} : {1}",
        "select": "{0} ? {1} : {2}",
        "to_float": "(float){0}",
    }
    """A format string for each op. A dialect adds the functions, the ids, `barrier` and `buffer_barrier`.

    It needs `to_half` unless it is for words only, and `lane` if it has `VECTORS`.
    """
    VECTORS: ClassVar[Mapping[Scalar, str]] = {}
    """The type that `load4` gives."""
    QUALIFIERS: ClassVar[Mapping[str, str]] = {"workgroup": "", "private": "", "table": "static const "}

    @abstractmethod
    def function(self, kernel: Kernel, body: str) -> str:
        """Wrap the body in a function, which must declare each of `kernel.parameters` by its name."""

    def source(self, kernel: Kernel) -> str:
        declarations = [self.declaration(memory) for memory in kernel.memories if memory.space != "argument"]
        return self.function(kernel, "\n".join(f"    {line}" for line in (*declarations, *self.lines(kernel.body))))

    def declaration(self, memory: Memory) -> str:
        start = f"{self.QUALIFIERS[memory.space]}{self.ELEMENTS[memory.element]} {memory.name}[{memory.length}]"
        return f"{start} = {{{', '.join(map(self.atom, memory.values))}}};" if memory.values else f"{start};"

    def lines(self, statements: Sequence[Statement]) -> Iterator[str]:
        remaining = iter(statements)
        for statement in remaining:
            match statement:
                case Let():
                    yield self.let(statement)
                case Store(vector=count) if count > 1:
                    yield from self.store_vector([statement, *cast(Iterator[Store], islice(remaining, count - 1))])
                case Store(memory, row, column, value):
                    yield self.store(memory, row, column, self.atom(value))
                case Barrier(buffers):
                    yield f"{self.OPS['buffer_barrier' if buffers else 'barrier']};"
                case TileOp():
                    yield self.tile(statement)
                case If(condition, body):
                    yield from self.block(f"if ({self.atom(condition)})", body)
                case Loop():
                    yield from self.block(self.loop(statement), statement.body)

    def block(self, opening: str, body: Sequence[Statement]) -> Iterator[str]:
        yield f"{opening} {{"
        yield from (f"    {line}" for line in self.lines(body))
        yield "}"

    def loop(self, loop: Loop) -> str:
        i = loop.index.name
        return f"for (int {i} = {self.atom(loop.start)}; {i} < {self.atom(loop.stop)}; {i} += {loop.step})"

    def let(self, let: Let) -> str:
        types = self.VECTORS if let.op == "load4" else self.SCALARS
        return f"const {types[let.type]} {let.name} = {self.expression(let)};"

    def tile(self, statement: TileOp) -> str:
        raise TypeError(f"{type(self).__name__} has no matrix units")

    def load4(self, memory: Memory, row: Argument, column: Argument) -> str:
        return f"*(const {self.VECTORS[memory.element.scalar]} *)&{self.place(memory, row, column)}"

    def expression(self, let: Let) -> str:
        if let.memory:
            return (self.load4 if let.op == "load4" else self.load)(let.memory, *let.args)
        return self.OPS[let.op].format(*map(self.atom, let.args))

    def load(self, memory: Memory, row: Argument, column: Argument) -> str:
        place = self.place(memory, row, column)
        return self.OPS["from_half"].format(place) if memory.element is Element.F16 else place

    def store(self, memory: Memory, row: Argument, column: Argument, value: str) -> str:
        stored = self.OPS["to_half"].format(value) if memory.element is Element.F16 else value
        return f"{self.place(memory, row, column)} = {stored};"

    def store_vector(self, stores: Sequence[Store]) -> Iterator[str]:
        return (self.store(each.memory, each.row, each.column, self.atom(each.value)) for each in stores)

    def place(self, memory: Memory, row: Argument, column: Argument) -> str:
        start = "" if row == 0 else f"(size_t){self.atom(row)} * {memory.length} + "
        return f"{memory.name}[{start}{self.atom(column)}]"

    def atom(self, argument: Argument) -> str:
        if isinstance(argument, Let):
            return argument.name
        if isinstance(argument, bool):
            return str(argument).lower()
        if isinstance(argument, int):
            signed = (argument + 2**31) % 2**32 - 2**31
            text = "-2147483647 - 1" if signed == -(2**31) else str(signed)
        elif math.isfinite(argument):
            text = np.format_float_scientific(np.float32(argument), trim="0") + "f"
        else:
            raise ValueError("not every dialect has infinity or NaN: use a large finite number")
        return f"({text})" if text.startswith("-") else text
