"""Ops that only move values."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from infer.kernels import Launch, Site
from infer.lang import Schedule, where
from infer.ops.base import Floats, Op, RowKernel
from infer.step import StepTable


@dataclass(frozen=True)
class Embed(Op):
    """Each token's row of a table, or zeros if the table is a piece that does not have it."""

    width: int
    first: int = 0
    """The token of the table's first row."""

    def widths(self, *inputs: int) -> tuple[int, ...]:
        return (self.width,)

    def compute(self, step: StepTable, *inputs: Floats) -> list[Floats]:
        (table,), index = inputs, step.token(np.arange(step.rows)) - self.first
        inside = (index >= 0) & (index < len(table))
        return [np.where(inside[:, None], table[np.where(inside, index, 0)], 0)]

    def launches(self, site: Site[Embed], schedule: Schedule) -> list[Launch]:
        k = RowKernel("embed", schedule)
        table, out = k.matrix(site.inputs[0]), k.floats(site.outputs[0], writable=True)
        with k.row() as row:
            index = k.step.token(row) - self.first
            inside = (index >= 0) & (index < site.inputs[0].spec.rows)
            for i in k.spread(self.width):
                out[row, i] = where(inside, table(where(inside, index, 0), i), 0.0)
        return [k.launch()]


@dataclass(frozen=True)
class Select(Op):
    """The rows of the body that the head continues."""

    def widths(self, *inputs: int) -> tuple[int, ...]:
        return inputs

    def compute(self, step: StepTable, *inputs: Floats) -> list[Floats]:
        return [inputs[0][step.source(np.arange(step.rows))]]

    def launches(self, site: Site[Select], schedule: Schedule) -> list[Launch]:
        k = RowKernel("select_rows", schedule)
        x, out = k.floats(site.inputs[0]), k.floats(site.outputs[0], writable=True)
        with k.row() as row:
            source = k.step.source(row)
            for i in k.spread(site.outputs[0].spec.width):
                out[row, i] = x[source, i]
        return [k.launch()]


@dataclass(frozen=True)
class Concatenate(Op):
    """Rows side by side."""

    def widths(self, *inputs: int) -> tuple[int, ...]:
        return (sum(inputs),)

    def compute(self, step: StepTable, *inputs: Floats) -> list[Floats]:
        return [np.hstack(inputs)]

    def launches(self, site: Site[Concatenate], schedule: Schedule) -> list[Launch]:
        k = RowKernel("concatenate", schedule)
        out, width, start = k.floats(site.outputs[0], writable=True), site.outputs[0].spec.width, 0
        with k.row() as row:
            for i in k.columns(width):
                for operand in site.inputs:
                    with k.when((i >= start) & (i < start + operand.spec.width)):
                        out[row, i] = k.floats(operand)[row, i - start]
                    start += operand.spec.width
        return [k.launch(k.groups_for(width))]
