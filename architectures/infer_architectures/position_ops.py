"""The ops by which Ministral 3 and Phi-3 reach beyond the context that they were first trained on."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from infer.kernels import Launch, Site
from infer.lang import Int, Schedule, minimum, where
from infer.ops import Floats, Op, RowKernel
from infer.step import StepTable
from infer.tensor import Rows, Vector

if TYPE_CHECKING:
    from infer.conformance import Case


@dataclass(frozen=True)
class ByPosition(Op):
    """Gives each row one of the values: the first for `period` positions, then the next. The last has all the rest."""

    period: int

    def widths(self, values: int) -> tuple[int, ...]:
        return (1,)

    def compute(self, step: StepTable, values: Floats) -> list[Floats]:
        return [values[self._index(step, np.arange(step.rows), len(values))][:, None]]

    def launches(self, site: Site[ByPosition], schedule: Schedule) -> list[Launch]:
        k = RowKernel("by_position", schedule)
        inputs = k.bind(site.inputs)
        out = k.floats(site.outputs.out, writable=True)
        with k.row() as row, k.when(k.local == 0):
            out[row, 0] = inputs.values[self._index(k.step, row, site.inputs.values.spec.width)]
        return [k.launch()]

    def _index(self, step: StepTable, row: Int, count: int) -> Int:
        return minimum(step.position(row) // self.period, count - 1)


@dataclass(frozen=True)
class ByLength(Op):
    """Gives all rows of a sequence `short` while it has up to `length` tokens, and `long` once it has more."""

    length: int

    @property
    def long_after(self) -> int:
        return self.length

    def compute(self, step: StepTable, short: Floats, long: Floats) -> list[Floats]:
        return [np.where(step.is_long(np.arange(step.rows))[:, None] == 1, long, short)]

    def launches(self, site: Site[ByLength], schedule: Schedule) -> list[Launch]:
        k = RowKernel("by_length", schedule)
        inputs = k.bind(site.inputs)
        out = k.floats(site.outputs.out, writable=True)
        with k.row() as row:
            for i in k.spread(site.outputs.out.spec.width):
                out[row, i] = where(k.step.is_long(row) == 1, inputs.long[row, i], inputs.short[row, i])
        return [k.launch()]


def cases() -> Iterator[Case]:
    from infer.conformance import Case

    yield Case("positions", ByPosition(3), (Vector(5),))
    yield Case("positions", ByLength(16), (Rows(131), Rows(131)))
