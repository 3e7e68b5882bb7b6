"""Llama, and the models that share its shape: SmolLM2, Mistral, and with experts, Mixtral."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from infer import layers as nn
from infer.architecture import Architecture, Weights
from infer.checkpoints import Checkpoint
from infer.config import count, key, size
from infer.layers import Step, Tensor
from infer_architectures.builtin_config import BuiltinConfig

MISTRAL_DEFAULTS = {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096}
_MIXTRAL = {
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "num_experts": 8,
    "num_experts_per_tok": 2,
}


class LlamaConfig(nn.MixtureConfig, BuiltinConfig):
    """The settings of Llama, Mistral and Mixtral, which are one architecture in GGUF."""

    hf_nullable: ClassVar[Collection[str]] = ("sliding_window",)
    unread_in_gguf: ClassVar[Collection[str]] = (*nn.DecoderConfig.unread_in_gguf, "attention.sliding_window")

    experts: int = count("num_local_experts", "num_experts", "expert_count", default=0)  # type: ignore[assignment]
    window: int | None = size("sliding_window", "attention.sliding_window", default=None)
    layer_types: tuple[Literal["sliding_attention", "full_attention"], ...] = ()
    """Which of Ministral's layers have the window. If it is empty, they all do."""
    hidden_act: Literal["silu", "swish"] = key("hidden_act", "hidden_activation", default="silu")

    @classmethod
    def gather(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        values = super().gather(checkpoint)
        if checkpoint.convention == "gguf":  # The converter permutes the rows of Q and K so that pairs are adjacent.
            values["rope"]["adjacent"] = True
            return values
        values = {"vocab_size": 32_000, **cls.defaults_for(checkpoint), **values}
        values["rope"].setdefault("rope_theta", values.get("rope_theta", 10_000.0))
        if checkpoint.architecture == "llama":
            values["sliding_window"] = None
        if checkpoint.architecture not in ("mistral", "ministral"):
            values.pop("layer_types", None)
        return values

    @classmethod
    def defaults_for(cls, checkpoint: Checkpoint) -> Mapping[str, Any]:
        """What transformers takes for the keys that `config.json` leaves out, which depends on the model's type."""
        by_type: dict[str, Mapping[str, Any]] = {"llama": {"max_position_embeddings": 2048}, "mixtral": _MIXTRAL}
        return by_type.get(checkpoint.architecture, MISTRAL_DEFAULTS)

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        self.check_each_layer(layer_types=self.layer_types)
        return self

    def window_of(self, layer: int) -> int | None:
        """A window that holds the whole context is none."""
        has_window = not self.layer_types or self.layer_types[layer] == "sliding_attention"
        return self.window if has_window and self.window and self.window < self.context else None


def attention(x: Tensor, w: Weights, config: LlamaConfig) -> Tensor:
    q, k, v = (nn.heads(x @ weight, config.head_dim) for weight in (w.q, w.k, w.v))
    return nn.attend(nn.rope(q, config.rope), nn.rope(k, config.rope), v, window=config.window_of(w.index)) @ w.out


def feed_forward(x: Tensor, w: Weights, config: LlamaConfig) -> Tensor:
    return nn.mix_experts(x, nn.route(x @ w.router, config), w) if config.experts else nn.gated_mlp(x, w)


def forward(w: Weights, config: LlamaConfig, step: Step) -> Tensor:
    x = nn.embed(step, w.embed)
    for layer in w.layers:
        x += attention(nn.rms_norm(x, layer.attention_norm, config.eps), layer, config)
        x += feed_forward(nn.rms_norm(x, layer.mlp_norm, config.eps), layer, config)
    return nn.conclude(x, w, config)


LLAMA = Architecture(
    name="llama",
    model_types=("llama", "mixtral", "mistral", "ministral"),
    config=LlamaConfig,
    tensors=nn.DECODER_TENSORS | nn.expert_names(),
    forward=forward,
    arrange=nn.mixture_tensors,
    tiny=nn.TINY_DECODER,
    default_model="HuggingFaceTB/SmolLM2-1.7B-Instruct-GGUF:Q4_K_M",
)
