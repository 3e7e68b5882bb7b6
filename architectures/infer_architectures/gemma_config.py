"""Gemma's config, much of which its files leave unsaid."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from infer.checkpoints import Checkpoint
from infer.config import Positive, key, size
from infer.layers import DecoderConfig, Rope


class Gemma3Config(DecoderConfig):
    # The configs of multimodal checkpoints leave out whatever equals these.
    hf_defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 262_208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    }

    window: int | None = size("sliding_window", "attention.sliding_window", default=None)
    period: int = size("sliding_window_pattern", "attention.sliding_window_pattern", default=6)
    """Every so many layers, one has no window, unless `layer_types` lists them."""
    layer_types: tuple[Literal["sliding_attention", "full_attention"], ...] = ()
    local_rope: Rope
    query_pre_attn_scalar: Positive | None = None
    logit_cap: Positive | None = key("final_logit_softcapping", default=None)
    attn_logit_softcapping: None = None
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    use_bidirectional_attention: Literal[False] = False

    @classmethod
    def gather(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        values = super().gather(checkpoint)
        if values.get("final_logit_softcapping") == 0:  # GGUF's way to say that there is no cap.
            del values["final_logit_softcapping"]
        # Newer configs have rotary settings for each type of layer. In older ones, scaling is for the global layers.
        typed = {name: values["rope"].pop(name, {}) for name in ("full_attention", "sliding_attention")}
        local_base = values.get("rope_local_base_freq", values.get("rope.freq_base_swa", 10_000.0))
        local = {"rope_theta": local_base, "max_position_embeddings": values.get("max_position_embeddings")}
        values["local_rope"] = Rope.gather(local | {"rope_parameters": typed["sliding_attention"]})
        if typed["full_attention"]:
            values["rope"] = Rope.gather(values | {"rope_parameters": typed["full_attention"]})
        values["rope"].setdefault("rope_theta", 1_000_000.0)
        return values

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        if len(self.layer_types) not in (0, self.layers):
            raise ValueError(f"it has {self.layers} layers and {len(self.layer_types)} layer_types")
        self.local_rope.pairs(self.head_dim)
        return self

    @property
    def query_scale(self) -> float:
        # GGUF does not store the scalar. It is the head dimension in every size but the 27B, which has 62 layers.
        implied = self.width / self.heads if self.layers == 62 else self.head_dim
        return float((self.query_pre_attn_scalar or implied) ** -0.5)

    def window_of(self, layer: int) -> int | None:
        is_global = self.layer_types[layer] == "full_attention" if self.layer_types else (layer + 1) % self.period == 0
        return None if is_global else self.window
