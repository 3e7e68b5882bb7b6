"""Rotary positions: their settings, their frequencies, and the function that applies them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, model_validator

from infer.config import Positive
from infer.graph.builder import Step, Tensor
from infer.graph.ir import Constant
from infer.ops import Angles, Rotate

_FROM_GGUF = {
    "freq_base": "rope_theta",
    "dimension_count": "dimensions",
    "dimension_sections": "mrope_section",
    "scale_linear": "factor",
    "scaling.type": "rope_type",
    "scaling.factor": "factor",
    "scaling.original_context_length": "original_max_position_embeddings",
    "scaling.yarn_beta_fast": "beta_fast",
    "scaling.yarn_beta_slow": "beta_slow",
    "scaling.yarn_truncate": "truncate",
}
Count = Annotated[int, Field(ge=0)]
_UNROTATED = 1e30
"""The divisor that GGUF gives a pair that is not rotated."""
_NO_EFFECT = (
    *("finetuned", "scaling.finetuned", "freq_base_swa", "dimension_count_swa"),
    # transformers passes over the first, and llama.cpp over the second, which its converter makes of the first.
    *("attn_factor", "scaling.yarn_attn_factor"),
)


class Rope(BaseModel):
    """RoPE's settings, under the keys of transformers. Any other key is refused, since it would change the angles."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    rope_theta: Annotated[float, Field(gt=1, le=1e30)] = 10000.0
    rope_type: Literal["default", "linear", "llama3", "yarn", "proportional", "axial"] = "default"
    factor: Positive = 1.0
    original_max_position_embeddings: Positive = 8192
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: Positive | None = None
    mscale: Annotated[float, Field(ge=0, le=1e3)] = 0.0
    mscale_all_dim: Annotated[float, Field(ge=0, le=1e3)] = 0.0
    """If both are set, YaRN's magnitude is its gain with `mscale` over its gain with this."""
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 1.0
    dimensions: Annotated[int, Field(gt=0, multiple_of=2)] | None = None
    """How many of a head's dimensions are rotated, where a file counts them."""
    divisors: tuple[Annotated[float, Field(ge=1e-12)], ...] = ()
    """One for each frequency: how GGUF carries `llama3` scaling."""
    adjacent: bool = False
    """Whether the two halves of a pair are neighbours."""
    mrope_section: tuple[Count, Count, Count] | tuple[Count, Count, Count, Literal[0]] | None = None
    """How many pairs are rotated by a token's time, by its row and by its column. The three are interleaved."""
    mrope_interleaved: Literal[True] = True

    @staticmethod
    def gather(values: Mapping[str, Any], *, partial: bool = False) -> dict[str, Any]:
        """The settings in a model's config: from GGUF, or from `config.json` in its older or newer form.

        As in transformers, `partial_rotary_factor` counts only in the families that are `partial`.
        """
        found = {
            _FROM_GGUF.get(short, name): value
            for name, value in values.items()
            if name.startswith("rope.") and (short := name.removeprefix("rope.")) not in _NO_EFFECT
        }
        found |= {name: values[name] for name in ("rope_theta", "partial_rotary_factor") if name in values}
        for name in ("rope_parameters", "rope_scaling"):
            nested = values.get(name, {})
            found |= nested if isinstance(nested, dict) else {name: nested}
        partial = partial or found.get("rope_type") == "proportional"
        ignored = _NO_EFFECT if partial else (*_NO_EFFECT, "partial_rotary_factor")
        found = {name: value for name, value in found.items() if value is not None and name not in ignored}
        kind = found.pop("type", "linear" if "factor" in found else "default")
        if found.setdefault("rope_type", kind) == "none":
            found["rope_type"] = "default"
        original = "original_max_position_embeddings"
        context = values.get("max_position_embeddings", values.get("context_length"))
        if found["rope_type"] in ("llama3", "yarn"):
            found[original] = values.get(original, found.get(original, context))
        return found

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.rope_type in ("linear", "llama3", "yarn") and "factor" not in self.model_fields_set:
            raise ValueError(f"{self.rope_type} scaling needs a factor")
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor should exceed low_freq_factor")
        return self

    def pairs(self, head_dim: int) -> int:
        """How many pairs of a head's dimensions are rotated. Raises `ValueError` if the settings do not fit it."""
        share = 1 if self.rope_type == "proportional" else self.partial_rotary_factor
        rotary_dims = self.dimensions or int(head_dim * share)
        fits = 0 < rotary_dims <= head_dim and rotary_dims % (4 if self.rope_type == "axial" else 2) == 0
        if not fits or len(self.divisors) not in (0, rotary_dims // 2):
            raise ValueError(f"its rotary settings do not fit heads of {head_dim} dimensions")
        return rotary_dims // 2

    def frequencies(self, pairs: int) -> NDArray[np.float32]:
        """The radians by which each pair is rotated from one position to the next."""
        pair = np.arange(pairs)
        if self.rope_type == "axial":  # Each half of the pairs has the full range.
            pair = pair % (pairs // 2) * 2
        plain = self.rope_theta ** (-pair / pairs) / np.array(self.divisors or 1.0)
        ramp: Any  # How much of each frequency is interpolated, which divides it by the factor.
        match self.rope_type:
            case "default" | "axial" | "linear":
                ramp = float(self.rope_type == "linear")
            case "proportional":  # The later pairs are not rotated.
                ramp = 1.0
                plain = plain * (pair < int(self.partial_rotary_factor * pairs))
            case "llama3":
                rotations = self.original_max_position_embeddings * plain / (2 * math.pi)
                ramp = (self.high_freq_factor - rotations) / (self.high_freq_factor - self.low_freq_factor)
            case "yarn":
                low = max(self._correction_pair(self.beta_fast, pairs), 0)
                high = min(self._correction_pair(self.beta_slow, pairs), 2 * pairs - 1)
                low, high = (math.floor(low), math.ceil(high)) if self.truncate else (low, high)
                ramp = (pair - low) / (high - low or 0.001)
        ramp = np.clip(ramp, 0, 1)
        return np.asarray(plain * (1 - ramp + ramp / self.factor), np.float32)

    def axes(self, pairs: int) -> tuple[int, ...]:
        """Which of a token's coordinates rotates each pair. It is empty if the position rotates them all."""
        if self.rope_type == "axial":
            return tuple(1 + 2 * pair // pairs for pair in range(pairs))
        if self.mrope_section:
            return tuple(pair % 3 if pair < 3 * self.mrope_section[pair % 3] else 0 for pair in range(pairs))
        return ()

    def to_gguf(self, head_dim: int) -> dict[str, Any]:
        """The keys that llama.cpp reads. Scaling of other kinds goes into `gguf_divisors`."""
        keys: dict[str, Any] = {"freq_base": float(self.rope_theta), "dimension_count": 2 * self.pairs(head_dim)}
        if self.rope_type in ("linear", "yarn"):
            keys |= {"scaling.type": self.rope_type, "scaling.factor": float(self.factor)}
        if self.rope_type == "yarn":
            keys["scaling.original_context_length"] = int(self.original_max_position_embeddings)
        if self.mrope_section:
            keys["dimension_sections"] = [*self.mrope_section[:3], 0]
        return {f"rope.{name}": value for name, value in keys.items()}

    def gguf_divisors(self, head_dim: int) -> NDArray[np.float32]:
        pairs = self.pairs(head_dim)
        if self.rope_type not in ("llama3", "proportional"):
            return np.ones(pairs, np.float32)
        plain = Rope(rope_theta=self.rope_theta).frequencies(pairs)
        scaled = self.frequencies(pairs)
        return np.divide(plain, scaled, out=np.full(pairs, _UNROTATED, np.float32), where=scaled > 0)

    @property
    def magnitude(self) -> float:
        if self.rope_type != "yarn":
            return 1.0
        if self.mscale and self.mscale_all_dim:
            return self.attention_factor or self.gain(self.mscale) / self.gain(self.mscale_all_dim)
        return self.attention_factor or self.gain(1.0)

    def gain(self, mscale: float) -> float:
        """YaRN's correction of the attention's temperature, which grows with the factor that extends the context."""
        return 1.0 if self.rope_type == "default" else 1 + 0.1 * mscale * math.log(max(self.factor, 1))

    def _correction_pair(self, rotations: float, pairs: int) -> float:
        """The pair that makes so many full rotations over the original context."""
        return pairs * math.log(self.original_max_position_embeddings / (2 * math.pi * rotations), self.rope_theta)


def rope(x: Tensor, settings: Rope) -> Tensor:
    """Rotate each head of [heads, head_dim] by its token's position."""
    if len(x.shape) != 2:
        raise ValueError(f"rope takes [heads, head_dim], not {x.shape}. Use `heads` first")
    return x.apply(Rotate(x.shape[-1], settings.adjacent), angles(x.step, settings, settings.pairs(x.shape[-1])))


def angles(step: Step, settings: Rope, pairs: int) -> Tensor:
    """Each token's cosines and then its sines. Layers with the same settings share them."""
    frequencies = Constant("rotary frequencies", pairs, lambda: settings.frequencies(pairs))
    op = Angles(settings.magnitude, settings.axes(pairs))
    return step.once((settings, pairs), lambda: step.apply(op, frequencies)[0])
