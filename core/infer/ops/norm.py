"""Normalisation, alone and after a residual sum."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from infer.kernels import Launch, Site
from infer.lang import Float, Int, Kernel, Schedule, sqrt
from infer.ops.base import Floats, Op, RowKernel
from infer.step import StepTable


def normalize(x: Floats, weight: Floats, eps: float) -> Floats:
    runs = x.reshape(len(x), -1, len(weight))
    normed: Floats = runs / np.sqrt(np.mean(runs * runs, axis=-1, keepdims=True) + eps) * weight
    return normed.reshape(x.shape)


def inverse_rms(k: Kernel, runs: Sequence[Callable[[Int], Float]], size: int, eps: float) -> list[Float]:
    """For each of several runs of `size` values."""
    squares = [k.variable(0.0) for _ in runs]
    for i in k.spread(size):
        for total, element in zip(squares, runs, strict=True):
            x = element(i)
            total.value += x * x
    return [1.0 / sqrt(total / size + eps) for total in k.reduce_each("add", [total.value for total in squares])]


@dataclass(frozen=True)
class RmsNorm(Op):
    """(x, weight). Each run of x that is as long as the weight is normalised by itself."""

    input_names = ("x", "weight")

    eps: float

    def widths(self, *inputs: int) -> tuple[int, ...]:
        return inputs[:1]

    def compute(self, step: StepTable, *inputs: Floats) -> list[Floats]:
        x, weight = inputs
        return [normalize(x, weight, self.eps)]

    def launches(self, site: Site[RmsNorm], schedule: Schedule) -> list[Launch]:
        k = RowKernel("rms_norm", schedule)
        (x, weight), out = map(k.floats, site.inputs), k.floats(site.outputs[0], writable=True)
        width, size = (operand.spec.width for operand in site.inputs)
        with k.row() as row:
            start = k.group_x * size
            (scale,) = inverse_rms(k, [lambda i: x[row, start + i]], size, self.eps)
            for i in k.spread(size):
                out[row, start + i] = x[row, start + i] * scale * weight[i]
        return [k.launch(width // size)]


@dataclass(frozen=True)
class AddNorm(Op):
    """(a, b, weight) to (a + b, its norm). Given a fourth input, b is first normalised with that weight."""

    input_names = ("residual", "x", "weight", "x_weight")
    output_names = ("total", "normed")

    eps: float

    def widths(self, *inputs: int) -> tuple[int, ...]:
        return inputs[:2]

    def options_in_use(self, site: Site[AddNorm]) -> set[str]:
        return super().options_in_use(site) | ({"first_norm"} if len(site.inputs) > 3 else set())

    def compute(self, step: StepTable, *inputs: Floats) -> list[Floats]:
        a, b, weight, *first = inputs
        total = a + (normalize(b, first[0], self.eps) if first else b)
        return [total, normalize(total, weight, self.eps)]

    def launches(self, site: Site[AddNorm], schedule: Schedule) -> list[Launch]:
        k = RowKernel("add_norm", schedule)
        a, b, weight, *first = map(k.floats, site.inputs)
        total, out = (k.floats(operand, writable=True) for operand in site.outputs)
        width = site.inputs[0].spec.width
        with k.row() as row:
            (b_scale,) = inverse_rms(k, [lambda i: b[row, i]], width, self.eps) if first else [1.0]

            def summed(i: Int) -> Float:
                return a[row, i] + (b[row, i] * b_scale * first[0][i] if first else b[row, i])

            (scale,) = inverse_rms(k, [summed], width, self.eps)
            for i in k.spread(width):
                total[row, i], out[row, i] = summed(i), summed(i) * scale * weight[i]
        return [k.launch()]


@dataclass(frozen=True)
class LayerNorm(Op):
    """(x, weight, bias)"""

    input_names = ("x", "weight", "bias")

    eps: float

    def widths(self, *inputs: int) -> tuple[int, ...]:
        return inputs[:1]

    def compute(self, step: StepTable, *inputs: Floats) -> list[Floats]:
        x, weight, bias = inputs
        return [normalize(x - x.mean(axis=-1, keepdims=True), weight, self.eps) + bias]

    def launches(self, site: Site[LayerNorm], schedule: Schedule) -> list[Launch]:
        k = RowKernel("layer_norm", schedule)
        (x, weight, bias), out = map(k.floats, site.inputs), k.floats(site.outputs[0], writable=True)
        width = site.inputs[0].spec.width
        with k.row() as row:
            total = k.variable(0.0)
            for i in k.spread(width):
                total.value += x[row, i]
            mean = k.reduce("add", total.value) / width
            (scale,) = inverse_rms(k, [lambda i: x[row, i] - mean], width, self.eps)
            for i in k.spread(width):
                out[row, i] = (x[row, i] - mean) * scale * weight[i] + bias[i]
        return [k.launch()]
