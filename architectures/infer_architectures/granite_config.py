"""The configs of IBM's Granite: dense, with experts, and the hybrids of Granite 4."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import NonNegativeFloat, field_validator, model_validator

from infer import layers as nn
from infer.architecture import Misfit
from infer.checkpoints import Checkpoint
from infer.config import Positive, count, key, size
from infer.ops import Mamba2
from infer_architectures.builtin_config import BuiltinConfig

HYBRID_TYPE = "granitemoehybrid"
"""The `model_type` of every Granite 4, whether or not it has Mamba layers or experts."""
_ATTENTION = ("attention", "full_attention")
_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
_DEFAULTS_BY_TYPE: dict[str, dict[str, Any]] = {
    "granitemoe": _EXPERTS,
    "granitemoeshared": _EXPERTS,
    HYBRID_TYPE: _EXPERTS | {"shared_intermediate_size": 1024},
}


def has_mamba(config: Mapping[str, Any]) -> bool:
    """Whether a `config.json` has Mamba layers. A Granite 4 that lists no layers has no others."""
    kinds = config.get("layer_types") or config.get("layers_block_type")
    only_attends = isinstance(kinds, list) and all(kind in _ATTENTION for kind in kinds)
    return config.get("model_type") == HYBRID_TYPE and not only_attends


def has_experts(config: Mapping[str, Any]) -> bool:
    """Whether a `config.json` has experts, which are the default for every `model_type` but `granite`."""
    return bool(config.get("num_local_experts", config.get("model_type") in _DEFAULTS_BY_TYPE))


def _is_infinite(limit: object) -> bool:
    """JSON has no infinity. transformers has written a bare word or an object for it, and others a huge number."""
    return limit == {"__float__": "Infinity"} or (isinstance(limit, int | float) and limit >= 1e12)


class GraniteConfig(nn.MixtureConfig, BuiltinConfig):
    """Llama's settings, with factors for the embedding, the attention scores, the residual branches and the logits."""

    hf_defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 32_000,
        "max_position_embeddings": 2048,
        "attention_multiplier": 1.0,
        "logits_scaling": 1.0,
    }

    embedding_scale: Positive = key("embedding_multiplier", "embedding_scale", default=1.0)
    attention_scale: Positive | None = key("attention_multiplier", "attention.scale", default=None)
    residual_scale: Positive = key("residual_multiplier", "residual_scale", default=1.0)
    logit_divisor: Positive = key("logits_scaling", "logit_scale", default=1.0)
    rotary: bool = key("rotary", "rope.scaling.finetuned", default=True)
    """Whether attention rotates its queries and keys. GGUF has borrowed a key for this."""
    position_embedding_type: Literal["rope", "nope"] | None = None
    experts: int = count("num_local_experts", "expert_count", default=0)  # type: ignore[assignment]
    shared_width: int = count("shared_intermediate_size", "expert_shared_feed_forward_length", default=0)
    """The width of the MLP that every token passes beside its experts, or 0 if there is none."""
    layer_types: tuple[Literal["mamba", "linear_attention", "attention", "full_attention"], ...] = key(
        "layer_types", "layers_block_type", default=()
    )
    hidden_act: Literal["silu", "swish"] = "silu"
    normalization_function: Literal["rmsnorm"] = "rmsnorm"

    @classmethod
    def gather(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        values = super().gather(checkpoint)
        if checkpoint.convention == "gguf":
            values["rope"]["adjacent"] = True  # The converter permutes the rows of Q and K, as it does Llama's.
            kv_heads = nn.by_layer(values, "attention.head_count_kv")
            values["layer_types"] = ["attention" if heads else "mamba" for heads in kv_heads]
        else:
            values = _DEFAULTS_BY_TYPE.get(checkpoint.architecture, {}) | values
            values["rotary"] = checkpoint.architecture != HYBRID_TYPE or values.get("position_embedding_type") == "rope"
        # Without experts, Granite 4's shared MLP is its only one.
        shared_width = values.get("shared_intermediate_size", values.get("expert_shared_feed_forward_length"))
        if shared_width and not values.get("num_local_experts", values.get("expert_count")):
            values["intermediate_size"] = shared_width
        return values

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        self.check_each_layer(layer_types=self.layer_types)
        return self

    def to_gguf(self) -> dict[str, Any]:
        keys = {name: value for name, value in super().to_gguf().items() if name != "layers_block_type"}
        kv_heads = [0 if self.is_mamba(layer) else self.kv_heads for layer in range(self.layers)]
        if self.experts and all(kv_heads) and not self.rotary:
            raise Misfit("llama.cpp always rotates if there are experts and no Mamba layer (position_embedding_type)")
        return keys | {"attention.head_count_kv": kv_heads}

    def is_mamba(self, layer: int) -> bool:
        return False


class GraniteHybridConfig(GraniteConfig):
    """The settings of Granite 4 with Mamba-2 layers."""

    hf_defaults: ClassVar[Mapping[str, Any]] = {
        **GraniteConfig.hf_defaults,
        "mamba_n_heads": 128,
        "mamba_n_groups": 1,
        "mamba_d_state": 256,
        "mamba_d_conv": 4,
    }
    one: ClassVar[int] = 1

    mamba_heads: int = size("mamba_n_heads", "ssm.time_step_rank")
    groups: int = size("mamba_n_groups", "ssm.group_count")
    state_size: int = size("mamba_d_state", "ssm.state_size")
    taps: int = key("mamba_d_conv", "ssm.conv_kernel", ge=2, le=64, strict=True)
    stated_inner_width: int | None = size("ssm.inner_size", default=None)
    mamba_expand: int = 2
    mamba_d_head: int | Literal["auto"] = "auto"
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: tuple[NonNegativeFloat, Positive | None] = (0.0, None)

    @classmethod
    def gather(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        values = super().gather(checkpoint)
        if checkpoint.convention == "gguf" and checkpoint.tensors:
            values["mamba_conv_bias"] = any(name.endswith(".ssm_conv1d.bias") for name in checkpoint.tensors)
        return values

    @field_validator("time_step_limit", mode="before")
    @classmethod
    def _infinity_is_none(cls, limits: Any) -> Any:
        return [None if _is_infinite(limit) else limit for limit in limits] if isinstance(limits, list) else limits

    @model_validator(mode="after")
    def _check_mamba(self) -> Self:
        head_dim, rest = divmod(self.inner_width, self.mamba_heads)
        if rest or head_dim < 1 or self.mamba_d_head not in ("auto", head_dim):
            heads = f"{self.mamba_heads} heads" + ("" if self.mamba_d_head == "auto" else f" of {self.mamba_d_head}")
            raise ValueError(f"its Mamba layers' width of {self.inner_width} is not {heads}")
        if self.mamba_heads % self.groups:
            raise ValueError(f"its {self.mamba_heads} Mamba heads cannot share {self.groups} groups")
        return self

    def to_gguf(self) -> dict[str, Any]:
        usual = {"mamba_expand": 2, "mamba_conv_bias": True, "mamba_proj_bias": False}
        for name, value in usual.items():
            if getattr(self, name) != value:
                raise Misfit(f"llama.cpp runs only models whose {name} is {value}")
        return super().to_gguf() | {"ssm.inner_size": self.inner_width}

    def is_mamba(self, layer: int) -> bool:
        return not self.layer_types or self.layer_types[layer] not in _ATTENTION

    @property
    def scan(self) -> Mamba2:
        head_dim = self.inner_width // self.mamba_heads
        return Mamba2(self.mamba_heads, head_dim, self.state_size, self.groups, *self.time_step_limit)

    @property
    def inner_width(self) -> int:
        return self.stated_inner_width or self.mamba_expand * self.width

    @property
    def group_width(self) -> int:
        return self.inner_width // self.groups

    @property
    def channels(self) -> int:
        return self.scan.channels

    @property
    def projected_width(self) -> int:
        return self.inner_width + self.channels + self.mamba_heads
