"""RMS normalisation, alone and after a residual sum."""

from __future__ import annotations

from collections.abc import Callable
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


def inverse_rms(k: Kernel, element: Callable[[Int], Float], size: int, eps: float) -> Float:
    squares = k.variable(0.0)
    for i in k.spread(size):
        x = element(i)
        squares.value += x * x
    return 1.0 / sqrt(k.reduce("add", squares.value) / size + eps)


@dataclass(frozen=True)
class RmsNorm(Op):
    """(x, weight). Each run of x that is as long as the weight is normalised by itself."""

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
            scale = inverse_rms(k, lambda i: x[row, start + i], size, self.eps)
            for i in k.spread(size):
                out[row, start + i] = x[row, start + i] * scale * weight[i]
        return [k.launch(width // size)]


@dataclass(frozen=True)
class AddNorm(Op):
    """(a, b, weight) to (a + b, its norm)."""

    eps: float

    def widths(self, *inputs: int) -> tuple[int, ...]:
        return inputs[:2]

    def compute(self, step: StepTable, *inputs: Floats) -> list[Floats]:
        a, b, weight = inputs
        return [a + b, normalize(a + b, weight, self.eps)]

    def launches(self, site: Site[AddNorm], schedule: Schedule) -> list[Launch]:
        k = RowKernel("add_norm", schedule)
        a, b, weight = map(k.floats, site.inputs)
        total, out = (k.floats(operand, writable=True) for operand in site.outputs)
        width = site.inputs[0].spec.width
        with k.row() as row:
            scale = inverse_rms(k, lambda i: a[row, i] + b[row, i], width, self.eps)
            for i in k.spread(width):
                total[row, i] = x = a[row, i] + b[row, i]
                out[row, i] = x * scale * weight[i]
        return [k.launch()]
