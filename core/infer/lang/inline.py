"""Fuses kernels into one: every workgroup first repeats all the work of the producers, and then runs one consumer.

A producer has one workgroup. Its results are passed on in workgroup memory, and only the first workgroup also writes
to their buffers those that are needed later. The consumers do not depend on each other, and lie side by side in the
grid. No arithmetic changes, so the results have the same bits as those of separate launches. Prefetches that a
consumer starts with go before the producers, so that its memory is on the way while they run.
"""

import functools
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import islice
from typing import cast

from infer.lang.functions import minimum
from infer.lang.hoisting import leading_prefetches
from infer.lang.ir import Argument, Barrier, Element, If, Let, Loop, Memory, Statement, Store, walk
from infer.lang.kernel import Kernel
from infer.lang.value import Number


class WorksInPlace:
    """Marks a kernel that stays right if an output lies where an input of the same length does."""


@dataclass(frozen=True)
class Call:
    """A kernel, a key for the buffer of each of its parameters, and the number of its workgroups along x."""

    kernel: Kernel
    keys: tuple[Hashable, ...]
    groups: int = 1

    @property
    def bound(self) -> dict[Memory, Hashable]:
        return dict(zip(self.kernel.parameters, self.keys, strict=True))

    @property
    def results(self) -> list[Hashable]:
        return [key for memory, key in self.bound.items() if memory.writable]


def can_inline(producers: Sequence[Call], consumers: Sequence[Call]) -> bool:
    """Whether they have workgroups of one size, and the producers' results are floats that only later kernels read."""
    calls = [*producers, *consumers]
    kernels = [call.kernel for call in calls]
    if len({k.workgroup for k in kernels}) > 1 or len({k.subgroup for k in kernels} - {0}) > 1:
        return False
    results = {key for call in producers for key in call.results}
    statements = (statement for call in producers for statement in walk(call.kernel.body))
    loaded = (each.memory for each in statements if isinstance(each, Let) and each.memory)
    return (
        not any(kernel.fragments for kernel in kernels)
        and not any(memory.space == "argument" and memory.writable for memory in loaded)
        and all(memory.element is Element.F32 for call in calls for memory, key in call.bound.items() if key in results)
    )


def inline(
    producers: Sequence[Call],
    consumers: Sequence[Call],
    lengths: Mapping[Hashable, int],
    unwanted: Collection[Hashable],
) -> Kernel:
    """Fuse the calls into a kernel whose parameters have their keys.

    `lengths` counts the floats in each result of a producer. The `unwanted` ones are written to no buffer.
    """
    calls = [*producers, *consumers]
    schedule = replace(calls[-1].kernel.schedule, subgroup=max(call.kernel.subgroup for call in calls))
    k = Kernel("_".join(call.kernel.name for call in calls), schedule)
    pool = _SharedPool(k)
    results: dict[Hashable, Memory] = {}
    early = {call: leading_prefetches(call.kernel.body) for call in consumers}
    if any(early.values()):
        for call, group_x in _side_by_side(k, consumers):
            _Copier(k, call, results, pool).copy(early[call], group_x)
    for n, call in enumerate(producers, 1):
        read_later = {key for later in calls[n:] for key in later.keys}
        dying = {key: memory for key, memory in results.items() if key not in read_later}
        for key in (key for key in call.results if key in read_later):
            alike = (old for old in dying if lengths[old] == lengths[key])
            old = next(alike, None) if isinstance(call.kernel, WorksInPlace) else None
            results[key] = pool.take(lengths[key], Element.F32) if old is None else dying.pop(old)
        _Copier(k, call, results, pool, unwanted).copy(call.kernel.body, minimum(k.group_x, 0))
        k.barrier()
        results = {key: memory for key, memory in results.items() if key in read_later}
        pool.keep_only(results.values())
    for call, group_x in _side_by_side(k, consumers):
        done = {each for each in walk(early[call]) if isinstance(each, Let) and each.op == "prefetch"}
        _Copier(k, call, results, pool, skipped=done).copy(call.kernel.body, group_x)
        pool.keep_only(results.values())
    return k


def _side_by_side(k: Kernel, calls: Sequence[Call]) -> Iterator[tuple[Call, Number]]:
    """Traces the loop's body once for each call, as a branch for its workgroups, which are numbered from 0 again."""
    start = 0
    for call in calls:
        with k.when((k.group_x >= start) & (k.group_x < start + call.groups)) if len(calls) > 1 else nullcontext():
            yield call, k.group_x - start
        start += call.groups


