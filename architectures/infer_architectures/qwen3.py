"""Qwen3, dense: Llama with a norm on each query and key head."""

from __future__ import annotations

from typing import Literal

from infer.architecture import Architecture, Weights
from infer.config import size
from infer.layers import (
    DECODER_TENSORS,
    QK_NORMS,
    DecoderConfig,
    Step,
    Tensor,
    attend,
    embed,
    gated_mlp,
    heads,
    rms_norm,
    rope,
)


class Qwen3Config(DecoderConfig):
    stated_head_dim: int | None = size("head_dim", "attention.key_length", default=128)
    hidden_act: Literal["silu", "swish"] = "silu"
    use_sliding_window: Literal[False] = False
    layer_types: tuple[Literal["full_attention"], ...] = ()


def attention(x: Tensor, w: Weights, config: Qwen3Config) -> Tensor:
    q = rms_norm(heads(x @ w.q, config.head_dim), w.q_norm, config.eps)
    k = rms_norm(heads(x @ w.k, config.head_dim), w.k_norm, config.eps)
    v = heads(x @ w.v, config.head_dim)
    return attend(rope(q, config.rope), rope(k, config.rope), v) @ w.out


def forward(w: Weights, config: Qwen3Config, step: Step) -> Tensor:
    x = embed(step, w.embed)
    for layer in w.layers:
        x += attention(rms_norm(x, layer.attention_norm, config.eps), layer, config)
        x += gated_mlp(rms_norm(x, layer.mlp_norm, config.eps), layer)
    return rms_norm(x, w.norm, config.eps) @ w.head


QWEN3 = Architecture(
    name="qwen3",
    model_types=("qwen3",),
    config=Qwen3Config,
    tensors=DECODER_TENSORS | QK_NORMS,
    forward=forward,
    default_model="Qwen/Qwen3-4B-GGUF:Q4_K_M",
)
