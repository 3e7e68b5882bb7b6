"""Qwen3.5: most layers are gated delta nets, and the rest are attention with a gate on its output."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from infer import layers as nn
from infer.architecture import Architecture, MultiTokenHead, Name, Reordering, State, Target, Weights
from infer.layers import Step, Tensor, layer_name
from infer_architectures import qwen35_mtp as mtp
from infer_architectures.qwen35_config import Qwen35Config, Qwen35MoeConfig, QwenHybridConfig, QwenHybridMoeConfig
from infer_architectures.qwen35_mlx import with_original_norms
from infer_architectures.qwen_vision import TINY_TOWER, VISION_WITHOUT_DEEPSTACK


def _tiled(source: QwenHybridConfig, target: QwenHybridConfig, length: int) -> NDArray[np.intp] | None:
    """The converter's order of the value heads, in which they cycle through the key heads.

    An axis either has one entry for each value head, or ends with all their dimensions.
    """
    if source.is_gguf or not target.delta_net.tiled or target.key_heads == target.value_heads:
        return None
    order = np.arange(length)
    values = min(length, target.value_width)
    heads = order[-values:].reshape(target.key_heads, -1, values // target.value_heads)
    return np.concatenate([order[:-values], heads.swapaxes(0, 1).ravel()])


_ROWS = Reordering("tiled", _tiled)
_COLUMNS = Reordering("tiled", _tiled, axis=-1)
_LINEAR = "model.layers.{}.linear_attn."
_QKV_Z = nn.Joined("blk.{}.attn_qkv_gate.weight", ("qkv", "z"))
_B_A = nn.Joined("blk.{}.ssm_beta_alpha.weight", ("b", "a"))
_ATTENTION = {
    **nn.DECODER_TENSORS,
    **nn.QK_NORMS,
    "q": replace(nn.DECODER_TENSORS["q"], shape=("gated_q_width", "width")),
    "mlp_norm": layer_name("post_attention_layernorm", "post_attention_norm", "width"),
}
_BY_VALUE_HEAD = {
    "qkv": layer_name("linear_attn.in_proj_qkv", "attn_qkv", "channels", "width", part_of=_QKV_Z),
    "z": layer_name("linear_attn.in_proj_z", "attn_gate", "value_width", "width", part_of=_QKV_Z),
    "a": layer_name("linear_attn.in_proj_a", "ssm_alpha", "value_heads", "width", part_of=_B_A, precision="full"),
    "b": layer_name("linear_attn.in_proj_b", "ssm_beta", "value_heads", "width", part_of=_B_A, precision="full"),
    "convolution": layer_name("linear_attn.conv1d", "ssm_conv1d", "channels", "taps", flat=True, typical=0.3),
    "minus_rates": Name(f"{_LINEAR}A_log", "blk.{}.ssm_a", ("value_heads",), from_hf=lambda a: -np.exp(a), typical=-1),
    "time_biases": Name(f"{_LINEAR}dt_bias", "blk.{}.ssm_dt.bias", ("value_heads",), typical=-2),
}
TENSORS = {
    # These norms multiply by 1 + w.
    **{entry: replace(name, hf_offset=1.0) if entry.endswith("norm") else name for entry, name in _ATTENTION.items()},
    **{entry: replace(name, reordering=_ROWS) for entry, name in _BY_VALUE_HEAD.items()},
    "linear_norm": layer_name("linear_attn.norm", "ssm_norm", "value_dim"),
    "linear_out": layer_name("linear_attn.out_proj", "ssm_out", "width", "value_width", reordering=_COLUMNS),
}
_SHARED_EXPERT = {
    "gate": layer_name("mlp.shared_expert.gate_proj", "ffn_gate_shexp", "mlp_width", "width"),
    "up": layer_name("mlp.shared_expert.up_proj", "ffn_up_shexp", "mlp_width", "width"),
    "down": layer_name("mlp.shared_expert.down_proj", "ffn_down_shexp", "width", "mlp_width"),
    "share": layer_name("mlp.shared_expert_gate", "ffn_gate_inp_shexp", "one", "width", precision="full"),
}


def attention(x: Tensor, w: Weights, config: QwenHybridConfig) -> Tensor:
    weights = *nn.split(w.q, 2, runs=config.heads), w.k, w.v
    q, gate, k, v = (nn.heads(x @ weight, config.head_dim) for weight in weights)
    q = nn.rms_norm(q, w.q_norm, config.eps)
    k = nn.rms_norm(k, w.k_norm, config.eps)
    return (nn.attend(nn.rope(q, config.rope), nn.rope(k, config.rope), v) * nn.sigmoid(gate)) @ w.out


def linear_attention(x: Tensor, w: Weights, config: QwenHybridConfig) -> Tensor:
    b_weight, a_weight = nn.split(w.ba, 2, runs=config.key_heads) if config.is_interleaved else (w.b, w.a)
    qkv, z, a, b = (x @ weight for weight in (w.qkv, w.z, a_weight, b_weight))
    qkv = nn.convolve(qkv, w.convolution, with_silu=True)
    op = config.delta_net
    (recalled,) = x.step.apply(op, qkv, a, b, w.minus_rates.map(np.negative), w.time_biases, State(op.state_width))
    return (nn.rms_norm(nn.heads(recalled, config.value_dim), w.linear_norm, config.eps) * nn.silu(z)) @ w.linear_out


def feed_forward(x: Tensor, w: Weights, config: QwenHybridConfig) -> Tensor:
    if not isinstance(config, QwenHybridMoeConfig):
        return nn.gated_mlp(x, w)
    routing = nn.route(x @ w.router, config)
    shared_gate = x @ w.share
    return nn.mix_experts(x, routing, w) + nn.gated_mlp(x, w) * nn.sigmoid(shared_gate)


def mix_tokens(x: Tensor, w: Weights, config: QwenHybridConfig) -> Tensor:
    """The first branch of a layer, with its norm."""
    mixer = linear_attention if config.is_linear(w.index) else attention
    return mixer(nn.rms_norm(x, w.attention_norm, config.eps), w, config)


def forward(w: Weights, config: QwenHybridConfig, step: Step) -> Tensor:
    x = nn.overlay(nn.embed(step, w.embed), "image")
    for layer in w.layers:
        x += mix_tokens(x, layer, config)
        x += feed_forward(nn.rms_norm(x, layer.mlp_norm, config.eps), layer, config)
    return nn.conclude(x, w, config)


def multi_token_head(w: Weights, config: QwenHybridConfig, target: Target) -> tuple[Tensor, Tensor]:
    target.check_width(config.width)
    layer = w.at(config.layers)
    embedding = nn.rms_norm(target.embedding(), layer.embedding_norm, config.eps)
    x = nn.concatenate(embedding, nn.rms_norm(target.hidden, layer.hidden_norm, config.eps)) @ layer.join
    x += attention(nn.rms_norm(x, layer.attention_norm, config.eps), layer, config)
    x += feed_forward(nn.rms_norm(x, layer.mlp_norm, config.eps), layer, config)
    x = nn.rms_norm(x, layer.head_norm, config.eps)
    return target.logits(x), x


MIXTURE_TENSORS = TENSORS | nn.expert_names() | _SHARED_EXPERT
_HEAD = MultiTokenHead(
    config=Qwen35Config,
    tensors=TENSORS | mtp.HEAD_TENSORS,
    forward=multi_token_head,
    arrange=mtp.head_tensors(nn.decoder_tensors),
    is_part_of=mtp.has_head,
    is_alone_in=mtp.is_only_head,
    gguf_keys=mtp.gguf_keys,
)
MIXTURE_HEAD = replace(
    _HEAD,
    config=Qwen35MoeConfig,
    tensors=MIXTURE_TENSORS | mtp.HEAD_TENSORS,
    arrange=mtp.head_tensors(nn.mixture_tensors),
)
TINY = {
    **nn.TINY_DECODER,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}

QWEN35 = Architecture(
    name="qwen35",
    model_types=("qwen3_5", "qwen3_5_text"),
    config=Qwen35Config,
    tensors=TENSORS,
    forward=forward,
    arrange=lambda tensors, config: nn.decoder_tensors(with_original_norms(tensors), config),
    vision=VISION_WITHOUT_DEEPSTACK,
    multi_token_head=_HEAD,
    tiny=TINY | {"vision_config": TINY_TOWER},
    default_model="unsloth/Qwen3.5-4B-GGUF:Q4_K_M",
)
QWEN35MOE = replace(
    QWEN35,
    name="qwen35moe",
    model_types=("qwen3_5_moe", "qwen3_5_moe_text"),
    config=Qwen35MoeConfig,
    tensors=MIXTURE_TENSORS,
    multi_token_head=MIXTURE_HEAD,
    arrange=lambda tensors, config: nn.mixture_tensors(with_original_norms(tensors), config),
    tiny=TINY | nn.TINY_MIXTURE | {"shared_expert_intermediate_size": 96},
    default_model="unsloth/Qwen3.5-35B-A3B-GGUF:Q4_K_M",
)