class _SharedPool:
    """Arrays in workgroup memory, which one kernel leaves to the next."""

    def __init__(self, k: Kernel) -> None:
        self._k = k
        self._free: list[Memory] = []

    def take(self, length: int, element: Element) -> Memory:
        fitting = [memory for memory in self._free if memory.element is element and memory.length >= length]
        if not fitting:
            return self._k.shared(-(-length // 4) * 4, element).memory
        smallest = min(fitting, key=lambda memory: memory.length)
        self._free.remove(smallest)
        return smallest

    def keep_only(self, in_use: Collection[Memory]) -> None:
        self._free = [memory for memory in self._k.memories if memory.space == "workgroup" and memory not in in_use]


class _Copier:
    """Traces one kernel's statements again, inside another."""

    def __init__(
        self,
        k: Kernel,
        call: Call,
        results: Mapping[Hashable, Memory],
        pool: _SharedPool,
        unwanted: Collection[Hashable] | None = None,
        skipped: Collection[Let] = (),
    ) -> None:
        """A producer has `unwanted` results, even if they are none."""
        self._k = k
        self._keys = call.bound
        self._shared = {memory: results[key] for memory, key in self._keys.items() if key in results}
        self._pool = pool
        self._unwanted = unwanted
        self._skipped = skipped
        self._ids: dict[str, Number] = {"group_y": k.group_y, "local": k.local}
        self._values: dict[Let, Number] = {}
        self._memory = functools.cache(self._declare)

    def copy(self, statements: Sequence[Statement], group_x: Number) -> None:
        self._ids["group_x"] = group_x
        self._copy(statements)

    def _copy(self, statements: Sequence[Statement]) -> None:
        k = self._k
        remaining = iter(statements)
        for statement in remaining:
            match statement:
                case Let() if statement not in self._skipped:
                    self._values[statement] = self._let(statement)
                case Store(vector=count):
                    self._store([statement, *cast(Iterator[Store], islice(remaining, count - 1))])
                case If(condition, body):
                    with k.when(self._value(condition)):  # type: ignore[arg-type]
                        self._copy(body)
                case Loop(index, start, stop, step, body, unroll):
                    for counter in k.loop(self._value(start), self._value(stop), step, unroll=unroll):
                        self._values[index] = counter
                        self._copy(body)
                case Barrier():
                    k.append(statement)

    def _value(self, argument: Argument) -> Number:
        return self._values[argument] if isinstance(argument, Let) else argument

    def _let(self, let: Let) -> Number:
        if let.op in self._ids:
            return self._ids[let.op]
        args = list(map(self._value, let.args))
        memory = let.memory
        if memory and memory in self._shared:
            args = [0, args[0] * memory.length + args[1]]
            memory = self._shared[memory]
        elif memory:
            memory = self._memory(memory)
        return self._k.emit(let.op, let.type, *args, memory=memory, pure=False)

    def _store(self, stores: Sequence[Store]) -> None:
        """Copy a store, or those that fill one vector."""
        k = self._k
        memory = stores[0].memory
        places = [(self._value(store.row), self._value(store.column)) for store in stores]

        def append(target: Memory, places: Sequence[tuple[Number, Number]]) -> None:
            for store, place in zip(stores, places, strict=True):
                row, column, value = k.arguments(*place, self._value(store.value))
                k.append(Store(target, row, column, value, store.vector))

        if memory in self._shared:
            append(self._shared[memory], [(0, row * memory.length + column) for row, column in places])
        if self._unwanted is None or memory not in self._keys:
            append(self._memory(memory), places)
        elif self._keys[memory] not in self._unwanted:
            with k.when(k.group_x == 0):
                append(self._memory(memory), places)

    def _declare(self, memory: Memory) -> Memory:
        """Kernels that read a buffer in the same way, as all do the step table, share a binding."""
        k = self._k
        if memory.space == "table":
            return k.table(memory.values).memory
        if memory.space == "workgroup":
            return self._pool.take(memory.length, memory.element)
        if memory.space == "private":
            return k.private(memory.length, memory.element).memory
        form = self._keys[memory], memory.element, memory.length
        alike = (each for each in k.parameters if (each.key, each.element, each.length) == form)
        return next(alike, None) or k.buffer(*form, writable=memory.writable).memory
