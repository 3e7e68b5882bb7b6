"""Ministral 3, and the text model of Mistral Small 3: Llama, whose queries may grow with their position."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from infer import layers as nn
from infer.architecture import Architecture, Constant, Weights
from infer.checkpoints import Checkpoint
from infer.config import key
from infer.layers import Step, Tensor
from infer_architectures.llama import MISTRAL_DEFAULTS, LlamaConfig
from infer_architectures.position_ops import ByPosition

_BETA = "llama_4_scaling_beta"
_LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"
"""GGUF's key for `mscale_all_dim`. It has none for `mscale`, which llama.cpp takes to be 1."""
_LEAST_PERIODS = 4096
"""The scales are listed for at least so many original contexts, since a user may set a context above the model's."""
_MINISTRAL3 = {
    "vocab_size": 131_072,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 262_144,
    "rms_norm_eps": 1e-5,
}
_MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16_384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    _BETA: 0.1,
}


class Mistral3Config(LlamaConfig):
    """Mistral's settings, and the scaling of queries that Llama 4 introduced."""

    experts: Literal[0] = key("num_local_experts", "num_experts", "expert_count", default=0)
    query_growth: float = key(_BETA, "attention.temperature_scale", default=0.0, ge=0, le=1e3)

    @classmethod
    def gather(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        values = super().gather(checkpoint)
        if checkpoint.convention == "gguf":
            all_dim = values["rope"].pop(_LOG_MULTIPLIER, 0.0)
            values["rope"] |= {"mscale": 1.0, "mscale_all_dim": all_dim}
            return values
        if checkpoint.architecture == "mistral3":  # Its outer config has a default of its own.
            values["tie_word_embeddings"] = checkpoint.metadata.get("tie_word_embeddings") is not False
        if _text_type(checkpoint.metadata) == "ministral3" and not values.keys() & {"rope_parameters", "rope_scaling"}:
            values["rope"] = dict(_MINISTRAL3_ROPE)
        values["rope"].pop("max_position_embeddings", None)
        beta = values["rope"].pop(_BETA, 0.0)
        return values | {_BETA: beta if _text_type(checkpoint.metadata) == "ministral3" else 0.0}

    @classmethod
    def defaults_for(cls, checkpoint: Checkpoint) -> Mapping[str, Any]:
        return _MINISTRAL3 if _text_type(checkpoint.metadata) == "ministral3" else MISTRAL_DEFAULTS

    def to_gguf(self) -> dict[str, Any]:
        rope = self.rope
        keys = super().to_gguf()
        if self.query_growth:
            keys["rope.scaling.original_context_length"] = int(rope.original_max_position_embeddings)
        if rope.rope_type == "yarn":
            keys |= {"rope.scaling.yarn_beta_fast": rope.beta_fast, "rope.scaling.yarn_beta_slow": rope.beta_slow}
            keys[_LOG_MULTIPLIER] = rope.mscale_all_dim if rope.mscale else 0.0
        return keys


def _text_type(config: Mapping[str, Any]) -> object:
    if config.get("model_type") != "mistral3":
        return "ministral3"
    text = config.get("text_config")
    return text.get("model_type", "mistral") if isinstance(text, dict) else "mistral"


def query_scale(step: Step, config: Mistral3Config) -> Tensor:
    """1 + β · ln(1 + ⌊position / original context⌋), for each token."""
    period = max(int(config.rope.original_max_position_embeddings), 1)
    count = max(config.context // period + 1, _LEAST_PERIODS)
    periods = Constant("query scales", count, lambda: np.arange(count, dtype=np.float32))
    return step.apply(ByPosition(period), periods.map(lambda n: 1 + config.query_growth * np.log1p(n)))[0]


def attention(x: Tensor, w: Weights, config: Mistral3Config, scale: Tensor | None) -> Tensor:
    q, k, v = (nn.heads(x @ weight, config.head_dim) for weight in (w.q, w.k, w.v))
    q = q * scale if scale else q  # This commutes with RoPE, which can then be fused with the attention.
    return nn.attend(nn.rope(q, config.rope), nn.rope(k, config.rope), v, window=config.window_of(w.index)) @ w.out


def forward(w: Weights, config: Mistral3Config, step: Step) -> Tensor:
    x = nn.embed(step, w.embed)
    scale = query_scale(step, config) if config.query_growth else None
    for layer in w.layers:
        x += attention(nn.rms_norm(x, layer.attention_norm, config.eps), layer, config, scale)
        x += nn.gated_mlp(nn.rms_norm(x, layer.mlp_norm, config.eps), layer)
    return nn.conclude(x, w, config)


MISTRAL3 = Architecture(
    name="mistral3",
    model_types=("ministral3", "mistral3"),
    claims=lambda config: _text_type(config) in ("mistral", "ministral3"),
    config=Mistral3Config,
    tensors=nn.DECODER_TENSORS,
    forward=forward,
    arrange=nn.decoder_tensors,
    tiny={**nn.TINY_DECODER, "rope_parameters": _MINISTRAL3_ROPE | {"original_max_position_embeddings": 16}},
    default_model="mistralai/Ministral-3-3B-Instruct-2512-GGUF:Q4_K_M",
)
