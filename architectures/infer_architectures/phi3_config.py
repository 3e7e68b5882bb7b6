"""The config of Phi-3 and Phi-4."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import model_validator

from infer.checkpoints import Checkpoint
from infer.config import Positive, count, key, size
from infer_architectures.builtin_config import BuiltinConfig

FACTOR_TENSORS = {"rope_factors_short.weight": "short_factor", "rope_factors_long.weight": "long_factor"}
"""The tensors in which GGUF has LongRoPE's factors, with their keys in `config.json`."""
_LONGROPE_NAMES = ("longrope", "su", "yarn")
"""The first releases gave it the last two names, and transformers takes them all alike."""
_ORIGINAL = "original_max_position_embeddings"
_MAGNITUDE = "rope.scaling.attn_factor"
_MAX_FACTORS = 2**16


class Phi3Config(BuiltinConfig):
    """Phi-3's settings. LongRoPE divides each frequency by a short factor, or by a long one past `original_context`."""

    hf_defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 32_064,
        "max_position_embeddings": 4096,
        _ORIGINAL: 4096,
        "rms_norm_eps": 1e-5,
    }
    partial_rotary: ClassVar[bool] = True
    original_code: ClassVar[Collection[str]] = tuple(
        f"modeling_phi3.Phi3{role}" for role in ("Model", "ForCausalLM", "ForSequenceClassification")
    )

    stated_window: int = count("sliding_window", "attention.sliding_window", default=0)
    original_context: int = size(_ORIGINAL, "rope.scaling.original_context_length", default=4096)
    short_factor: tuple[Positive, ...] = ()
    long_factor: tuple[Positive, ...] = ()
    stated_magnitude: Positive | None = key("attention_factor", _MAGNITUDE, default=None)
    extension: Positive | None = None
    """How many times the original context the model's is, if the config states that as LongRoPE's `factor`."""
    hidden_act: Literal["silu", "swish"] = "silu"

    @classmethod
    def gather(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        values = super().gather(checkpoint)
        rope = values["rope"]
        if checkpoint.convention == "gguf":
            rope.pop(_MAGNITUDE, None)
            factors = {field: _factors_in(checkpoint, name) for name, field in FACTOR_TENSORS.items()}
            return {_MAGNITUDE: 1.0} | values | factors
        if rope["rope_type"] in _LONGROPE_NAMES:
            rope["rope_type"] = "default"
            values["extension"] = rope.pop("factor", None)
            values |= {name: rope.pop(name, None) for name in ("short_factor", "long_factor", "attention_factor")}
        return values

    @model_validator(mode="after")
    def _check_factors(self) -> Self:
        pairs = self.rope.pairs(self.head_dim)
        if self.short_factor or self.long_factor:
            if not len(self.short_factor) == len(self.long_factor) == pairs:
                raise ValueError(f"its short_factor and long_factor do not each have {pairs} values, one for each pair")
            if self.original_context < 2:
                raise ValueError(f"its {_ORIGINAL} is {self.original_context}")
        elif self.stated_magnitude not in (None, 1.0):
            raise ValueError(f"it has LongRoPE's {_MAGNITUDE} without its factors")
        return self

    def to_gguf(self) -> dict[str, Any]:
        keys = super().to_gguf() | {"attention.sliding_window": self.stated_window}
        return keys | ({_MAGNITUDE: self.magnitude} if self.long_factor else {})

    def gguf_constants(self) -> dict[str, NDArray[Any]]:
        factors = {name: np.array(getattr(self, field)) for name, field in FACTOR_TENSORS.items()}
        return super().gguf_constants() | (factors if self.long_factor else {})

    @property
    def magnitude(self) -> float:
        """What the rotated dimensions of Q and K are multiplied by, at any length."""
        if not self.long_factor:
            return self.rope.magnitude
        extension = self.extension or self.context / self.original_context
        return self.stated_magnitude or math.sqrt(1 + math.log(max(extension, 1), self.original_context))

    @property
    def window(self) -> int | None:
        """Most configs have one that is longer than their context, and mean none."""
        return self.stated_window if 0 < self.stated_window < self.context else None

    @property
    def qkv_width(self) -> int:
        return self.q_width + 2 * self.kv_width

    @property
    def gate_up_width(self) -> int:
        return 2 * self.mlp_width


def _factors_in(checkpoint: Checkpoint, name: str) -> list[float]:
    tensor = checkpoint.tensors.get(name)
    if tensor is None:
        return []
    if not 0 < math.prod(tensor.shape) <= _MAX_FACTORS:
        raise checkpoint.unusable(f"its tensor {name} has the shape {list(tensor.shape)}, which fits no head")
    return list(tensor.decode().ravel().tolist())
