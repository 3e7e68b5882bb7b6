"""Copies within a cache, with which one sequence starts from another's state."""

from __future__ import annotations

from dataclasses import dataclass

from infer.kernels import Launch, Site
from infer.lang import Element, Schedule
from infer.ops.base import Floats, Op, RowKernel
from infer.step import StepTable
from infer.tensor import Pages


@dataclass(frozen=True)
class Copy(Op):
    """Copies pages or slots within a cache, bit for bit, for each of the step's moves that is of its `kind`."""

    output_names = ()

    kind: int

    def widths(self, *inputs: int) -> tuple[int, ...]:
        return ()

    def compute(self, step: StepTable, cache: Floats) -> list[Floats]:
        for kind, source, target in map(step.move, range(step.rows)):
            if kind == self.kind:
                cache[target] = cache[source]
        return []

    def launches(self, site: Site[Copy], schedule: Schedule) -> list[Launch]:
        k = RowKernel("copy", schedule)
        cache = site.inputs.cache
        count = (cache.spec.page_bytes if isinstance(cache.spec, Pages) else cache.spec.slot_bytes) // 4
        words = k.buffer(cache, Element.I32, count, writable=True)
        with k.row() as row:
            kind, source, target = k.step.move(row)
            with k.when(kind == self.kind):
                for i in k.columns(count):
                    words[target, i] = words[source, i]
        return [k.launch(k.groups_for(count))]
