"""Products with weight matrices, which are [outputs, inputs]."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from infer.kernels import Launch, Operand, Site
from infer.lang import Array, Float, Int, Schedule
from infer.ops.base import Floats, Op, RowKernel
from infer.step import StepTable
from infer.tensor import Matrix


def product(x: Floats, matrix: Floats) -> Floats:
    # A row at a time, so that the order of summation does not depend on the batch.
    return np.stack([matrix @ row for row in x])


def dot(k: RowKernel, x: Array, row: Int, matrix: Operand[Matrix], output: Int, start: Int = 0) -> Float:
    """Traces one output, from the activations at `start` in a row."""
    weight = k.matrix(matrix)
    return k.sum_over(matrix.spec.columns, lambda i: x[row, start + i] * weight(output, i))


@dataclass(frozen=True)
class MatMul(Op):
    """Multiplies x by each of several matrices. They share a launch, and each keeps its own format."""

    output_names = ("*products",)

    def widths(self, x: int, *weights: int) -> tuple[int, ...]:
        return weights

    def work(self, site: Site[MatMul], positions: int) -> int:
        return sum(matrix.spec.rows * matrix.spec.columns for matrix in site.inputs.weights)

    def compute(self, step: StepTable, x: Floats, *weights: Floats) -> list[Floats]:
        return [product(x, matrix) for matrix in weights]

    def launches(self, site: Site[MatMul], schedule: Schedule) -> list[Launch]:
        k = RowKernel("matmul", schedule)
        x = k.floats(site.inputs.x)
        start = 0
        with k.row() as row:
            for matrix, result in zip(site.inputs.weights, site.outputs.products, strict=True):
                out = k.floats(result, writable=True)
                output = k.group_x - start
                with k.when((output >= 0) & (output < matrix.spec.rows)):
                    total = dot(k, x, row, matrix, output)
                    with k.when(k.local == 0):
                        out[row, output] = total
                start += matrix.spec.rows
        return [k.launch(start)]


@dataclass(frozen=True)
class GatedMatMul(Op):
    """The first half of a gated MLP: activation(x · gate) * (x · up)."""

    activation: Callable[[Float], Float]

    def widths(self, x: int, gate: int, up: int) -> tuple[int, ...]:
        return (gate,)

    def work(self, site: Site[GatedMatMul], positions: int) -> int:
        return sum(matrix.spec.rows * matrix.spec.columns for matrix in (site.inputs.gate, site.inputs.up))

    def compute(self, step: StepTable, x: Floats, gate: Floats, up: Floats) -> list[Floats]:
        return [self.activation(product(x, gate)) * product(x, up)]

    def launches(self, site: Site[GatedMatMul], schedule: Schedule) -> list[Launch]:
        k = RowKernel("gated_matmul", schedule)
        x = k.floats(site.inputs.x)
        out = k.floats(site.outputs.out, writable=True)
        with k.row() as row:
            gate, up = (dot(k, x, row, matrix, k.group_x) for matrix in (site.inputs.gate, site.inputs.up))
            with k.when(k.local == 0):
                out[row, k.group_x] = self.activation(gate) * up
        return [k.launch(site.outputs.out.spec.width)]
