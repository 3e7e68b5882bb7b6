"""Phi-3, Phi-3.5, Phi-4 and Phi-4-mini: Llama with Q, K and V in one matrix, gate and up in another, and LongRoPE."""

from __future__ import annotations

import numpy as np

from infer import layers as nn
from infer.architecture import Architecture, Constant, Tensors, Weights
from infer.layers import Step, Tensor, layer_name
from infer.ops import Angles, Rotate
from infer_architectures.phi3_config import FACTOR_TENSORS, Phi3Config
from infer_architectures.position_ops import ByLength

_APART = ("q", "k", "v", "gate", "up")
TENSORS = {
    **{entry: name for entry, name in nn.DECODER_TENSORS.items() if entry not in _APART},
    "qkv": layer_name("self_attn.qkv_proj", "attn_qkv", "qkv_width", "width"),
    "gate_up": layer_name("mlp.gate_up_proj", "ffn_up", "gate_up_width", "width"),
}


def rotary_angles(step: Step, config: Phi3Config) -> Tensor:
    """With LongRoPE, the length of the whole sequence decides which factors all its positions get."""
    pairs = config.rope.pairs(config.head_dim)

    def angles(factors: tuple[float, ...]) -> Tensor:
        frequencies = Constant("rotary frequencies", pairs, lambda: config.rope.frequencies(pairs))
        return step.apply(Angles(config.magnitude), frequencies.map(lambda plain: plain / np.array(factors or 1)))[0]

    short = angles(config.short_factor)
    return short.apply(ByLength(config.original_context), angles(config.long_factor)) if config.long_factor else short


def attention(x: Tensor, w: Weights, config: Phi3Config, angles: Tensor) -> Tensor:
    weights = nn.split(w.qkv, (config.q_width, config.kv_width, config.kv_width))
    q, k, v = (nn.heads(x @ weight, config.head_dim) for weight in weights)
    rotate = Rotate(config.head_dim, adjacent=False)
    return nn.attend(q.apply(rotate, angles), k.apply(rotate, angles), v, window=config.window) @ w.out


def mlp(x: Tensor, w: Weights) -> Tensor:
    gate, up = nn.split(w.gate_up, 2)
    return (nn.silu(x @ gate) * (x @ up)) @ w.down


def forward(w: Weights, config: Phi3Config, step: Step) -> Tensor:
    x = nn.embed(step, w.embed)
    angles = rotary_angles(step, config)
    for layer in w.layers:
        x += attention(nn.rms_norm(x, layer.attention_norm, config.eps), layer, config, angles)
        x += mlp(nn.rms_norm(x, layer.mlp_norm, config.eps), layer)
    return nn.conclude(x, w, config)


def arrange(tensors: Tensors, config: Phi3Config) -> Tensors:
    """The config has read LongRoPE's factors."""
    return nn.decoder_tensors({name: each for name, each in tensors.items() if name not in FACTOR_TENSORS}, config)


_TINY_FACTORS = {"type": "longrope", "short_factor": [1.0, 1.1, 1.2] * 4, "long_factor": [1.5, 3.0, 6.0] * 4}
PHI3 = Architecture(
    name="phi3",
    model_types=("phi3",),
    config=Phi3Config,
    tensors=TENSORS,
    forward=forward,
    arrange=arrange,
    tiny={
        **nn.TINY_DECODER,
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 16,
        "rope_scaling": _TINY_FACTORS,
    },
    default_model="unsloth/Phi-4-mini-instruct-GGUF:Q4_K_M",
)
