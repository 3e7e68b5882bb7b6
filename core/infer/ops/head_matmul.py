"""A product in which each head has a matrix of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from infer.kernels import Launch, Site
from infer.lang import Schedule, minimum
from infer.ops.base import Floats, Op, RowKernel
from infer.step import StepTable
from infer.tensor import Matrix, Rows, Spec

_LANES = 8
"""Invocations that share the sum of one output."""
_ROWS = 8
"""Rows that share each read of a weight."""


@dataclass(frozen=True)
class HeadMatMul(Op):
    """A block-diagonal product: x is [heads, head_dim], and the matrix is a stack of [heads, outputs, inputs].

    If a head has more dimensions than its matrix has inputs, the later ones are passed over.
    """

    heads: int

    def widths(self, x: int, matrix: int) -> tuple[int, ...]:
        return (matrix,)

    def work(self, site: Site[HeadMatMul], positions: int) -> int:
        matrix: Matrix = site.inputs.matrix.spec
        return matrix.rows * matrix.columns

    def shrunk(self, inputs: Sequence[Spec]) -> tuple[Op, Sequence[Spec]]:
        x, matrix = inputs
        assert isinstance(x, Rows)
        assert isinstance(matrix, Matrix)
        heads = min(self.heads, 2)
        smaller = replace(matrix, rows=matrix.rows // self.heads * heads)
        return replace(self, heads=heads), [Rows(x.width // self.heads * heads), smaller]

    def compute(self, step: StepTable, x: Floats, matrix: Floats) -> list[Floats]:
        columns = matrix.shape[1]
        stack = matrix.reshape(self.heads, -1, columns)
        # A row at a time, so that the order of summation does not depend on the batch.
        return [np.stack([(stack @ row.reshape(self.heads, -1, 1)[:, :columns]).ravel() for row in x])]

    def launches(self, site: Site[HeadMatMul], schedule: Schedule) -> list[Launch]:
        k = RowKernel("head_matmul", schedule)
        x = k.floats(site.inputs.x)
        weight = k.matrix(site.inputs.matrix)
        out = k.floats(site.outputs.out, writable=True)
        matrix = site.inputs.matrix.spec
        head_dim = site.inputs.x.spec.width // self.heads
        lanes = min(_LANES, k.workgroup)
        outputs_per_group = k.workgroup // lanes
        rows_per_group = min(_ROWS, site.max_rows)
        with k.rows(rows_per_group) as rows:
            wanted = k.group_x * outputs_per_group + k.local // lanes
            output = minimum(wanted, matrix.rows - 1)
            start = output // (matrix.rows // self.heads) * head_dim
            sums = [k.variable(0.0) for _ in rows]
            for i in k.loop(k.local % lanes, matrix.columns, lanes):
                factor = weight(output, i)
                for total, row in zip(sums, rows, strict=True):
                    total.value += x[row, start + i] * factor
            totals = k.sum_lanes([total.value for total in sums], lanes)
            for n, (row, result) in enumerate(zip(rows, totals, strict=True)):
                is_own = (wanted < matrix.rows) & (rows[0] + n < k.step.rows)
                with k.when(is_own & (k.local % lanes == 0)):
                    out[row, output] = result
        return [k.launch(-(-matrix.rows // outputs_per_group), rows_per_group)]
