"""Qwen2 is Llama with biases on Q, K and V. Qwen3 has a norm on query and key heads instead, and may have experts."""

from __future__ import annotations

from dataclasses import replace

from infer import layers as nn
from infer.architecture import Architecture, Weights
from infer.layers import Step, Tensor
from infer_architectures.qwen_config import Qwen2Config, Qwen3Config, Qwen3MoeConfig, QwenConfig


def attention(x: Tensor, w: Weights, config: QwenConfig) -> Tensor:
    q, k, v = (nn.heads(x @ weight, config.head_dim) for weight in (w.q, w.k, w.v))
    if config.has_qk_norm:
        q = nn.rms_norm(q, w.q_norm, config.eps)
        k = nn.rms_norm(k, w.k_norm, config.eps)
    return nn.attend(nn.rope(q, config.rope), nn.rope(k, config.rope), v, window=config.window_of(w.index)) @ w.out


def feed_forward(x: Tensor, w: Weights, config: QwenConfig) -> Tensor:
    if isinstance(config, Qwen3MoeConfig) and config.has_experts(w.index):
        return nn.mix_experts(x, nn.route(x @ w.router, config), w)
    return nn.gated_mlp(x, w)


def block(x: Tensor, w: Weights, config: QwenConfig) -> Tensor:
    x += attention(nn.rms_norm(x, w.attention_norm, config.eps), w, config)
    return x + feed_forward(nn.rms_norm(x, w.mlp_norm, config.eps), w, config)


def forward(w: Weights, config: QwenConfig, step: Step) -> Tensor:
    x = nn.embed(step, w.embed)
    for layer in w.layers:
        x = block(x, layer, config)
    return nn.conclude(x, w, config)


QWEN2 = Architecture(
    name="qwen2",
    model_types=("qwen2",),
    config=Qwen2Config,
    tensors=nn.DECODER_TENSORS,
    forward=forward,
    arrange=nn.decoder_tensors,
    tiny=nn.TINY_DECODER,
    default_model="Qwen/Qwen2.5-1.5B-Instruct-GGUF:Q4_K_M",
)
QWEN3 = replace(
    QWEN2,
    name="qwen3",
    model_types=("qwen3",),
    config=Qwen3Config,
    tensors=nn.DECODER_TENSORS | nn.QK_NORMS,
    default_model="Qwen/Qwen3-4B-GGUF:Q4_K_M",
)
QWEN3MOE = replace(
    QWEN3,
    name="qwen3moe",
    model_types=("qwen3_moe",),
    config=Qwen3MoeConfig,
    tensors=nn.DECODER_TENSORS | nn.QK_NORMS | nn.expert_names(),
    arrange=nn.mixture_tensors,
    tiny=nn.TINY_DECODER | nn.TINY_MIXTURE,
    default_model="Qwen/Qwen3-30B-A3B-GGUF:Q4_K_M",
)
