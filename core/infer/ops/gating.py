"""How a gated MLP joins its gate and up projections. A formula is written once, for NumPy and for kernels."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from infer.lang import Float, where
from infer.ops.elementwise import sigmoid


@dataclass(frozen=True)
class Gating:
    """`formula(gate, up, *constants)`, which takes the place of activation(gate) * up."""

    formula: Callable[..., Float]
    constants: tuple[float, ...] = ()


def clamped_swiglu(gate: Float, up: Float, alpha: float, limit: float) -> Float:
    """gate · sigmoid(alpha · gate) · (up + 1), with gate at most `limit` and up within ±`limit`. A NaN stays a NaN."""
    gate = where(gate > limit, limit, gate)
    up = where(up > limit, limit, where(up < -limit, -limit, up))
    return gate * sigmoid(alpha * gate) * (up + 1.0)


def gated(activation: Callable[[Float], Float] | Gating, gate: Float, up: Float) -> Float:
    """The input of a gated MLP's down projection."""
    if isinstance(activation, Gating):
        return activation.formula(gate, up, *activation.constants)
    return activation(gate) * up
