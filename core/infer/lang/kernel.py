"""The tracer: a kernel's memory, control flow and workgroup operations."""

from __future__ import annotations

import copy
import functools
import itertools
import struct
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from infer.lang.ir import Argument, Barrier, Element, Fragment, If, Let, Loop, Memory, Scalar, Statement, TileOp
from infer.lang.memory import Array, PackedArray, Variable
from infer.lang.value import Number, Value, argument, binary, scalar_of

_SMALL_TABLE = 64


@dataclass(frozen=True)
class Schedule:
    """The shape of the hardware that a kernel is traced for."""

    workgroup: int = 1
    subgroup: int = 0
    """The size of the device's full subgroups, or 0 to use no subgroup operation."""
    words_only: bool = False
    """Whether all memory must be read and written in 32-bit words. Then no dialect sees a narrower element."""
    tile: tuple[int, int, int] | None = None
    """(m, n, k) of the matrix units."""
    permutes: bool = False
    """Whether `permute_bytes` is one instruction. If not, it is traced as shifts and masks."""
    prefetches: bool = False
    """Whether the device has an instruction for `Array.prefetch`. If not, that traces nothing."""

    def __post_init__(self) -> None:
        if self.workgroup < 1 or self.workgroup & (self.workgroup - 1) or self.workgroup % (self.subgroup or 1):
            raise ValueError("a workgroup must be a power of two, and a whole number of subgroups")


@dataclass(eq=False)
class Tables:
    """The key of an argument that the device itself fills: a kernel's large tables, end to end."""

    data: bytes = b""
    starts: dict[bytes, int] = field(default_factory=dict)

    def add(self, entries: bytes) -> int:
        """Append a table unless it is already there, and return the word at which it starts."""
        if entries not in self.starts:
            self.starts[entries] = len(self.data) // 4
            self.data += entries
        return self.starts[entries]


@functools.lru_cache(32, typed=True)
def _packed(*entries: Any) -> bytes:
    """A table's words. A kernel may look up in the same large table a hundred times."""
    if all(isinstance(entry, int) for entry in entries):
        return struct.pack(f"<{len(entries)}I", *(entry % 2**32 for entry in entries))
    return struct.pack(f"<{len(entries)}f", *entries)


