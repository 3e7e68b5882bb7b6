"""Products with weight matrices, which are [outputs, inputs]."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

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
    weight, total = k.matrix(matrix), k.variable(0.0)
    for i in k.spread(matrix.spec.columns):
        total.value += x[row, start + i] * weight(output, i)
    return k.reduce("add", total.value)


class _Product(Op):
    def work(self, site: Site[Any], positions: int) -> int:
        return sum(matrix.spec.rows * matrix.spec.columns for matrix in site.inputs[1:])


@dataclass(frozen=True)
class MatMul(_Product):
    """(x, *matrices) to a product with each. They share a launch, and each keeps its own format."""

    input_names = ("x", "*weights")
    output_names = ("*products",)

    def widths(self, *inputs: int) -> tuple[int, ...]:
        return inputs[1:]

    def compute(self, step: StepTable, *inputs: Floats) -> list[Floats]:
        return [product(inputs[0], matrix) for matrix in inputs[1:]]

    def launches(self, site: Site[MatMul], schedule: Schedule) -> list[Launch]:
        k = RowKernel("matmul", schedule)
        x, start = k.floats(site.inputs[0]), 0
        with k.row() as row:
            for matrix, result in zip(site.inputs[1:], site.outputs, strict=True):
                out, output = k.floats(result, writable=True), k.group_x - start
                with k.when((output >= 0) & (output < matrix.spec.rows)):
                    total = dot(k, x, row, matrix, output)
                    with k.when(k.local == 0):
                        out[row, output] = total
                start += matrix.spec.rows
        return [k.launch(start)]


@dataclass(frozen=True)
class GatedMatMul(_Product):
    """(x, gate, up) to activation(x · gate) * (x · up)."""

    input_names = ("x", "gate", "up")

    activation: Callable[[Float], Float]

    def widths(self, *inputs: int) -> tuple[int, ...]:
        return inputs[1:2]

    def compute(self, step: StepTable, *inputs: Floats) -> list[Floats]:
        x, gate, up = inputs
        return [self.activation(product(x, gate)) * product(x, up)]

    def launches(self, site: Site[GatedMatMul], schedule: Schedule) -> list[Launch]:
        k = RowKernel("gated_matmul", schedule)
        x, out = k.floats(site.inputs[0]), k.floats(site.outputs[0], writable=True)
        with k.row() as row:
            gate, up = (dot(k, x, row, matrix, k.group_x) for matrix in site.inputs[1:])
            with k.when(k.local == 0):
                out[row, k.group_x] = self.activation(gate) * up
        return [k.launch(site.outputs[0].spec.width)]
