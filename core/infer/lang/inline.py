"""Fuses kernels into one: every workgroup of the last kernel first repeats all the work of the producers before it.

A producer has one workgroup. Its results are passed on in workgroup memory, and only the first workgroup also writes
them to its buffer. No arithmetic changes, so the results have the same bits as those of separate launches.
"""

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from infer.lang.functions import minimum
from infer.lang.ir import Argument, Barrier, Element, If, Let, Loop, Memory, Statement, Store, walk
from infer.lang.kernel import Kernel
from infer.lang.memory import Array
from infer.lang.value import Number

Call = tuple[Kernel, Sequence[Hashable]]
"""A kernel, and a key for the buffer of each of its parameters."""


def can_inline(calls: Sequence[Call]) -> bool:
    """Whether they have workgroups of one size, and the producers' results are floats that only later kernels read."""
    kernels = [kernel for kernel, _ in calls]
    if len({k.workgroup for k in kernels}) > 1 or len({k.subgroup for k in kernels} - {0}) > 1:
        return False
    bound = [list(zip(keys, kernel.parameters, strict=True)) for kernel, keys in calls]
    results = {key for pairs in bound[:-1] for key, memory in pairs if memory.writable}
    loaded = (each.memory for k in kernels[:-1] for each in walk(k.body) if isinstance(each, Let) and each.memory)
    return (
        not any(kernel.fragments for kernel in kernels)
        and not any(memory.space == "argument" and memory.writable for memory in loaded)
        and all(memory.element is Element.F32 for pairs in bound for key, memory in pairs if key in results)
    )


def inline(calls: Sequence[Call], lengths: Mapping[Hashable, int]) -> Kernel:
    """Fuse the calls into a kernel whose parameters have their keys. `lengths` counts the floats in each result."""
    kernels = [kernel for kernel, _ in calls]
    schedule = replace(kernels[-1].schedule, subgroup=max(kernel.subgroup for kernel in kernels))
    k = Kernel("_".join(kernel.name for kernel in kernels), schedule)
    shared: dict[Hashable, Array] = {}
    for n, (kernel, keys) in enumerate(calls[:-1], 1):
        read_later = {key for _, later in calls[n:] for key in later}
        for key, memory in zip(keys, kernel.parameters, strict=True):
            if memory.writable and key in read_later:
                shared[key] = k.shared(-(-lengths[key] // 4) * 4)
        _Copier(k, (kernel, keys), shared, is_producer=True).copy(kernel.body)
        k.barrier()
    _Copier(k, calls[-1], shared, is_producer=False).copy(kernels[-1].body)
    return k


class _Copier:
    """Traces one kernel's statements again, inside another."""

    def __init__(self, k: Kernel, call: Call, shared: Mapping[Hashable, Array], *, is_producer: bool) -> None:
        source, keys = call
        self._k = k
        self._is_producer = is_producer
        self._keys = dict(zip(source.parameters, keys, strict=True))
        self._shared = {memory: shared[key] for memory, key in self._keys.items() if key in shared}
        group_x = minimum(k.group_x, 0) if is_producer else k.group_x
        self._ids: dict[str, Number] = {"group_x": group_x, "group_y": k.group_y, "local": k.local}
        self._values: dict[Let, Number] = {}
        self._memory = functools.cache(self._declare)

    def copy(self, statements: Sequence[Statement]) -> None:
        k = self._k
        for statement in statements:
            match statement:
                case Let():
                    self._values[statement] = self._let(statement)
                case Store(memory, row, column, value):
                    self._store(memory, *map(self._value, (row, column, value)))
                case If(condition, body):
                    with k.when(self._value(condition)):  # type: ignore[arg-type]
                        self.copy(body)
                case Loop(index, start, stop, step, body):
                    for counter in k.loop(self._value(start), self._value(stop), step):
                        self._values[index] = counter
                        self.copy(body)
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
            memory = self._shared[memory].memory
        elif memory:
            memory = self._memory(memory)
        return self._k.emit(let.op, let.type, *args, memory=memory, pure=False)

    def _store(self, memory: Memory, row: Number, column: Number, value: Number) -> None:
        k = self._k
        if memory in self._shared:
            self._shared[memory][row * memory.length + column] = value
        store = Store(self._memory(memory), *k.arguments(row, column, value))
        if self._is_producer and memory in self._keys:
            with k.when(k.group_x == 0):
                k.append(store)
        else:
            k.append(store)

    def _declare(self, memory: Memory) -> Memory:
        """Kernels that read a buffer in the same way, as all do the step table, share a binding."""
        k = self._k
        if memory.space == "table":
            return k.table(memory.values).memory
        if memory.space != "argument":
            return (k.shared if memory.space == "workgroup" else k.private)(memory.length, memory.element).memory
        form = self._keys[memory], memory.element, memory.length
        alike = (each for each in k.parameters if (each.key, each.element, each.length) == form)
        return next(alike, None) or k.buffer(*form, writable=memory.writable).memory