class Kernel:
    """Records one kernel, for a two-dimensional grid of workgroups, while Python code calls its methods."""

    def __init__(self, name: str, schedule: Schedule | None = None) -> None:
        self.name = name
        self.schedule = schedule or Schedule()
        self.workgroup = self.schedule.workgroup
        self.subgroup = self.schedule.subgroup
        self.fragments: list[Fragment] = []
        self.memories: list[Memory] = []
        self.body: list[Statement] = []
        self._block = self.body
        self._known: dict[Hashable, Let] = {}  # What is in scope, by name and by how it was computed.
        self._exchanges: list[Array] = []
        self._tables = Tables()
        self._numbers = itertools.count()
        self.group_x = self.emit("group_x", Scalar.I32)
        self.group_y = self.emit("group_y", Scalar.I32)
        self.local: Any = self.emit("local", Scalar.I32) if self.workgroup > 1 else 0

    @property
    def parameters(self) -> list[Memory]:
        """The buffers that a launch binds, in order."""
        return [memory for memory in self.memories if memory.space == "argument"]

    @property
    def shared_bytes(self) -> int:
        return sum(memory.length * memory.element.nbytes for memory in self.memories if memory.space == "workgroup")

    def finished_state(self) -> dict[str, Any]:
        """The attributes that a copy needs if nothing more will be traced into it."""
        return {name: value for name, value in vars(self).items() if name not in ("_known", "_numbers", "_block")}

    # Memory

    def buffer(self, key: Hashable, element: Element, stride: int = 0, *, writable: bool = False) -> Array:
        """An argument, with `stride` elements to a row. One that is not writable must not change during the launch.

        Asking again for the same read-only argument takes no further binding.
        """
        if self.schedule.words_only and element.nbytes < 4:
            return PackedArray(self.buffer(key, Element.I32, writable=writable), element, stride)
        wanted = "argument", key, element, stride
        for memory in self.memories:
            is_read_only = not (writable or memory.writable)
            if is_read_only and (memory.space, memory.key, memory.element, memory.length) == wanted:
                return Array(self, memory)
        return self._declare(Memory(self._name("buffer"), "argument", element, stride, writable, key))

    def shared(self, length: int, element: Element = Element.F32) -> Array:
        return self._declare(Memory(self._name("shared"), "workgroup", element, length))

    def private(self, length: int, element: Element = Element.F32) -> Array:
        return self._declare(Memory(self._name("own"), "private", element, length))

    def variable(self, initial: Number) -> Variable:
        variable = Variable(self.private(1, Element.F32 if scalar_of(initial) is Scalar.F32 else Element.I32))
        variable.value = initial
        return variable

    def table(self, entries: Sequence[float]) -> Array:
        values = tuple(entries)
        element = Element.I32 if all(isinstance(entry, int) for entry in values) else Element.F32
        for memory in self.memories:
            if (memory.space, memory.element, memory.values) == ("table", element, values):
                return Array(self, memory)
        return self._declare(Memory(self._name("table"), "table", element, len(values), False, values=values))

    def look_up(self, entries: Sequence[float], index: Value) -> Value:
        """On a GPU a large table lies in a buffer: a shader compiler may copy a constant array to every invocation."""
        if len(entries) <= _SMALL_TABLE or not self.schedule.words_only:
            return self.table(entries)[index]
        word = self._table_words[index + self._tables.add(_packed(*entries))]
        return word if all(isinstance(entry, int) for entry in entries) else self.emit("from_bits", Scalar.F32, word)

    @functools.cached_property
    def _table_words(self) -> Array:
        return self.buffer(self._tables, Element.I32)

    # Control flow

    def loop(self, start: Number, stop: Number, step: int = 1, *, unroll: bool = False) -> Iterator[Value]:
        """`for i in k.loop(start, stop)`: a loop at run time, whose body is traced once. It cannot be left early."""
        index = Let(self._name("i"), Scalar.I32, "index")
        first, end = self.arguments(start, stop)
        with self._inside(Loop(index, first, end, step, unroll=unroll)):
            self._known[index] = index
            yield Value(self, index)

    def spread(self, count: Number) -> Iterator[Value]:
        """A loop from 0 to `count` that the workgroup shares out, neighbouring indices to neighbouring invocations."""
        return self.loop(self.local, count, self.workgroup)

    @contextmanager
    def when(self, condition: Value | bool) -> Iterator[None]:
        with self._inside(If(self.arguments(condition)[0])):
            yield

    @contextmanager
    def aside(self) -> Iterator[tuple[Value, list[Statement]]]:
        """Trace into a list of statements that is no part of the kernel. It comes with an integer of unknown value."""
        with self._inside(If(False)):
            yield self.emit("index", Scalar.I32, pure=False), self._block
        self._block.pop()

    # Collective operations. Every invocation of the workgroup must reach these.

    def barrier(self, *, buffers: bool = False) -> None:
        if self.workgroup > 1:
            self.append(Barrier(buffers))

    def reduce(self, op: Literal["add", "max"], value: Value) -> Value:
        """The sum or maximum over the workgroup, in a fixed order, for every invocation."""
        return self.reduce_each(op, [value])[0]

    def reduce_each(self, op: Literal["add", "max"], values: Sequence[Value]) -> list[Value]:
        """Reduce several values at the cost in barriers of one."""
        width = self.subgroup or 1
        if self.subgroup:
            values = [self.emit(f"subgroup_{op}", value.type, value, pure=False) for value in values]
        while width < self.workgroup:
            # Runs of `width` invocations agree. Up to eight of them are joined in each round.
            runs = self.workgroup // width
            joined = min(runs, 8)
            partial = self._exchange(len(values) * runs, values[0])
            run = self.local // width
            with self.when(self.local % width == 0):
                for n, value in enumerate(values):
                    partial[n * runs + run] = value
            self.barrier()
            parts = [
                [partial[n * runs + run // joined * joined + j] for j in range(joined)] for n in range(len(values))
            ]
            values = [functools.reduce(functools.partial(binary, self, op), each) for each in parts]
            self.barrier()
            width *= joined
        return list(values)

    def sum_lanes(self, values: Sequence[Value], lanes: int) -> list[Value]:
        """Sum each run of `lanes` invocations into its first, in the same order with or without subgroups."""
        strides = [1 << bit for bit in range(lanes.bit_length() - 1)]
        if lanes <= max(self.subgroup, 1):
            for stride in strides:
                values = [value + self.emit("shuffle_xor", value.type, value, stride, pure=False) for value in values]
            return list(values)
        partial = self._exchange(len(values) * self.workgroup, values[0])
        for n, value in enumerate(values):
            partial[n * self.workgroup + self.local] = value
        self.barrier()
        totals = [self.variable(value) for value in values]
        with self.when(self.local % lanes == 0):
            for n, total in enumerate(totals):
                terms = [partial[n * self.workgroup + self.local + lane] for lane in range(lanes)]
                for _ in strides:
                    terms = [left + right for left, right in zip(terms[::2], terms[1::2], strict=True)]
                total.value = terms[0]
        self.barrier()
        return [total.value for total in totals]

    def fragment(self, role: Literal["a", "b", "sum"], kind: Literal["f16", "bf16", "f32"] = "f32") -> Fragment:
        if not (self.schedule.tile and self.subgroup):
            raise ValueError(f"{self.name} is traced without matrix units")
        self.fragments.append(Fragment(self._name("tile"), role, kind))
        if role == "sum":
            self.append(TileOp("zero", (self.fragments[-1],)))
        return self.fragments[-1]

    def move_tile(self, fragment: Fragment, array: Array, offset: Number, stride: int) -> None:
        """Load an operand from workgroup memory, or store a sum there."""
        op: Literal["store", "load"] = "store" if fragment.role == "sum" else "load"
        self.append(TileOp(op, (fragment,), array.memory, self.arguments(offset)[0], stride))

    def multiply_tiles(self, total: Fragment, a: Fragment, b: Fragment) -> None:
        self.append(TileOp("multiply", (total, a, b)))

    def _exchange(self, length: int, like: Value) -> Array:
        """Workgroup memory that is free again after the next barrier but one, so all reductions can share it."""
        element = Element(like.type.value)
        for array in self._exchanges:
            if array.memory.element is element and array.memory.length >= length:
                return array
        self._exchanges.append(self.shared(length, element))
        return self._exchanges[-1]

    def folded(self, width: int, count: int) -> Kernel:
        """This kernel for a grid whose `count` workgroups along x lie in runs of `width`, one after another along z."""
        x = Let("folded_x", Scalar.I32, "group_x")
        z = Let("folded_z", Scalar.I32, "group_z")
        start = Let("folded_start", Scalar.I32, "mul", (z, width))
        group_x = Let(self.group_x.let.name, Scalar.I32, "add", (start, x))
        in_range = Let("folded_wanted", Scalar.BOOL, "lt", (group_x, count))
        result = copy.copy(self)
        result.body = [x, z, start, group_x, in_range, If(in_range, self.body[1:])]
        return result

    # Recording

    def emit(self, op: str, type: Scalar, *args: Number, memory: Memory | None = None, pure: bool = True) -> Value:
        """Record `op(*args)`, or find it if it has been computed already."""
        arguments = self.arguments(*args)
        reusable = pure and not (memory and memory.writable)
        # Constants are compared by their text, so that 1 and 1.0, or 0.0 and -0.0, stay apart.
        expression = (op, memory, *[a if isinstance(a, Let) else repr(a) for a in arguments]) if reusable else None
        let = self._known.get(expression)
        if let is None:
            let = Let(self._name("v"), type, op, arguments, memory)
            self._known[expression or let] = self._known[let] = let
            self._block.append(let)
        return Value(self, let)

    def arguments(self, *numbers: Number) -> tuple[Argument, ...]:
        for number in numbers:
            if not isinstance(number, Value):
                if not isinstance(number, (int, float)):
                    raise TypeError(f"a kernel cannot compute with {type(number).__name__}")
            elif number.let not in self._known:
                raise ValueError("a value is used outside the loop or branch that made it: use `kernel.variable`")
        return tuple(map(argument, numbers))

    def append(self, statement: Statement) -> None:
        self._block.append(statement)

    @contextmanager
    def _inside(self, statement: Loop | If) -> Iterator[None]:
        self.append(statement)
        outer = self._block
        known = len(self._known)
        self._block = statement.body
        yield
        self._block = outer
        while len(self._known) > known:
            self._known.popitem()

    def _declare(self, memory: Memory) -> Array:
        self.memories.append(memory)
        return Array(self, memory)

    def _name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"
