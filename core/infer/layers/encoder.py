"""The ops that only encoders need: learned positions, and pooling by the first token."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from infer.graph.builder import Step, Tensor
from infer.graph.ir import Weight
from infer.kernels import Launch, Site
from infer.lang import Schedule, minimum
from infer.ops import Average, Embed, Floats, RowKernel, Select
from infer.step import StepTable


def embed_positions(step: Step, table: Weight) -> Tensor:
    """The row of a [positions, width] table at each token's position. A later position gets the last row."""
    return step.apply(EmbedPositions(table.stored.shape[1]), table)[0]


@dataclass(frozen=True)
class EmbedPositions(Embed):
    """Looks up each token's position in a table, and not its id."""

    def compute(self, step: StepTable, *inputs: Floats) -> list[Floats]:
        return [inputs[0].take(step.position(np.arange(step.rows)), axis=0, mode="clip")]

    def launches(self, site: Site[Embed], schedule: Schedule) -> list[Launch]:
        k = RowKernel("embed_positions", schedule)
        table = k.matrix(site.inputs.table)
        out = k.floats(site.outputs.out, writable=True)
        with k.row() as row:
            position = minimum(k.step.position(row), site.inputs.table.spec.rows - 1)
            for i in k.spread(self.width):
                out[row, i] = table(position, i)
        return [k.launch()]


@dataclass(frozen=True)
class SelectFirst(Average):
    """Takes the first of the rows that `Average` would take the mean of, which is that of the CLS token."""

    def compute(self, step: StepTable, *inputs: Floats) -> list[Floats]:
        rows = np.arange(step.rows)
        return [inputs[0][step.source(rows) + 1 - step.extent(rows)]]

    def launches(self, site: Site[Select], schedule: Schedule) -> list[Launch]:
        k = RowKernel("select_first_rows", schedule)
        x = k.floats(site.inputs.x)
        out = k.floats(site.outputs.out, writable=True)
        with k.row() as row:
            first = k.step.source(row) + 1 - k.step.extent(row)
            for i in k.spread(site.inputs.x.spec.width):
                out[row, i] = x[first, i]
        return [k.launch()]
