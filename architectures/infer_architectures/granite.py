"""IBM's Granite is Llama with four constant factors. It may have experts, and in Granite 4, Mamba-2 layers."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from infer import layers as nn
from infer.architecture import Architecture, Name, State, Tensors, Weights, check_shape
from infer.layers import Step, Tensor, layer_name
from infer_architectures.granite_config import (
    HYBRID_TYPE,
    GraniteConfig,
    GraniteHybridConfig,
    has_experts,
    has_mamba,
)


def _mamba_name(hf: str, gguf: str, *shape: str, typical: float) -> Name:
    return Name(f"model.layers.{{}}.mamba.{hf}", f"blk.{{}}.{gguf}", shape, flat=True, typical=typical)


TENSORS = {
    **nn.DECODER_TENSORS,
    **nn.expert_names(router="router"),
    "shared_gate": layer_name("shared_mlp.gate_proj", "ffn_gate_shexp", "shared_width", "width"),
    "shared_up": layer_name("shared_mlp.up_proj", "ffn_up_shexp", "shared_width", "width"),
    "shared_down": layer_name("shared_mlp.down_proj", "ffn_down_shexp", "width", "shared_width"),
}
_MINUS_RATES = _mamba_name("A_log", "ssm_a", "mamba_heads", "one", typical=-1)
_MAMBA_TENSORS = {
    "mamba_in": layer_name("mamba.in_proj", "ssm_in", "projected_width", "width", biased="mamba_proj_bias"),
    "convolution": _mamba_name("conv1d.weight", "ssm_conv1d.weight", "channels", "taps", typical=0.3),
    "conv_bias": _mamba_name("conv1d.bias", "ssm_conv1d.bias", "channels", typical=0),
    "minus_rates": replace(_MINUS_RATES, from_hf=lambda a: -np.exp(a)),
    "time_biases": _mamba_name("dt_bias", "ssm_dt.bias", "mamba_heads", typical=-2),
    "skips": _mamba_name("D", "ssm_d", "mamba_heads", "one", typical=1),
    "mamba_norm": _mamba_name("norm.weight", "ssm_norm.weight", "groups", "group_width", typical=1),
    "mamba_out": layer_name("mamba.out_proj", "ssm_out", "width", "inner_width", biased="mamba_proj_bias"),
}
_USUAL_NAMES = {
    "block_sparse_moe.input_linear.weight": "mlp.experts.gate_up_proj",
    "block_sparse_moe.output_linear.weight": "mlp.experts.down_proj",
    "router.layer.weight": "router.weight",
    "shared_mlp.output_linear": "shared_mlp.down_proj",
}


def granite_tensors(tensors: Tensors, config: GraniteConfig) -> Tensors:
    """Hugging Face's files fuse the shared MLP's gate and up, and have names of their own for the experts."""

    def usual_name(name: str) -> str:
        for own, usual in _USUAL_NAMES.items():
            name = name.replace(own, usual)
        return name if config.experts else name.replace(".shared_mlp.", ".mlp.")

    arranged = dict(tensors)
    for name, tensor in tensors.items():
        if name.endswith(".shared_mlp.input_linear.weight") and config.shared_width:
            rows = config.shared_width
            check_shape(tensor, (2 * rows, config.width))
            del arranged[name]
            arranged[name.replace("input_linear", "gate_proj")] = tensor.rows(0, rows)
            arranged[name.replace("input_linear", "up_proj")] = tensor.rows(rows, 2 * rows)
        elif name.endswith(".mamba.norm.weight") and isinstance(config, GraniteHybridConfig):
            check_shape(tensor, (config.inner_width,))
            arranged[name] = replace(tensor, shape=(config.groups, config.group_width))
    return nn.mixture_tensors(nn.rename_tensors(arranged, usual_name), config)


def attention(x: Tensor, w: Weights, config: GraniteConfig) -> Tensor:
    q, k, v = (nn.heads(x @ weight, config.head_dim) for weight in (w.q, w.k, w.v))
    if config.rotary:
        q = nn.rope(q, config.rope)
        k = nn.rope(k, config.rope)
    return nn.attend(q, k, v, scale=config.attention_scale) @ w.out


def mamba(x: Tensor, w: Weights, config: GraniteHybridConfig) -> Tensor:
    sizes = config.inner_width, config.channels, config.mamba_heads
    z, xbc, dt = (x @ weight for weight in nn.split(w.mamba_in, sizes))
    xbc = nn.convolve(xbc, w.convolution, bias=w.conv_bias if config.mamba_conv_bias else None, with_silu=True)
    rates = w.minus_rates.map(np.negative)
    y = xbc.apply(config.scan, dt, rates, w.time_biases, w.skips, State(config.scan.state_width)) * nn.silu(z)
    if config.groups == 1:
        return nn.rms_norm(y, w.mamba_norm, config.eps) @ w.mamba_out
    # Each group is normalised by itself, and has weights of its own.
    return (nn.rms_norm(nn.heads(y, config.group_width), None, config.eps) * w.mamba_norm) @ w.mamba_out


def feed_forward(x: Tensor, w: Weights, config: GraniteConfig) -> Tensor:
    if not config.experts:
        return nn.gated_mlp(x, w)
    mixed = nn.mix_experts(x, nn.route(x @ w.router, config), w)
    if not config.shared_width:
        return mixed
    return mixed + (nn.silu(x @ w.shared_gate) * (x @ w.shared_up)) @ w.shared_down


def forward(w: Weights, config: GraniteConfig, step: Step) -> Tensor:
    x = config.embedding_scale * nn.embed(step, w.embed)
    for layer in w.layers:
        normed = nn.rms_norm(x, layer.attention_norm, config.eps)
        if isinstance(config, GraniteHybridConfig) and config.is_mamba(layer.index):
            x += config.residual_scale * mamba(normed, layer, config)
        else:
            x += config.residual_scale * attention(normed, layer, config)
        x += config.residual_scale * feed_forward(nn.rms_norm(x, layer.mlp_norm, config.eps), layer, config)
    result = nn.conclude(x, w, config)
    return result if config.pooling else result * (1 / config.logit_divisor)


_TINY = nn.TINY_DECODER | {
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.22,
    "logits_scaling": 8.0,
}
_TINY_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 3, "intermediate_size": 32}
_TINY_MAMBA = {"layer_types": ["mamba", "attention"], "mamba_n_heads": 8, "mamba_d_state": 32, "mamba_n_groups": 2}

# llama.cpp's converter gives a Granite 4 with no Mamba layer one of the first two names.
GRANITE = Architecture(
    name="granite",
    model_types=("granite", HYBRID_TYPE),
    claims=lambda config: not has_mamba(config) and not has_experts(config),
    config=GraniteConfig,
    tensors=TENSORS,
    forward=forward,
    arrange=granite_tensors,
    tiny=_TINY,
    default_model="ibm-granite/granite-4.0-micro-GGUF:Q4_K_M",
)
GRANITEMOE = replace(
    GRANITE,
    name="granitemoe",
    model_types=("granitemoe", "granitemoeshared", HYBRID_TYPE),
    claims=lambda config: not has_mamba(config) and has_experts(config),
    tiny=_TINY | _TINY_EXPERTS,
    default_model="bartowski/granite-3.1-3b-a800m-instruct-GGUF:Q4_K_M",
)
GRANITEHYBRID = replace(
    GRANITE,
    name="granitehybrid",
    model_types=(HYBRID_TYPE,),
    claims=has_mamba,
    config=GraniteHybridConfig,
    tensors=TENSORS | _MAMBA_TENSORS,
    tiny=_TINY | _TINY_EXPERTS | _TINY_MAMBA | {"model_type": HYBRID_TYPE, "shared_intermediate_size": 96},
    default_model="ibm-granite/granite-4.0-h-tiny-GGUF:Q4_K_M",
)
