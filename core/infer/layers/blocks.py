"""Blocks that many architectures have unchanged."""

from __future__ import annotations

from collections.abc import Callable

from infer.architecture import Weights
from infer.graph.builder import Tensor
from infer.layers.decoder import DecoderConfig
from infer.layers.functions import rms_norm, silu
from infer.layers.pooling import pool


def gated_mlp(x: Tensor, w: Weights, activation: Callable[[Tensor], Tensor] = silu) -> Tensor:
    return (activation(x @ w.gate) * (x @ w.up)) @ w.down


def conclude(x: Tensor, w: Weights, config: DecoderConfig) -> Tensor:
    """The final norm, and then each token's logits, or an embedding model's vector."""
    x = rms_norm(x, w.norm, config.eps)
    if config.pooling is None:
        return x @ w.head
    w.skip("head")
    return pool(x, w, config.pooling)
