"""Arithmetic on each element alone. A formula is written once, for NumPy and for kernels."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from infer.kernels import Launch, Site
from infer.lang import Float, Schedule, exp, maximum, minimum, tanh, where
from infer.ops.base import Floats, Op, RowKernel
from infer.step import StepTable


def sigmoid(x: Float) -> Float:
    return 1.0 / (1.0 + exp(minimum(-x, 88.0)))


def softplus(x: Float) -> Float:
    """log(1 + eˣ). The logarithm is a series, because a GPU's own is poor just above 1."""
    small = exp(-abs(x))
    s = small / (2.0 + small)
    series: Float = 0.0
    for n in range(13, 0, -2):
        series = series * (s * s) + 2.0 / n
    return maximum(x, 0.0) + s * series


def silu(x: Float) -> Float:
    return x / (1.0 + exp(minimum(-x, 88.0)))


def gelu(x: Float) -> Float:
    """The tanh approximation of GELU."""
    return 0.5 * x * (1.0 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def exact_gelu(x: Float) -> Float:
    """x · Φ(x), by formula 7.1.26 of Abramowitz and Stegun, whose error in Φ is below 1e-7."""
    t = 1.0 / (1.0 + 0.3275911 / math.sqrt(2) * abs(x))
    series: Float = 0.0
    for coefficient in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = (series + coefficient) * t
    tail = 0.5 * series * exp(-0.5 * x * x)
    return x * where(x < 0.0, tail, 1.0 - tail)


def soft_cap(x: Float, cap: float) -> Float:
    return cap * tanh(x / cap)


@dataclass(frozen=True)
class Chain:
    """A formula whose input number `at` is the result of another, which takes `count` inputs in its place."""

    outer: Elementwise
    at: int
    inner: Elementwise
    count: int

    def __call__(self, *inputs: Float) -> Float:
        inner = self.inner.formula(*inputs[self.at : self.at + self.count], *self.inner.constants)
        return self.outer.formula(*inputs[: self.at], inner, *inputs[self.at + self.count :], *self.outer.constants)


@dataclass(frozen=True)
class Elementwise(Op):
    """Applies `formula(*operands, *constants)`. A vector is broadcast over rows, and a width of 1 over columns."""

    formula: Callable[..., Float]
    constants: tuple[float, ...] = ()

    def widths(self, *inputs: int) -> tuple[int, ...]:
        if len(set(inputs) - {1}) > 1:
            raise ValueError(f"{self.formula.__name__} cannot take inputs of widths {inputs}")
        return (max(inputs),)

    def compute(self, step: StepTable, *operands: Floats) -> list[Floats]:
        return [self.formula(*operands, *self.constants)]

    def launches(self, site: Site[Elementwise], schedule: Schedule) -> list[Launch]:
        k = RowKernel("elementwise", schedule)
        inputs = k.bind(site.inputs)
        out = k.floats(site.outputs.out, writable=True)
        widths = [operand.spec.width for operand in site.inputs]
        with k.row() as row:
            for i in k.columns(site.outputs.out.spec.width):
                values = (x[row, 0 if width == 1 else i] for x, width in zip(inputs, widths, strict=True))
                out[row, i] = self.formula(*values, *self.constants)
        return [k.launch(k.groups_for(site.outputs.out.spec.width))]
