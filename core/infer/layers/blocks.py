"""Blocks that many architectures have unchanged."""

from __future__ import annotations

from collections.abc import Callable

from infer.architecture import Weights
from infer.graph.builder import Tensor
from infer.layers.functions import silu


def gated_mlp(x: Tensor, w: Weights, activation: Callable[[Tensor], Tensor] = silu) -> Tensor:
    return (activation(x @ w.gate) * (x @ w.up)) @ w.down
