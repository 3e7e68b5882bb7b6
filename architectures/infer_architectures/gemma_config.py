"""The configs of Gemma 2 and 3, much of which their files leave unsaid."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from infer.architecture import Misfit
from infer.checkpoints import Checkpoint
from infer.config import Positive, key, size
from infer.layers import ROPE_FREQS, DecoderConfig, Rope
from infer_architectures.builtin_config import BuiltinConfig

_CAPS = ("final_logit_softcapping", "attn_logit_softcapping")


class Gemma3Config(BuiltinConfig):
    """Gemma 3's settings. Windowed and global layers each have rotary settings of their own."""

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
    hf_nullable: ClassVar[Collection[str]] = ("sliding_window", *_CAPS)
    unread_in_gguf: ClassVar[Collection[str]] = (*DecoderConfig.unread_in_gguf, ROPE_FREQS)
    has_qk_norm: ClassVar[bool] = True
    takes_images: ClassVar[bool] = True
    """Whether the family has models that do. A GGUF file does not say whether it is one of them."""
    layers_of_27b: ClassVar[int] = 62
    with_no_window: ClassVar[dict[str, int]] = {"attention.sliding_window_pattern": 1}
    """The keys that a GGUF file implies by stating no window."""

    window: int | None = size("sliding_window", "attention.sliding_window", default=None)
    period: int = size("sliding_window_pattern", "attention.sliding_window_pattern", default=6)
    """Every so many layers, one has no window, unless `layer_types` lists them."""
    layer_types: tuple[Literal["sliding_attention", "full_attention"], ...] = ()
    local_rope: Rope
    query_pre_attn_scalar: Positive | None = None
    logit_cap: Positive | None = key("final_logit_softcapping", default=None)
    attention_cap: None = key("attn_logit_softcapping", default=None)
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    use_bidirectional_attention: Literal[False] = False

    @classmethod
    def gather(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        values = super().gather(checkpoint)
        values |= {cap: None for cap in _CAPS if values.get(cap) == 0}  # GGUF's way to say that there is none.
        if checkpoint.convention == "hf" and checkpoint.architecture == "gemma3":
            values["final_logit_softcapping"] = None  # In transformers, the multimodal model's head has no cap.
        slides = values.get("attention.sliding_window_pattern")
        if isinstance(slides, list):
            if any(each not in (False, True) for each in slides):
                raise checkpoint.unusable("its attention.sliding_window_pattern is not a list of booleans")
            values["layer_types"] = ["sliding_attention" if each else "full_attention" for each in slides]
            del values["attention.sliding_window_pattern"]
        if checkpoint.convention == "gguf" and "attention.sliding_window" not in values:
            values = cls.with_no_window | values
        return values | cls.rotary_settings(values)

    @staticmethod
    def rotary_settings(values: dict[str, Any]) -> dict[str, Any]:
        # Newer configs have settings for each type of layer. In older ones, scaling is for the global layers.
        typed = {name: values["rope"].pop(name, {}) for name in ("full_attention", "sliding_attention")}
        local = {
            "rope_theta": values.get("rope_local_base_freq", values.get("rope.freq_base_swa", 10_000.0)),
            "rope.dimension_count": values.get("rope.dimension_count_swa"),
            "max_position_embeddings": values.get("max_position_embeddings"),
            "rope_parameters": typed["sliding_attention"],
        }
        full = Rope.gather(values | {"rope_parameters": typed["full_attention"]}) if typed["full_attention"] else None
        return {"local_rope": Rope.gather(local), "rope": {"rope_theta": 1_000_000.0} | (full or values["rope"])}

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        self.check_each_layer(layer_types=self.layer_types)
        self.local_rope.pairs(self.head_dim)
        return self

    def to_gguf(self) -> dict[str, Any]:
        keys = super().to_gguf() | {"rope.freq_base_swa": float(self.local_rope.rope_theta)}
        slides = [not self.is_global(layer) for layer in range(self.layers)]
        if self.window is None:  # llama.cpp then takes every layer to be global.
            keys.pop("attention.sliding_window_pattern", None)
        elif slides != [(layer + 1) % self.period != 0 for layer in range(self.layers)]:
            keys["attention.sliding_window_pattern"] = slides
        return keys

    @property
    def query_scale(self) -> float:
        # GGUF does not store the scalar. It is the head dimension in every size but the 27B.
        implied = self.width / self.heads if self.layers == self.layers_of_27b else self.head_dim
        return float((self.query_pre_attn_scalar or implied) ** -0.5)

    def is_global(self, layer: int) -> bool:
        return self.layer_types[layer] == "full_attention" if self.layer_types else (layer + 1) % self.period == 0

    def window_of(self, layer: int) -> int | None:
        return None if self.is_global(layer) else self.window


class Gemma2Config(Gemma3Config):
    """Gemma 2's settings: Gemma 3's with soft caps, no norm on Q and K, and a window in every other layer."""

    hf_defaults: ClassVar[Mapping[str, Any]] = {
        **Gemma3Config.hf_defaults,
        "vocab_size": 256_000,
        "max_position_embeddings": 8192,
        "final_logit_softcapping": 30.0,
        "attn_logit_softcapping": 50.0,
    }
    has_qk_norm: ClassVar[bool] = False
    takes_images: ClassVar[bool] = False
    layers_of_27b: ClassVar[int] = 46
    with_no_window: ClassVar[dict[str, int]] = {"attention.sliding_window": 4096}

    period: int = size("attention.sliding_window_pattern", default=2)
    attention_cap: Positive | None = key("attn_logit_softcapping", default=None)  # type: ignore[assignment]

    @staticmethod
    def rotary_settings(values: dict[str, Any]) -> dict[str, Any]:
        base = values.get("rope.freq_base_swa")
        return {"local_rope": values["rope"] | ({"rope_theta": base} if base else {})}

    def to_gguf(self) -> dict[str, Any]:
        if not (self.attention_cap and self.logit_cap):
            raise Misfit(f"a gemma2 file always has both {' and '.join(_CAPS)}, and it lacks one")
        return super().to_gguf()


class GemmaEmbeddingConfig(Gemma3Config):
    """EmbeddingGemma's settings: Gemma 3's with bidirectional attention and pooling."""

    implied_pooling: ClassVar[str | None] = "mean"
    takes_images: ClassVar[bool] = False

    causal: Literal[False] = key("attention.causal", default=False)  # type: ignore[assignment]
    use_bidirectional_attention: Literal[True] = True  # type: ignore[assignment]

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        config = super().read(checkpoint)
        dense = config.pooling.dense if config.pooling else ()
        will_run = not dense or dense[0].inputs == config.width  # If not, tracing says why.
        # A model that was trained without dense layers says so in its modules.json. GGUF has no way to. But
        # llama.cpp's converter, which drops them unless asked, writes a size label. Ours keeps them and writes none.
        keys = checkpoint.metadata
        is_stated = bool(keys.get("modules")) or (checkpoint.convention == "gguf" and "general.size_label" not in keys)
        if checkpoint.tensors and checkpoint.path.exists() and len(dense) < 2 and will_run and not is_stated:
            raise checkpoint.unusable(
                "it lacks one or both of the dense layers after pooling (dense_2 and dense_3 in GGUF, or those that "
                "modules.json lists), without which its embeddings are not the published model's"
            )
        return config

    def window_of(self, layer: int) -> int | None:
        """The stated window is that of both sides together."""
        window = super().window_of(layer)
        return window and window // 2 + 1
