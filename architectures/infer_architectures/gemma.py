"""Gemma 2 and 3, and EmbeddingGemma: windowed and global layers, with a norm on both sides of each block."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from infer import layers as nn
from infer.architecture import Architecture, Weights
from infer.layers import Step, Tensor, layer_name
from infer_architectures.gemma_config import Gemma2Config, Gemma3Config, GemmaEmbeddingConfig
from infer_architectures.towers.hooks import GEMMA3_VISION, TINY_SIGLIP

TENSORS = {
    **nn.DECODER_TENSORS,
    **nn.QK_NORMS,
    "post_attention_norm": layer_name("post_attention_layernorm", "post_attention_norm", "width"),
    "mlp_norm": layer_name("pre_feedforward_layernorm", "ffn_norm", "width"),
    "post_mlp_norm": layer_name("post_feedforward_layernorm", "post_ffw_norm", "width"),
}


def attention(x: Tensor, w: Weights, config: Gemma3Config) -> Tensor:
    q, k, v = (nn.heads(x @ weight, config.head_dim) for weight in (w.q, w.k, w.v))
    if config.has_qk_norm:
        q = nn.rms_norm(q, w.q_norm, config.eps)
        k = nn.rms_norm(k, w.k_norm, config.eps)
    q, k = (nn.rope(each, config.rope if config.is_global(w.index) else config.local_rope) for each in (q, k))
    return nn.attend(
        q,
        k,
        v,
        scale=config.query_scale,
        window=config.window_of(w.index),
        cap=config.attention_cap,
        causal=config.causal,
        bidirectional_images=config.takes_images,
    )


def forward(w: Weights, config: Gemma3Config, step: Step) -> Tensor:
    x = nn.embed(step, w.embed) * math.sqrt(config.width)
    if config.takes_images:
        x = nn.overlay(x, "image")
    for layer in w.layers:
        attended = attention(nn.rms_norm(x, layer.attention_norm, config.eps), layer, config) @ layer.out
        x += nn.rms_norm(attended, layer.post_attention_norm, config.eps)
        mixed = nn.gated_mlp(nn.rms_norm(x, layer.mlp_norm, config.eps), layer, nn.gelu)
        x += nn.rms_norm(mixed, layer.post_mlp_norm, config.eps)
    return nn.soft_cap(nn.conclude(x, w, config), None if config.pooling else config.logit_cap)


def is_bidirectional(config: Mapping[str, Any]) -> bool:
    return config.get("use_bidirectional_attention") is True


_TINY = nn.TINY_DECODER | {"sliding_window": 9, "sliding_window_pattern": 2, "query_pre_attn_scalar": 24}

GEMMA3 = Architecture(
    name="gemma3",
    model_types=("gemma3_text", "gemma3"),
    claims=lambda config: not is_bidirectional(config),
    config=Gemma3Config,
    # Every norm multiplies by 1 + w.
    tensors={
        entry: replace(name, hf_offset=1.0) if entry.endswith("norm") else name for entry, name in TENSORS.items()
    },
    forward=forward,
    arrange=nn.decoder_tensors,
    vision=GEMMA3_VISION,
    tiny=_TINY | {"vision_config": TINY_SIGLIP | {"image_size": 40}, "mm_tokens_per_image": 25},
    default_model="ggml-org/gemma-3-4b-it-GGUF:Q4_K_M",
)
GEMMA2 = replace(
    GEMMA3,
    name="gemma2",
    model_types=("gemma2",),
    claims=lambda config: True,
    config=Gemma2Config,
    vision=None,
    tiny=_TINY | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    default_model="bartowski/gemma-2-2b-it-GGUF:Q4_K_M",
)
GEMMA_EMBEDDING = replace(
    GEMMA3,
    name="gemma-embedding",
    claims=is_bidirectional,
    config=GemmaEmbeddingConfig,
    vision=None,
    tiny=_TINY | {"use_bidirectional_attention": True},
    default_model="ggml-org/embeddinggemma-300M-GGUF:Q8_0",
)
