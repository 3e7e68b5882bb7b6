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
    """(pages or slots). It makes the step's moves of its kind, bit for bit, and has no output."""

    input_names = ("cache",)

    kind: int

    def widths(self, *inputs: int) -> tuple[int, ...]:
        return ()

    def compute(self, step: StepTable, *inputs: Floats) -> list[Floats]:
        for kind, source, target in map(step.move, range(step.rows)):
            if kind == self.kind:
                inputs[0][target] = inputs[0][source]
        return []

    def launches(self, site: Site[Copy], schedule: Schedule) -> list[Launch]:
        k, spec = RowKernel("copy", schedule), site.inputs[0].spec
        count = (spec.page_bytes if isinstance(spec, Pages) else spec.slot_bytes) // 4
        words = k.buffer(site.inputs[0], Element.I32, count, writable=True)
        with k.row() as row:
            kind, source, target = k.step.move(row)
            with k.when(kind == self.kind):
                for i in k.columns(count):
                    words[target, i] = words[source, i]
        return [k.launch(k.groups_for(count))]
