"""Software pipelining: a loop issues the loads of its next trip before it computes this one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from infer.lang.functions import bits_of, float_from_bits
from infer.lang.ir import Argument, Element, Let, Scalar
from infer.lang.kernel import Kernel
from infer.lang.memory import Array
from infer.lang.value import Number, Value, argument

Reader = Callable[[Value], Sequence[Number]]
"""Traces what is read at a position. It may load and compute, but it may not branch, loop or store."""

_MOST_WORDS = 16
"""A reader that loads more is not prefetched, since registers would run short."""


class DeferredRead:
    """`read(position)`, traced aside so that its loads and its arithmetic can enter a kernel in different places."""

    def __init__(self, kernel: Kernel, read: Reader, position: Number) -> None:
        self._kernel = kernel
        with kernel.aside() as (placeholder, statements):
            self._results = [argument(result) for result in read(placeholder)]
        self._lets = {statement: None for statement in statements if isinstance(statement, Let)}
        if len(self._lets) < len(statements):
            raise TypeError("a reader that is prefetched may not branch, loop or store")
        self._values: dict[Let, Number] = {placeholder.let: position}
        self._supplied: dict[Let, Sequence[Value]] = {}
        loads = self._first_loads(placeholder.let)
        self.loads = loads if sum(map(self.width, loads)) <= _MOST_WORDS else []
        """The loads from read-only buffers whose addresses follow from the position alone. A look-up is not one."""

    @staticmethod
    def width(load: Let) -> int:
        return 4 if load.op == "load4" else 1

    def address(self, load: Let) -> tuple[Array, Number, Number]:
        """Trace the buffer, row and column of one of the `loads`."""
        assert load.memory
        row, column = map(self._evaluate, load.args)
        return Array(self._kernel, load.memory), row, column

    def supply(self, load: Let, words: Sequence[Value]) -> None:
        """Give the bits that one of the `loads` has fetched."""
        self._supplied[load] = [float_from_bits(word) if load.type is Scalar.F32 else word for word in words]

    def results(self, start: int = 0, stop: int | None = None) -> list[Value]:
        """Trace what is left of the read, as far as these of its results need."""
        return [self._evaluate(result) for result in self._results[start:stop]]

    def _evaluate(self, source: Argument) -> Any:
        match source:
            case Let() if source in self._supplied:
                return self._supplied[source][0]
            case Let(op="lane", args=(Let() as vector, int(lane))) if vector in self._supplied:
                return self._supplied[vector][lane]
            case Let() if source in self._lets:
                if source not in self._values:
                    arguments = map(self._evaluate, source.args)
                    self._values[source] = self._kernel.emit(source.op, source.type, *arguments, memory=source.memory)
                return self._values[source]
            case Let():
                return Value(self._kernel, source)
        return source

    def _first_loads(self, position: Let) -> list[Let]:
        moving = {position}
        loaded: set[Let] = set()
        loads = []
        for let in self._lets:
            if any(source in loaded for source in let.args):
                loaded.add(let)
            elif any(source in moving for source in let.args):
                (loaded if let.memory else moving).add(let)
                if let.memory and let.memory.space == "argument" and not let.memory.writable:
                    loads.append(let)
        return loads


class Prefetch:
    """Registers that hold a reader's loads while they are in flight.

    `issue` traces only the loads, and `take` only the rest, so nothing waits for memory in between.
    """

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._registers: list[Array] = []

    def issue(self, read: Reader, position: Number) -> None:
        deferred = DeferredRead(self._kernel, read, position)
        words = []
        for load in deferred.loads:
            buffer, row, column = deferred.address(load)
            words += buffer.load4(row, column) if deferred.width(load) == 4 else [buffer[row, column]]
        self._registers += [self._kernel.private(1, Element.I32) for _ in words[len(self._registers) :]]
        for register, word in zip(self._registers, words, strict=False):
            register[0] = bits_of(word) if word.type is Scalar.F32 else word

    def take(self, read: Reader, position: Number) -> list[Value]:
        """What `read(position)` gives. The latest `issue` must have had the same reader and position."""
        deferred = DeferredRead(self._kernel, read, position)
        registers = iter(self._registers)
        for load in deferred.loads:
            deferred.supply(load, [next(registers)[0] for _ in range(deferred.width(load))])
        return deferred.results()
