"""LFM2: most layers are short convolutions between two gates, and the rest are attention. It may have experts."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from infer import layers as nn
from infer.architecture import Architecture, Misfit, Name, Tensors, Weights
from infer.checkpoints import Checkpoint
from infer.config import Positive, count, key, size
from infer.layers import Step, Tensor, layer_name
from infer.ops import Route
from infer_architectures.builtin_config import BuiltinConfig
from infer_architectures.towers.hooks import LFM2_VISION, TINY_SIGLIP

_DEFAULTS = {
    "vocab_size": 65_536,
    "max_position_embeddings": 128_000,
    "num_key_value_heads": 8,
    "rope_theta": 1e6,
    "conv_L_cache": 3,
    "tie_word_embeddings": True,
}
_MIXTURE_DEFAULTS = {"num_dense_layers": 2, "num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 1792}


class Lfm2Config(BuiltinConfig):
    """LFM2's settings. Its files state which layers attend in any of three ways, which `attends` reads."""

    hf_defaults: ClassVar[Mapping[str, Any]] = _DEFAULTS | {"block_auto_adjust_ff_dim": True}
    hf_nullable: ClassVar[Collection[str]] = ("block_ffn_dim_multiplier",)
    unread_in_gguf: ClassVar[Collection[str]] = (*nn.DecoderConfig.unread_in_gguf, nn.ROPE_FREQS, "block_multiple_of")

    mlp_width: int = size("block_ff_dim", "intermediate_size", "feed_forward_length")
    eps: float = key("norm_eps", "attention.layer_norm_rms_epsilon", default=1e-5, ge=0, le=1e12)
    tied: bool = key("tie_embedding", "tie_word_embeddings")
    taps: int = key("conv_L_cache", "shortconv.l_cache", ge=2, le=64, strict=True)
    conv_bias: bool = False
    layer_types: tuple[Literal["conv", "full_attention"], ...] = ()
    full_attn_idxs: tuple[int, ...] | None = None
    block_auto_adjust_ff_dim: bool = False
    block_ffn_dim_multiplier: Positive | None = 1.0
    block_multiple_of: int = size("block_multiple_of", default=256)
    block_use_swiglu: Literal[True] = True
    hidden_act: Literal["silu", "swish"] = key("hidden_act", "hidden_activation", default="silu")

    @classmethod
    def gather(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        values = super().gather(checkpoint)
        kinds = ["full_attention" if heads else "conv" for heads in nn.by_layer(values, "attention.head_count_kv")]
        return {"layer_types": kinds} | values

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        self.check_each_layer(layer_types=self.layer_types)
        return self

    def to_gguf(self) -> dict[str, Any]:
        if self.conv_bias:
            raise Misfit("llama.cpp has no place for the biases of its convolutions (conv_bias)")
        kv_heads = [self.kv_heads if self.attends(layer) else 0 for layer in range(self.layers)]
        return super().to_gguf() | {"attention.head_count_kv": kv_heads, "feed_forward_length": self.true_mlp_width}

    def attends(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "full_attention"
        return self.full_attn_idxs is None or layer in self.full_attn_idxs

    @property
    def gated_width(self) -> int:
        return 3 * self.width

    @property
    def true_mlp_width(self) -> int:
        """The MLP's width after the rounding that `block_auto_adjust_ff_dim` asks for."""
        if not self.block_auto_adjust_ff_dim:
            return self.mlp_width
        width = 2 * self.mlp_width // 3
        multiple = self.block_multiple_of
        factor = self.block_ffn_dim_multiplier
        return width if factor is None else -(-int(factor * width) // multiple) * multiple


class Lfm2MoeConfig(Lfm2Config, nn.MixtureConfig):
    """The settings of LFM2 with experts, which follow some dense layers and are scored by a sigmoid."""

    hf_defaults: ClassVar[Mapping[str, Any]] = _DEFAULTS | _MIXTURE_DEFAULTS

    experts: int = size("num_local_experts", "num_experts", "expert_count")
    dense_layers: int = count("num_dense_layers", "leading_dense_block_count", default=0)
    use_expert_bias: bool = True
    mlp_width: int = size("intermediate_size", "feed_forward_length")
    expert_gating_func: Literal[2] = 2  # type: ignore[assignment]
    """GGUF's number for sigmoid."""

    @classmethod
    def gather(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        values = super().gather(checkpoint) | {"block_auto_adjust_ff_dim": False}
        if checkpoint.convention == "gguf" and checkpoint.tensors:
            values["use_expert_bias"] = any("exp_probs_b" in name for name in checkpoint.tensors)
        return values

    def to_gguf(self) -> dict[str, Any]:
        return super().to_gguf() | {"expert_gating_func": self.expert_gating_func}

    @property
    def route(self) -> Route:
        return replace(super().route, sigmoid=True, eps=1e-6)


TENSORS = nn.DECODER_TENSORS | {
    "attention_norm": layer_name("operator_norm", "attn_norm", "width"),
    "q_norm": layer_name("self_attn.q_layernorm", "attn_q_norm", "head_dim"),
    "k_norm": layer_name("self_attn.k_layernorm", "attn_k_norm", "head_dim"),
    "out": layer_name("self_attn.out_proj", "attn_output", "width", "q_width"),
    "conv_in": layer_name("conv.in_proj", "shortconv.in_proj", "gated_width", "width", biased="conv_bias"),
    "convolution": layer_name("conv.conv", "shortconv.conv", "width", "taps", flat=True, typical=0.3),
    "conv_bias": Name("model.layers.{}.conv.conv.bias", "blk.{}.shortconv.conv.bias", ("width",), typical=0),
    "conv_out": layer_name("conv.out_proj", "shortconv.out_proj", "width", "width", biased="conv_bias"),
    "mlp_norm": layer_name("ffn_norm", "ffn_norm", "width"),
    "gate": layer_name("feed_forward.w1", "ffn_gate", "true_mlp_width", "width"),
    "up": layer_name("feed_forward.w3", "ffn_up", "true_mlp_width", "width"),
    "down": layer_name("feed_forward.w2", "ffn_down", "width", "true_mlp_width"),
    "norm": Name("model.embedding_norm.weight", "token_embd_norm.weight", ("width",)),
}
_EXPERTS = nn.expert_names("feed_forward.") | {
    "expert_bias": Name("model.layers.{}.feed_forward.expert_bias", "blk.{}.exp_probs_b.bias", ("experts",), typical=0)
}

_MLX_MLP = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


def mixture_tensors(tensors: Tensors, config: Lfm2MoeConfig) -> Tensors:
    """MLX gives the matrices of the dense layers the names that Llama has for them."""

    def original(name: str) -> str:
        return re.sub(r"(?<=\.feed_forward\.)(gate|up|down)_proj", lambda found: _MLX_MLP[found[0]], name)

    return nn.mixture_tensors(nn.rename_tensors(tensors, original), config)


def attention(x: Tensor, w: Weights, config: Lfm2Config) -> Tensor:
    q, k, v = (nn.heads(x @ weight, config.head_dim) for weight in (w.q, w.k, w.v))
    q = nn.rms_norm(q, w.q_norm, config.eps)
    k = nn.rms_norm(k, w.k_norm, config.eps)
    return nn.attend(nn.rope(q, config.rope), nn.rope(k, config.rope), v) @ w.out


def short_convolution(x: Tensor, w: Weights, config: Lfm2Config) -> Tensor:
    in_gate, out_gate, signal = (x @ weight for weight in nn.split(w.conv_in, 3))
    mixed = nn.convolve(in_gate * signal, w.convolution)
    return (out_gate * (mixed + w.conv_bias if w.conv_in.bias else mixed)) @ w.conv_out


def feed_forward(x: Tensor, w: Weights, config: Lfm2Config) -> Tensor:
    if isinstance(config, Lfm2MoeConfig) and w.index >= config.dense_layers:
        return nn.mix_experts(x, nn.route(x @ w.router, config, w.expert_bias if config.use_expert_bias else None), w)
    return nn.gated_mlp(x, w)


def forward(w: Weights, config: Lfm2Config, step: Step) -> Tensor:
    x = nn.overlay(nn.embed(step, w.embed), "image")
    for layer in w.layers:
        mixer = attention if config.attends(layer.index) else short_convolution
        x += mixer(nn.rms_norm(x, layer.attention_norm, config.eps), layer, config)
        x += feed_forward(nn.rms_norm(x, layer.mlp_norm, config.eps), layer, config)
    return nn.conclude(x, w, config)


def has_experts(config: Mapping[str, Any]) -> bool:
    """LFM2-VL may have either kind of text model."""
    text = config.get("text_config")
    return (text if isinstance(text, Mapping) else config).get("model_type") == "lfm2_moe"


LFM2 = Architecture(
    name="lfm2",
    model_types=("lfm2", "lfm2_vl"),
    claims=lambda config: not has_experts(config),
    config=Lfm2Config,
    tensors=TENSORS,
    forward=forward,
    arrange=nn.decoder_tensors,
    vision=LFM2_VISION,
    tiny={
        **nn.TINY_DECODER,
        "layer_types": ["conv", "full_attention"],
        "block_auto_adjust_ff_dim": False,
        "vision_config": TINY_SIGLIP | {"num_patches": 4},
        "projector_hidden_size": 64,
    },
    default_model="LiquidAI/LFM2-1.2B-GGUF:Q4_K_M",
)
LFM2MOE = replace(
    LFM2,
    name="lfm2moe",
    model_types=("lfm2_moe", "lfm2_vl"),
    claims=has_experts,
    config=Lfm2MoeConfig,
    tensors=TENSORS | _EXPERTS,
    arrange=mixture_tensors,
    tiny={**LFM2.tiny, **nn.TINY_MIXTURE, "model_type": "lfm2_moe", "num_dense_layers": 1},
    default_model="LiquidAI/LFM2-8B-A1B-GGUF:Q4_K_M",
)
