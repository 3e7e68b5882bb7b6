"""The configs of Qwen2 and Qwen3."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from infer.checkpoints import Checkpoint
from infer.config import count, key, size
from infer.layers import ROPE_FREQS, DecoderConfig, MixtureConfig, PairTemplate
from infer_architectures.builtin_config import BuiltinConfig
from infer_architectures.qwen_reranker import TEMPLATE, is_named_reranker


class QwenConfig(BuiltinConfig):
    """The settings that Qwen2 and Qwen3 share, with their optional sliding window."""

    hf_defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 151_936,
        "max_position_embeddings": 32_768,
        "sliding_window": 4096,
    }
    hf_nullable: ClassVar[Collection[str]] = ("sliding_window",)
    unread_in_gguf: ClassVar[Collection[str]] = (
        *DecoderConfig.unread_in_gguf,
        ROPE_FREQS,
        "sliding_window",
        "decoder_sparse_step",
    )
    has_qk_norm: ClassVar[bool] = True

    hidden_act: Literal["silu", "swish"] = key("hidden_act", "hidden_activation", default="silu")
    use_sliding_window: bool = False
    sliding_window: int | None = count("sliding_window", default=None)
    max_window_layers: int = 28
    """So many of the first layers have no window, unless `layer_types` lists them."""
    layer_types: tuple[Literal["sliding_attention", "full_attention"], ...] = ()

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        self.check_each_layer(layer_types=self.layer_types)
        if "sliding_attention" in self.layer_types and not self.use_sliding_window:
            raise ValueError("its layer_types have windows, and use_sliding_window is off")
        return self

    def window_of(self, layer: int) -> int | None:
        slides = self.layer_types[layer] == "sliding_attention" if self.layer_types else layer >= self.max_window_layers
        return self.sliding_window if slides and self.use_sliding_window and self.sliding_window else None


class Qwen2Config(QwenConfig):
    """Qwen2's settings: Q, K and V have biases, and there is no norm on Q and K."""

    has_qk_norm: ClassVar[bool] = False

    @property
    def qkv_bias(self) -> bool:
        return True


class Qwen3Config(QwenConfig):
    """Qwen3's settings, in which the size of a head does not follow from the width."""

    hf_defaults: ClassVar[Mapping[str, Any]] = {**QwenConfig.hf_defaults, "head_dim": 128}

    def pair_template(self, checkpoint: Checkpoint) -> PairTemplate | None:
        is_reranker = self.pooling.gives_scores if self.pooling else is_named_reranker(checkpoint)
        return TEMPLATE if is_reranker else None


class Qwen3MoeConfig(MixtureConfig, QwenConfig):
    """The settings of Qwen3 with experts, in all of its layers or in some."""

    # GGUF does not record norm_topk_prob, which every published model sets.
    hf_defaults: ClassVar[Mapping[str, Any]] = {
        **QwenConfig.hf_defaults,
        "norm_topk_prob": False,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    }

    mlp_width: int = size("intermediate_size", "feed_forward_length", default=6144)
    decoder_sparse_step: int = size("decoder_sparse_step", default=1)
    mlp_only_layers: tuple[int, ...] = ()

    def window_of(self, layer: int) -> int | None:
        return self.sliding_window or None if self.use_sliding_window else None

    def has_experts(self, layer: int) -> bool:
        return self.experts > 0 and layer not in self.mlp_only_layers and (layer + 1) % self.decoder_sparse_step == 0
