"""Reads that wait in shared memory, so that several trips of them can be in flight at no cost in registers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from infer.lang import Array, DeferredRead, Int, Kernel, Value
from infer.lang.ir import Let
from infer_cuda.intrinsics import copy_async, copy_word_async

Reader = Callable[[Value], Sequence[Int]]


class AsyncReads:
    """A thread's readers, whose loads are copied into slots of its own. It needs no barrier to read them back.

    A stage is [load][thread][the load's words], so neither the copies nor the reads have bank conflicts.
    """

    def __init__(self, k: Kernel, readers: Sequence[Reader]) -> None:
        self._k = k
        self._starts: dict[Reader, int] = {}
        self.stage_words = 0
        for read in readers:
            self._starts[read] = self.stage_words
            self.stage_words += k.workgroup * sum(map(DeferredRead.width, DeferredRead(k, read, 0).loads))

    def issue(self, shared: Array, stage: Int, position: Int) -> None:
        """Start the copies of all readers into the stage that begins at the word `stage`."""
        for read in self._starts:
            deferred = DeferredRead(self._k, read, position)
            for load, at in self._slots(read, deferred, stage):
                copy = copy_async if deferred.width(load) == 4 else copy_word_async
                copy(shared, at, *deferred.address(load))

    def take(self, read: Reader, shared: Array, stage: Int, position: Int) -> DeferredRead:
        """`read(position)` with its loads supplied, once the thread has waited for the stage's copies."""
        deferred = DeferredRead(self._k, read, position)
        for load, at in self._slots(read, deferred, stage):
            deferred.supply(load, shared.load4(0, at) if deferred.width(load) == 4 else [shared[at]])
        return deferred

    def _slots(self, read: Reader, deferred: DeferredRead, stage: Int) -> Iterator[tuple[Let, Int]]:
        start = self._starts[read]
        for load in deferred.loads:
            yield load, stage + self._k.local * deferred.width(load) + start
            start += self._k.workgroup * deferred.width(load)
