"""Qwen3.5: most layers are gated delta nets, and the rest are attention with a gate on its output."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import model_validator

from infer import layers as nn
from infer.architecture import Architecture, MultiTokenHead, Name, Reordering, State, Target, Weights
from infer.checkpoints import Checkpoint
from infer.config import key, size
from infer.layers import Step, Tensor, layer_name
from infer.ops import DeltaNet
from infer_architectures import qwen35_mtp as mtp
from infer_architectures.builtin_config import BuiltinConfig
from infer_architectures.qwen35_mlx import with_original_norms
from infer_architectures.qwen_vision import TINY_TOWER, VISION_WITHOUT_DEEPSTACK


class Qwen35Config(BuiltinConfig):
    """Qwen3.5's settings. The key heads and value heads are those of the delta nets."""

    hf_defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 248_320,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32_768,
        "partial_rotary_factor": 0.25,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    }
    unread_in_gguf: ClassVar[Collection[str]] = (*nn.DecoderConfig.unread_in_gguf, nn.ROPE_FREQS)
    partial_rotary: ClassVar[bool] = True

    taps: int = key("linear_conv_kernel_dim", "ssm.conv_kernel", ge=2, le=64, strict=True)
    key_heads: int = size("linear_num_key_heads", "ssm.group_count")
    value_heads: int = size("linear_num_value_heads", "ssm.time_step_rank")
    key_dim: int = size("linear_key_head_dim", "ssm.state_size")
    stated_value_size: int = size("linear_value_head_dim", "ssm.inner_size")
    """The size of one value head in `config.json`, and of all of them together in GGUF."""
    is_gguf: bool
    period: int = size("full_attention_interval", default=4)
    """Every so many layers, one is full attention, unless they are listed."""
    layer_types: tuple[Literal["linear_attention", "full_attention"], ...] = ()
    recurrent_layers: tuple[bool, ...] = key("attention.recurrent_layers", default=())
    hidden_act: Literal["silu", "swish"] = key("hidden_act", "hidden_activation", default="silu")
    output_gate_type: Literal["silu", "swish"] = "silu"
    attn_output_gate: Literal[True] = True

    @classmethod
    def gather(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        values = super().gather(checkpoint)
        values["rope"].setdefault("mrope_section", (11, 11, 10))
        return values | {"is_gguf": checkpoint.convention == "gguf"}

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        self.check_each_layer(layer_types=self.layer_types, recurrent_layers=self.recurrent_layers)
        if self.value_heads % self.key_heads:
            raise ValueError(f"its {self.value_heads} linear value heads cannot share {self.key_heads} key heads")
        if self.is_gguf and self.stated_value_size % self.value_heads:
            raise ValueError(f"its ssm.inner_size, {self.stated_value_size}, is not {self.value_heads} whole heads")
        return self

    def to_gguf(self) -> dict[str, Any]:
        linear = [self.is_linear(layer) for layer in range(self.layers)]
        return super().to_gguf() | {"ssm.inner_size": self.value_width, "attention.recurrent_layers": linear}

    def is_linear(self, layer: int) -> bool:
        listed = self.recurrent_layers or [kind == "linear_attention" for kind in self.layer_types]
        return listed[layer] if listed else (layer + 1) % self.period != 0

    @property
    def delta_net(self) -> DeltaNet:
        # The converter reorders the value heads, in every tensor that has them.
        return DeltaNet(self.key_heads, self.value_heads, self.key_dim, self.value_dim, tiled=self.is_gguf)

    @property
    def value_dim(self) -> int:
        return self.stated_value_size // (self.value_heads if self.is_gguf else 1)

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_width

    @property
    def gated_q_width(self) -> int:
        return 2 * self.q_width

    @property
    def joined_width(self) -> int:
        return 2 * self.width


class Qwen35MoeConfig(nn.MixtureConfig, Qwen35Config):
    """The settings of Qwen3.5 with experts, beside which each layer has one shared expert."""

    hf_defaults: ClassVar[Mapping[str, Any]] = {
        **Qwen35Config.hf_defaults,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    }

    experts: int = size("num_local_experts", "num_experts", "expert_count")  # type: ignore[assignment]
    mlp_width: int = size("shared_expert_intermediate_size", "expert_shared_feed_forward_length")
    """The width of the shared expert, which every token passes."""
    expert_shared_count: Literal[0, 1] = 1
    one: ClassVar[int] = 1

    @classmethod
    def gather(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        return super().gather(checkpoint) | {"norm_topk_prob": True}  # As in transformers, whatever the config says.


def _tiled(source: Qwen35Config, target: Qwen35Config, length: int) -> NDArray[np.intp] | None:
    """The converter's order of the value heads, in which they cycle through the key heads.

    An axis either has one entry for each value head, or ends with all their dimensions.
    """
    if source.is_gguf or target.key_heads == target.value_heads:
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


def attention(x: Tensor, w: Weights, config: Qwen35Config) -> Tensor:
    weights = *nn.split(w.q, 2, runs=config.heads), w.k, w.v
    q, gate, k, v = (nn.heads(x @ weight, config.head_dim) for weight in weights)
    q = nn.rms_norm(q, w.q_norm, config.eps)
    k = nn.rms_norm(k, w.k_norm, config.eps)
    return (nn.attend(nn.rope(q, config.rope), nn.rope(k, config.rope), v) * nn.sigmoid(gate)) @ w.out


def linear_attention(x: Tensor, w: Weights, config: Qwen35Config) -> Tensor:
    qkv, z, a, b = (x @ weight for weight in (w.qkv, w.z, w.a, w.b))
    qkv = nn.convolve(qkv, w.convolution, with_silu=True)
    op = config.delta_net
    (recalled,) = x.step.apply(op, qkv, a, b, w.minus_rates.map(np.negative), w.time_biases, State(op.state_width))
    return (nn.rms_norm(nn.heads(recalled, config.value_dim), w.linear_norm, config.eps) * nn.silu(z)) @ w.linear_out


def feed_forward(x: Tensor, w: Weights, config: Qwen35Config) -> Tensor:
    if not isinstance(config, Qwen35MoeConfig):
        return nn.gated_mlp(x, w)
    routing = nn.route(x @ w.router, config)
    shared_gate = x @ w.share
    return nn.mix_experts(x, routing, w) + nn.gated_mlp(x, w) * nn.sigmoid(shared_gate)


def forward(w: Weights, config: Qwen35Config, step: Step) -> Tensor:
    x = nn.overlay(nn.embed(step, w.embed), "image")
    for layer in w.layers:
        mixer = linear_attention if config.is_linear(layer.index) else attention
        x += mixer(nn.rms_norm(x, layer.attention_norm, config.eps), layer, config)
        x += feed_forward(nn.rms_norm(x, layer.mlp_norm, config.eps), layer, config)
    return nn.conclude(x, w, config)


def multi_token_head(w: Weights, config: Qwen35Config, target: Target) -> tuple[Tensor, Tensor]:
    target.check_width(config.width)
    layer = w.at(config.layers)
    embedding = nn.rms_norm(target.embedding(), layer.embedding_norm, config.eps)
    x = nn.concatenate(embedding, nn.rms_norm(target.hidden, layer.hidden_norm, config.eps)) @ layer.join
    x += attention(nn.rms_norm(x, layer.attention_norm, config.eps), layer, config)
    x += feed_forward(nn.rms_norm(x, layer.mlp_norm, config.eps), layer, config)
    x = nn.rms_norm(x, layer.head_norm, config.eps)
    return target.logits(x), x


_MIXTURE_TENSORS = TENSORS | nn.expert_names() | _SHARED_EXPERT
_HEAD = MultiTokenHead(
    config=Qwen35Config,
    tensors=TENSORS | mtp.HEAD_TENSORS,
    forward=multi_token_head,
    arrange=mtp.head_tensors(nn.decoder_tensors),
    is_part_of=mtp.has_head,
    is_alone_in=mtp.is_only_head,
    gguf_keys=mtp.gguf_keys,
)
_MIXTURE_HEAD = replace(
    _HEAD,
    config=Qwen35MoeConfig,
    tensors=_MIXTURE_TENSORS | mtp.HEAD_TENSORS,
    arrange=mtp.head_tensors(nn.mixture_tensors),
)
_TINY = {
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
    tiny=_TINY | {"vision_config": TINY_TOWER},
    default_model="unsloth/Qwen3.5-4B-GGUF:Q4_K_M",
)
QWEN35MOE = replace(
    QWEN35,
    name="qwen35moe",
    model_types=("qwen3_5_moe", "qwen3_5_moe_text"),
    config=Qwen35MoeConfig,
    tensors=_MIXTURE_TENSORS,
    multi_token_head=_MIXTURE_HEAD,
    arrange=lambda tensors, config: nn.mixture_tensors(with_original_norms(tensors), config),
    tiny=_TINY | nn.TINY_MIXTURE | {"shared_expert_intermediate_size": 96},
    default_model="unsloth/Qwen3.5-35B-A3B-GGUF:Q4_K_M",
)
