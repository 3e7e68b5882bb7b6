"""Software pipelining: a loop issues the loads of its next trip before it computes this one."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from infer.lang.functions import bits_of, float_from_bits
from infer.lang.ir import Argument, Element, Let, Scalar
from infer.lang.kernel import Kernel
from infer.lang.memory import Array
from infer.lang.value import Number, Value, argument

Reader = Callable[[Value], Sequence[Number]]
"""Traces what is read at a position. It may load and compute, but it may not branch, loop or store."""

_MOST_WORDS = 16
"""A reader that loads more is not prefetched, since registers would run short."""


class Prefetch:
    """Registers that hold a reader's loads while they are in flight.

    `issue` traces only the loads from buffers, and `take` only the rest, so nothing waits for memory in between.
    A load whose address comes from another, as in a look-up, is left to `take`.
    """

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._registers: list[Array] = []

    def issue(self, read: Reader, position: Number) -> None:
        trace = _Trace(self._kernel, read, position)
        words = [trace.evaluate(word) for word in trace.words]
        self._registers += [self._kernel.private(1, Element.I32) for _ in words[len(self._registers) :]]
        for register, word in zip(self._registers, words, strict=False):
            register[0] = bits_of(word) if word.type is Scalar.F32 else word

    def take(self, read: Reader, position: Number) -> list[Value]:
        """What `read(position)` gives. The latest `issue` must have had the same reader and position."""
        trace = _Trace(self._kernel, read, position)
        for register, word in zip(self._registers, trace.words, strict=False):
            trace.values[word] = float_from_bits(register[0]) if word.type is Scalar.F32 else register[0]
        return [trace.evaluate(result) for result in trace.results]


class _Trace:
    """A reader's statements, traced aside, of which only those that are asked for enter the kernel."""

    def __init__(self, kernel: Kernel, read: Reader, position: Number) -> None:
        self._kernel = kernel
        with kernel.aside() as (placeholder, statements):
            self.results = [argument(result) for result in read(placeholder)]
        lets = [statement for statement in statements if isinstance(statement, Let)]
        if len(lets) < len(statements):
            raise TypeError("a reader that is prefetched may not branch, loop or store")
        self._own = set(lets)
        self.values: dict[Let, Number] = {placeholder.let: position}
        words = _loaded_words(lets, placeholder.let)
        self.words = words if len(words) <= _MOST_WORDS else []

    def evaluate(self, source: Argument) -> Value:
        if not isinstance(source, Let):
            return source  # type: ignore[return-value]
        if source not in self.values:
            if source not in self._own:
                return Value(self._kernel, source)
            arguments = map(self.evaluate, source.args)
            self.values[source] = self._kernel.emit(source.op, source.type, *arguments, memory=source.memory)
        return self.values[source]  # type: ignore[return-value]


def _loaded_words(lets: Sequence[Let], position: Let) -> list[Let]:
    """The scalars that come from read-only buffers, at addresses that follow from the position alone."""
    moving = {position}
    loaded: set[Let] = set()
    vectors: list[Let] = []
    words: list[Let] = []
    for let in lets:
        if any(source in loaded for source in let.args):
            loaded.add(let)
            if let.op == "lane" and let.args[0] in vectors:
                words.append(let)
        elif any(source in moving for source in let.args):
            moving.add(let)
            if let.memory:
                loaded.add(let)
            if let.memory and let.memory.space == "argument" and not let.memory.writable:
                (vectors if let.op == "load4" else words).append(let)
    return words
