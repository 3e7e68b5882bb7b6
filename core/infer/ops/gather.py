"""Ops that pick rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from infer.kernels import Launch, Site
from infer.lang import Schedule
from infer.ops.base import Floats, Op, RowKernel
from infer.step import StepTable


@dataclass(frozen=True)
class Embed(Op):
    """Each token's row of a table."""

    width: int

    def widths(self, *inputs: int) -> tuple[int, ...]:
        return (self.width,)

    def compute(self, step: StepTable, *inputs: Floats) -> list[Floats]:
        return [inputs[0][step.token(np.arange(step.rows))]]

    def launches(self, site: Site[Embed], schedule: Schedule) -> list[Launch]:
        k = RowKernel("embed", schedule)
        table, out = k.matrix(site.inputs[0]), k.floats(site.outputs[0], writable=True)
        with k.row() as row:
            token = k.step.token(row)
            for i in k.spread(self.width):
                out[row, i] = table(token, i)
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
