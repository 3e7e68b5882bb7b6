"""Arithmetic on each element alone. A formula is written once, for NumPy and for kernels."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from infer.kernels import Launch, Site
from infer.lang import Float, Schedule, exp, minimum, tanh
from infer.ops.base import Floats, Op, RowKernel
from infer.step import StepTable


def silu(x: Float) -> Float:
    return x / (1.0 + exp(minimum(-x, 88.0)))


def gelu(x: Float) -> Float:
    """The tanh form."""
    return 0.5 * x * (1.0 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def soft_cap(x: Float, cap: float) -> Float:
    return cap * tanh(x / cap)


@dataclass(frozen=True)
class Elementwise(Op):
    """`formula(*inputs, *constants)`. Inputs are activations, or vectors that apply to every row."""

    formula: Callable[..., Float]
    constants: tuple[float, ...] = ()

    def widths(self, *inputs: int) -> tuple[int, ...]:
        if len(set(inputs)) > 1:
            raise ValueError(f"{self.formula.__name__} cannot take inputs of widths {inputs}")
        return inputs[:1]

    def compute(self, step: StepTable, *inputs: Floats) -> list[Floats]:
        return [self.formula(*inputs, *self.constants)]

    def launches(self, site: Site[Elementwise], schedule: Schedule) -> list[Launch]:
        k = RowKernel("elementwise", schedule)
        inputs, out = [k.floats(operand) for operand in site.inputs], k.floats(site.outputs[0], writable=True)
        with k.row() as row:
            for i in k.columns(site.outputs[0].spec.width):
                out[row, i] = self.formula(*(x[row, i] for x in inputs), *self.constants)
        return [k.launch(k.groups_for(site.outputs[0].spec.width))]
