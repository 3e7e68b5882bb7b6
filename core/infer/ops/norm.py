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
    """Trace 1 / RMS for each of several runs of `size` values."""
    squares = [k.variable(0.0) for _ in runs]
    for i in k.spread(size):
        for total, element in zip(squares, runs, strict=True):
            x = element(i)
            total.value += x * x
    return [1.0 / sqrt(total / size + eps) for total in k.reduce_each("add", [total.value for total in squares])]


@dataclass(frozen=True)
class RmsNorm(Op):
    """RMS normalisation. Each run of x that is as long as the weight, such as a head, is normalised by itself."""

    eps: float

    def compute(self, step: StepTable, x: Floats, weight: Floats) -> list[Floats]:
        return [normalize(x, weight, self.eps)]

    def launches(self, site: Site[RmsNorm], schedule: Schedule) -> list[Launch]:
        k = RowKernel("rms_norm", schedule)
        out = k.floats(site.outputs.out, writable=True)
        inputs = k.bind(site.inputs)
        size = site.inputs.weight.spec.width
        with k.row() as row:
            start = k.group_x * size
            (scale,) = inverse_rms(k, [lambda i: inputs.x[row, start + i]], size, self.eps)
            for i in k.spread(size):
                out[row, start + i] = inputs.x[row, start + i] * scale * inputs.weight[i]
        return [k.launch(site.inputs.x.spec.width // size)]


@dataclass(frozen=True)
class AddNorm(Op):
    """Gives residual + x, and the RMS norm of that sum. With an `x_weight`, x is normalised before it is added."""

    output_names = ("total", "normed")

    eps: float

    def widths(self, residual: int, x: int, *weights: int) -> tuple[int, ...]:
        return residual, x

    def options_in_use(self, site: Site[AddNorm]) -> set[str]:
        return super().options_in_use(site) | ({"first_norm"} if site.inputs.x_weight else set())

    def compute(
        self, step: StepTable, residual: Floats, x: Floats, weight: Floats, x_weight: Floats | None = None
    ) -> list[Floats]:
        total = residual + (x if x_weight is None else normalize(x, x_weight, self.eps))
        return [total, normalize(total, weight, self.eps)]

    def launches(self, site: Site[AddNorm], schedule: Schedule) -> list[Launch]:
        k = RowKernel("add_norm", schedule)
        inputs = k.bind(site.inputs)
        outputs = k.bind(site.outputs, writable=True)
        width = site.inputs.residual.spec.width
        with k.row() as row:
            (x_scale,) = inverse_rms(k, [lambda i: inputs.x[row, i]], width, self.eps) if inputs.x_weight else [1.0]

            def total(i: Int) -> Float:
                if inputs.x_weight:
                    return inputs.residual[row, i] + inputs.x[row, i] * x_scale * inputs.x_weight[i]
                return inputs.residual[row, i] + inputs.x[row, i]

            (scale,) = inverse_rms(k, [total], width, self.eps)
            for i in k.spread(width):
                normed = total(i) * scale * inputs.weight[i]
                outputs.total[row, i] = total(i)
                outputs.normed[row, i] = normed
        return [k.launch()]


@dataclass(frozen=True)
class LayerNorm(Op):
    """Layer normalisation of each row, with a weight and a bias."""

    eps: float

    def compute(self, step: StepTable, x: Floats, weight: Floats, bias: Floats) -> list[Floats]:
        return [normalize(x - x.mean(axis=-1, keepdims=True), weight, self.eps) + bias]

    def launches(self, site: Site[LayerNorm], schedule: Schedule) -> list[Launch]:
        k = RowKernel("layer_norm", schedule)
        out = k.floats(site.outputs.out, writable=True)
        inputs = k.bind(site.inputs)
        width = site.inputs.x.spec.width
        with k.row() as row:
            mean = k.sum_over(width, lambda i: inputs.x[row, i]) / width
            (scale,) = inverse_rms(k, [lambda i: inputs.x[row, i] - mean], width, self.eps)
            for i in k.spread(width):
                out[row, i] = (inputs.x[row, i] - mean) * scale * inputs.weight[i] + inputs.bias[i]
        return [k.launch()]
