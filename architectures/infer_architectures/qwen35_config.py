"""The configs of Qwen's hybrids of delta nets and attention: Qwen3.5, and what Qwen3-Next shares with it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from infer import layers as nn
from infer.checkpoints import Checkpoint
from infer.config import key, size
from infer.ops import DeltaNet
from infer_architectures.builtin_config import BuiltinConfig


class QwenHybridConfig(BuiltinConfig):
    """The settings that Qwen3.5 and Qwen3-Next share. The key heads and value heads are those of the delta nets."""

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
    is_interleaved: ClassVar[bool] = False
    """Whether `a` and `b` are one matrix, interleaved by key head. If not, GGUF has the value heads reordered."""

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
        return super().gather(checkpoint) | {"is_gguf": checkpoint.convention == "gguf"}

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
        tiled = self.is_gguf and not self.is_interleaved
        return DeltaNet(self.key_heads, self.value_heads, self.key_dim, self.value_dim, tiled=tiled)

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


class QwenHybridMoeConfig(nn.MixtureConfig, QwenHybridConfig):
    """The same with experts, beside which each layer has one shared expert."""

    hf_defaults: ClassVar[Mapping[str, Any]] = {
        **QwenHybridConfig.hf_defaults,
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


class Qwen35Config(QwenHybridConfig):
    """Qwen3.5's settings. It takes images, so its rotary positions have three axes."""

    @classmethod
    def gather(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        values = super().gather(checkpoint)
        values["rope"].setdefault("mrope_section", (11, 11, 10))
        return values


class Qwen35MoeConfig(QwenHybridMoeConfig, Qwen35Config):
    """The settings of Qwen3.5 with experts."""

    @classmethod
    def gather(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        return super().gather(checkpoint) | {"norm_topk_prob": True}  # As in transformers, whatever the config says.
