"""The poolings beyond the mean, the first token and the last, which `gather.py` has."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from infer.kernels import Launch, Site
from infer.lang import Schedule, maximum, sqrt, to_float
from infer.ops.base import Floats, Op, RowKernel
from infer.ops.gather import Average, Select
from infer.step import StepTable


@dataclass(frozen=True)
class Maximum(Average):
    """Max pooling: the largest value in each column, of the rows that `Average` would take the mean of."""

    def compute(self, step: StepTable, x: Floats) -> list[Floats]:
        ends = [(step.source(row) + 1, step.extent(row)) for row in range(step.rows)]
        return [np.stack([x[end - count : end].max(axis=0) for end, count in ends])]

    def launches(self, site: Site[Select], schedule: Schedule) -> list[Launch]:
        k = RowKernel("maximum_of_rows", schedule)
        x = k.floats(site.inputs.x)
        out = k.floats(site.outputs.out, writable=True)
        with k.row() as row:
            last = k.step.source(row)
            first = last + 1 - k.step.extent(row)
            for i in k.spread(site.inputs.x.spec.width):
                largest = k.variable(x[last, i])
                for source in k.loop(first, last):
                    largest.value = maximum(largest.value, x[source, i])
                out[row, i] = largest.value
        return [k.launch()]


@dataclass(frozen=True)
class RootOfCount(Average):
    """The square root of the number of rows that `Average` would take the mean of. It reads none of their values."""

    def widths(self, x: int) -> tuple[int, ...]:
        return (1,)

    def compute(self, step: StepTable, x: Floats) -> list[Floats]:
        return [np.sqrt(step.extent(np.arange(step.rows)), dtype=np.float32)[:, None]]

    def launches(self, site: Site[Select], schedule: Schedule) -> list[Launch]:
        k = RowKernel("root_of_count", schedule)
        out = k.floats(site.outputs.out, writable=True)
        with k.row() as row:
            for i in k.spread(1):
                out[row, i] = sqrt(to_float(k.step.extent(row)))
        return [k.launch()]


@dataclass(frozen=True)
class Ordinal(Op):
    """Each token's position, counted from 1. It is the token's weight in a weighted mean, and x is not read."""

    def widths(self, x: int) -> tuple[int, ...]:
        return (1,)

    def compute(self, step: StepTable, x: Floats) -> list[Floats]:
        return [(step.position(np.arange(step.rows)) + 1).astype(np.float32)[:, None]]

    def launches(self, site: Site[Ordinal], schedule: Schedule) -> list[Launch]:
        k = RowKernel("ordinal", schedule)
        out = k.floats(site.outputs.out, writable=True)
        with k.row() as row:
            for i in k.spread(1):
                out[row, i] = to_float(k.step.position(row) + 1)
        return [k.launch()]
