"""Qwen3, dense: Llama with a norm on each query and key head."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from infer.architecture import Architecture, Weights
from infer.config import key
from infer.layers import (
    DECODER_TENSORS,
    QK_NORMS,
    TINY_DECODER,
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
    hf_defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 151_936,
        "head_dim": 128,
        "max_position_embeddings": 32_768,
    }

    hidden_act: Literal["silu", "swish"] = "silu"
    use_sliding_window: bool = False
    sliding_window: int = key("sliding_window", default=4096, ge=0, le=2**24)
    max_window_layers: int = 28
    """So many of the first layers have no window, unless `layer_types` lists them."""
    layer_types: tuple[Literal["sliding_attention", "full_attention"], ...] = ()

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        if len(self.layer_types) not in (0, self.layers):
            raise ValueError(f"it has {self.layers} layers and {len(self.layer_types)} layer_types")
        if "sliding_attention" in self.layer_types and not self.use_sliding_window:
            raise ValueError("its layer_types have windows, and use_sliding_window is off")
        return self

    def window_of(self, layer: int) -> int | None:
        slides = self.layer_types[layer] == "sliding_attention" if self.layer_types else layer >= self.max_window_layers
        return self.sliding_window if slides and self.use_sliding_window and self.sliding_window else None


def attention(x: Tensor, w: Weights, config: Qwen3Config) -> Tensor:
    q = rms_norm(heads(x @ w.q, config.head_dim), w.q_norm, config.eps)
    k = rms_norm(heads(x @ w.k, config.head_dim), w.k_norm, config.eps)
    v = heads(x @ w.v, config.head_dim)
    return attend(rope(q, config.rope), rope(k, config.rope), v, window=config.window_of(w.index)) @ w.out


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
    tiny=TINY_DECODER,
    default_model="Qwen/Qwen3-4B-GGUF:Q4_K_M",
)
