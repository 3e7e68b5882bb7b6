"""The tracer: a kernel's memory, control flow and workgroup operations."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from infer.lang.ir import Argument, Barrier, Element, If, Let, Loop, Memory, Scalar, Statement, Store, type_of
from infer.lang.value import Number, Value, argument, as_float, binary


class Array:
    """Memory, indexed as `array[column]` or `array[row, column]`. Only a row need fit in 31 bits, not the whole."""

    def __init__(self, kernel: Kernel, memory: Memory) -> None:
        self.kernel, self.memory = kernel, memory

    def __getitem__(self, index: Number | tuple[Number, Number]) -> Value:
        return self.kernel.emit("load", self.memory.element.scalar, *self._place(index), memory=self.memory)

    def __setitem__(self, index: Number | tuple[Number, Number], value: Number) -> None:
        if not self.memory.writable:
            raise TypeError(f"{self.memory.name} is read-only")
        if self.memory.element.scalar is Scalar.F32:
            value = as_float(value)
        elif type_of(argument(value)) is not Scalar.I32:
            raise TypeError(f"{self.memory.name} holds integers")
        self.kernel.append(Store(self.memory, *self.kernel.arguments(*self._place(index), value)))

    def _place(self, index: Number | tuple[Number, Number]) -> tuple[Number, Number]:
        row, column = index if isinstance(index, tuple) else (0, index)
        if type_of(argument(row)) is not Scalar.I32 or type_of(argument(column)) is not Scalar.I32:
            raise TypeError(f"an index into {self.memory.name} must be an integer")
        return row, column


class Variable:
    """A mutable scalar. Reading `value` takes a snapshot."""

    def __init__(self, cell: Array) -> None:
        self._cell = cell

    @property
    def value(self) -> Value:
        return self._cell[0]

    @value.setter
    def value(self, new: Number) -> None:
        self._cell[0] = new


class Kernel:
    """One kernel, run by a two-dimensional grid of workgroups.

    `subgroup` is the size of the device's full subgroups, or 0 to use no subgroup operation.
    """

    def __init__(self, name: str, workgroup: int = 1, subgroup: int = 0) -> None:
        if workgroup < 1 or workgroup & (workgroup - 1) or (subgroup and workgroup % subgroup):
            raise ValueError("a workgroup must be a power of two, and a whole number of subgroups")
        self.name, self.workgroup, self.subgroup = name, workgroup, subgroup
        self.memories: list[Memory] = []
        self.body: list[Statement] = []
        self._block = self.body
        self._known: ChainMap[Hashable, Let] = ChainMap()  # What is in scope, by name and by how it was computed.
        self._numbers = itertools.count()
        self.group_x, self.group_y = self.emit("group_x", Scalar.I32), self.emit("group_y", Scalar.I32)
        self.local: Number = self.emit("local", Scalar.I32) if workgroup > 1 else 0

    @property
    def parameters(self) -> list[Memory]:
        """The buffers that a launch binds, in order."""
        return [memory for memory in self.memories if memory.space == "argument"]

    # Memory

    def buffer(self, key: Hashable, element: Element, stride: int = 0, *, writable: bool = False) -> Array:
        """An argument, with `stride` elements to a row. One that is not writable must not change during the launch."""
        return self._declare(Memory(self._name("buffer"), "argument", element, stride, writable, key))

    def shared(self, length: int, element: Element = Element.F32) -> Array:
        return self._declare(Memory(self._name("shared"), "workgroup", element, length))

    def private(self, length: int, element: Element = Element.F32) -> Array:
        return self._declare(Memory(self._name("own"), "private", element, length))

    def variable(self, initial: Number) -> Variable:
        is_float = type_of(argument(initial)) is Scalar.F32
        variable = Variable(self.private(1, Element.F32 if is_float else Element.I32))
        variable.value = initial
        return variable

    def table(self, entries: Sequence[float]) -> Array:
        values = tuple(entries)
        element = Element.I32 if all(isinstance(entry, int) for entry in values) else Element.F32
        for memory in self.memories:
            if (memory.space, memory.element, memory.values) == ("table", element, values):
                return Array(self, memory)
        return self._declare(Memory(self._name("table"), "table", element, len(values), False, values=values))

    # Control flow

    def loop(self, start: Number, stop: Number, step: int = 1) -> Iterator[Value]:
        """`for i in k.loop(start, stop)`: a loop at run time, whose body is traced once. It cannot be left early."""
        index = Let(self._name("i"), Scalar.I32, "index")
        first, end = self.arguments(start, stop)
        with self._inside(Loop(index, first, end, step)):
            self._known[index] = index
            yield Value(self, index)

    def spread(self, count: Number) -> Iterator[Value]:
        """A loop from 0 to `count` that the workgroup shares out, neighbouring indices to neighbouring invocations."""
        return self.loop(self.local, count, self.workgroup)

    @contextmanager
    def when(self, condition: Value | bool) -> Iterator[None]:
        with self._inside(If(self.arguments(condition)[0])):
            yield

    # Working together. Every invocation of the workgroup must reach these.

    def barrier(self) -> None:
        if self.workgroup > 1:
            self.append(Barrier())

    def subgroup_reduce(self, op: Literal["add", "max"], value: Value) -> Value:
        if not self.subgroup:
            raise ValueError(f"{self.name} is traced without subgroups")
        return self.emit(f"subgroup_{op}", value.type, value, pure=False)

    def reduce(self, op: Literal["add", "max"], value: Value) -> Value:
        """The sum or maximum over the workgroup, in a fixed order, for every invocation."""
        if self.subgroup:
            value = self.subgroup_reduce(op, value)
        width = self.subgroup or 1
        count = self.workgroup // width
        if count == 1:
            return value
        partial = self.shared(count, Element(value.type.value))
        with self.when(self.local % width == 0 if width > 1 else True):
            partial[self.local // width] = value
        self.barrier()
        while count := count // 2:
            with self.when(self.local < count):
                partial[self.local] = binary(self, op, partial[self.local], partial[self.local + count])
            self.barrier()
        result = partial[0]
        self.barrier()  # In a loop, the next round overwrites it.
        return result

    # Recording

    def emit(self, op: str, type: Scalar, *args: Number, memory: Memory | None = None, pure: bool = True) -> Value:
        """Record `op(*args)`, or find it if it has been computed already."""
        arguments = self.arguments(*args)
        reusable = pure and not (memory and memory.writable)
        recipe = (op, memory, *(a if isinstance(a, Let) else repr(a) for a in arguments))
        if not (reusable and recipe in self._known):
            let = Let(self._name("v"), type, op, arguments, memory)
            self._known[recipe] = self._known[let] = let
            self.append(let)
        return Value(self, self._known[recipe])

    def arguments(self, *numbers: Number) -> tuple[Argument, ...]:
        for number in numbers:
            if not isinstance(number, Value | int | float):
                raise TypeError(f"a kernel cannot compute with {type(number).__name__}")
            if isinstance(number, Value) and number.let not in self._known:
                raise ValueError("a value is used outside the loop or branch that made it: use `kernel.variable`")
        return tuple(map(argument, numbers))

    def append(self, statement: Statement) -> None:
        self._block.append(statement)

    @contextmanager
    def _inside(self, statement: Loop | If) -> Iterator[None]:
        self.append(statement)
        outer = self._block, self._known
        self._block, self._known = statement.body, self._known.new_child()
        yield
        self._block, self._known = outer

    def _declare(self, memory: Memory) -> Array:
        self.memories.append(memory)
        return Array(self, memory)

    def _name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"
