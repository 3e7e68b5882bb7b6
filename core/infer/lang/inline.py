"""Fuses kernels into one: every workgroup first repeats all the work of the producers, and then runs one consumer.

A producer has one workgroup. Its results are passed on in workgroup memory, and only the first workgroup also writes
to their buffers those that are needed later. The consumers do not depend on each other, and lie side by side in the
grid. No arithmetic changes, so the results have the same bits as those of separate launches.
"""

import functools
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import cast

from infer.lang.functions import minimum
from infer.lang.ir import Argument, Barrier, Element, If, Let, Loop, Memory, Statement, Store, walk
from infer.lang.kernel import Kernel
from infer.lang.value import Number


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
    for n, call in enumerate(producers, 1):
        read_later = {key for later in calls[n:] for key in later.keys}
        dying = {key: memory for key, memory in results.items() if key not in read_later}
        for key in (key for key in call.results if key in read_later):
            in_place = (old for old in dying if lengths[old] == lengths[key] and _can_overwrite(call, old, key))
            old = next(in_place, None)
            results[key] = pool.take(lengths[key], Element.F32) if old is None else dying.pop(old)
        _Copier(k, call, results, pool, unwanted).copy_producer()
        k.barrier()
        results = {key: memory for key, memory in results.items() if key in read_later}
        pool.keep_only(results.values())
    start = 0
    for call in consumers:
        copier = _Copier(k, call, results, pool)
        if len(consumers) == 1:
            copier.copy_consumer(k.group_x)
        else:
            with k.when((k.group_x >= start) & (k.group_x < start + call.groups)):
                copier.copy_consumer(k.group_x - start)
        start += call.groups
        pool.keep_only(results.values())
    return k


def _can_overwrite(call: Call, old: Hashable, new: Hashable) -> bool:
    """Whether a kernel can write `new` where it reads `old`.

    Each load must lie before a barrier that precedes all the stores, or else before the same invocation's store there.
    """
    bound = call.bound
    pending: set[Hashable] = set()
    has_stored = False
    for statement, scope in _scoped(call.kernel.body):
        match statement:
            case Let(op=op, args=(row, column), memory=Memory() as memory) if bound.get(memory) == old:
                if memory.length != next(each.length for each, key in bound.items() if key == new):
                    return False
                pending.add((scope, row, column, 4 if op == "load4" else 1))
            case Store(memory, row, column, _, vector) if bound.get(memory) == new:
                has_stored = True
                pending.discard((scope, row, column, vector))
            case Barrier() if not has_stored and _encloses_all_stores(scope, call, new):
                pending.clear()
    return not pending


def _encloses_all_stores(scope: tuple[Let | Argument, ...], call: Call, key: Hashable) -> bool:
    """Whether a statement in this scope runs at most once, and does whenever the kernel stores to that buffer."""
    bound = call.bound
    stores = (at for each, at in _scoped(call.kernel.body) if isinstance(each, Store) and bound.get(each.memory) == key)
    is_in_loop = any(isinstance(each, Let) and each.op == "index" for each in scope)
    return not is_in_loop and all(at[: len(scope)] == scope for at in stores)


def _scoped(
    statements: Sequence[Statement], scope: tuple[Argument, ...] = ()
) -> Iterator[tuple[Statement, tuple[Argument, ...]]]:
    """Every statement, with the conditions and the loop counters that it lies within."""
    for statement in statements:
        yield statement, scope
        if isinstance(statement, If | Loop):
            inner = statement.condition if isinstance(statement, If) else statement.index
            yield from _scoped(statement.body, (*scope, inner))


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
        unwanted: Collection[Hashable] = (),
    ) -> None:
        self._k = k
        self._body = call.kernel.body
        self._keys = call.bound
        self._shared = {memory: results[key] for memory, key in self._keys.items() if key in results}
        self._pool = pool
        self._unwanted = unwanted
        self._is_producer = False
        self._ids: dict[str, Number] = {"group_y": k.group_y, "local": k.local}
        self._values: dict[Let, Number] = {}
        self._memory = functools.cache(self._declare)

    def copy_producer(self) -> None:
        self._is_producer = True
        self.copy_consumer(minimum(self._k.group_x, 0))

    def copy_consumer(self, group_x: Number) -> None:
        self._ids["group_x"] = group_x
        self._copy(self._body)

    def _copy(self, statements: Sequence[Statement]) -> None:
        k = self._k
        remaining = iter(statements)
        for statement in remaining:
            match statement:
                case Let():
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
                k.append(Store(target, *k.arguments(*place, self._value(store.value)), vector=store.vector))

        if memory in self._shared:
            append(self._shared[memory], [(0, row * memory.length + column) for row, column in places])
        if not (self._is_producer and memory in self._keys):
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
