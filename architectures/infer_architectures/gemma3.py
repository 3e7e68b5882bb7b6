"""Gemma 3, text: windowed and global layers, with a norm on both sides of each block."""

from __future__ import annotations

import math
import re
from dataclasses import replace

from infer.architecture import Architecture, Name, Weights
from infer.layers import (
    DECODER_TENSORS,
    QK_NORMS,
    TINY_DECODER,
    Step,
    Tensor,
    attend,
    embed,
    gated_mlp,
    gelu,
    heads,
    rms_norm,
    rope,
    soft_cap,
)
from infer_architectures.gemma_config import Gemma3Config

_NORMS = {
    entry: Name(f"model.layers.{{}}.{hf}_layernorm.weight", f"blk.{{}}.{gguf}_norm.weight", ("width",))
    for entry, hf, gguf in [
        ("post_attention_norm", "post_attention", "post_attention"),
        ("mlp_norm", "pre_feedforward", "ffn"),
        ("post_mlp_norm", "post_feedforward", "post_ffw"),
    ]
}
# Every norm multiplies by 1 + w.
TENSORS = {
    entry: replace(name, hf_offset=1.0) if entry.endswith("norm") else name
    for entry, name in (DECODER_TENSORS | QK_NORMS | _NORMS).items()
}


def attention(x: Tensor, w: Weights, config: Gemma3Config) -> Tensor:
    window = config.window_of(w.index)
    rotary = config.local_rope if window else config.rope
    q = rms_norm(heads(x @ w.q, config.head_dim), w.q_norm, config.eps)
    k = rms_norm(heads(x @ w.k, config.head_dim), w.k_norm, config.eps)
    v = heads(x @ w.v, config.head_dim)
    return attend(rope(q, rotary), rope(k, rotary), v, scale=config.query_scale, window=window) @ w.out


def forward(w: Weights, config: Gemma3Config, step: Step) -> Tensor:
    x = embed(step, w.embed) * math.sqrt(config.width)
    for layer in w.layers:
        attended = attention(rms_norm(x, layer.attention_norm, config.eps), layer, config)
        x += rms_norm(attended, layer.post_attention_norm, config.eps)
        mixed = gated_mlp(rms_norm(x, layer.mlp_norm, config.eps), layer, gelu)
        x += rms_norm(mixed, layer.post_mlp_norm, config.eps)
    return soft_cap(rms_norm(x, w.norm, config.eps) @ w.head, config.logit_cap)


def text_half(name: str) -> str | None:
    """A multimodal checkpoint keeps the text model under `language_model.`, beside the vision tower."""
    if re.match(r"(model\.)?(vision_tower|multi_modal_projector)\.", name):
        return None
    return name.replace("language_model.", "", 1)


GEMMA3 = Architecture(
    name="gemma3",
    model_types=("gemma3_text", "gemma3"),
    config=Gemma3Config,
    tensors=TENSORS,
    forward=forward,
    tiny=TINY_DECODER | {"sliding_window": 9, "sliding_window_pattern": 2, "query_pre_attn_scalar": 24},
    default_model="ggml-org/gemma-3-4b-it-GGUF:Q4_K_M",
    rename=text_half,
)
