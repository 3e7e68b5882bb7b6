"""The settings of the models that GGUF calls `deepseek2`."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from infer import layers as nn
from infer.checkpoints import Checkpoint
from infer.config import count, key, size
from infer.ops import Route
from infer_architectures.builtin_config import BuiltinConfig

_SOFTMAX = 1
_SIGMOID = 2
"""GGUF's numbers for how experts are scored."""
_LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"
"""GGUF's key for a tenth of `mscale_all_dim`."""

_LATENT: dict[str, Any] = {"q_lora_rank": 1536, "kv_lora_rank": 512}
_LATENT |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_V2 = _LATENT | {"max_position_embeddings": 2048, "n_shared_experts": 2, "expert_count": 64}
_V3 = _LATENT | {"max_position_embeddings": 4096, "n_shared_experts": 1, "expert_count": 256}
_V3 |= {"num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "norm_topk_prob": True}
_V3 |= {"first_k_dense_replace": 3, "moe_intermediate_size": 2048, "nextn_predict_layers": 1}
_GLM = _V3 | {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256, "expert_count": 64, "rms_norm_eps": 1e-5}
_GLM |= {"num_experts_per_tok": 4, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.8}
_GLM |= {"first_k_dense_replace": 1, "moe_intermediate_size": 1536, "max_position_embeddings": 202_752}
_HF_DEFAULTS: dict[str, dict[str, Any]] = {
    "deepseek_v2": _V2,
    "deepseek_v3": _V3,
    "kimi_k2": _V3,
    "glm4_moe_lite": _GLM,
}
"""What transformers takes for the keys that a config leaves out. Those with several names are under GGUF's."""

_PUBLISHED_GROUPS = [((7168, 256), (8, 4)), ((5120, 160), (8, 3))]
"""Older GGUF files do not state the groups of experts. These are V3's and V2's, by the width and the experts."""


class DeepseekConfig(BuiltinConfig, nn.MixtureConfig):
    """V2 scores its experts by a softmax. The later models use a sigmoid, and a bias that steers only the choice."""

    hf_nullable: ClassVar[Collection[str]] = ("q_lora_rank", "n_routed_experts", "n_shared_experts")
    unread_in_gguf: ClassVar[Collection[str]] = ("nextn_predict_layers", nn.ROPE_FREQS)
    original_code: ClassVar[Collection[str]] = tuple(
        f"modeling_deepseek.Deepseek{version}{role}" for version in ("V2", "V3") for role in ("Model", "ForCausalLM")
    )

    q_rank: int = count("q_lora_rank", "attention.q_lora_rank", default=0)
    """With 0, the queries have one matrix, of full rank."""
    kv_rank: int = size("kv_lora_rank", "attention.kv_lora_rank")
    rope_dim: int = size("qk_rope_head_dim", "rope.dimension_count")
    query_dim: int = size("attention.key_length_mla", "attention.key_length")
    value_dim: int = size("v_head_dim", "attention.value_length_mla", "attention.value_length")
    hidden_act: Literal["silu", "swish"] = "silu"

    experts: int = count("n_routed_experts", "num_local_experts", "num_experts", "expert_count", default=0)
    shared_experts: int = count("n_shared_experts", "expert_shared_count", default=0)
    dense_layers: int = count("first_k_dense_replace", "leading_dense_block_count", default=0)
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] = ()
    moe_layer_freq: Literal[1] = 1
    renormalize: bool = key("norm_topk_prob", "expert_weights_norm", default=False)
    expert_gating_func: Literal[1, 2] = _SOFTMAX  # type: ignore[assignment]
    has_expert_bias: bool = False
    expert_group_count: int = count("n_group", "expert_group_count", default=1)  # type: ignore[assignment]
    chosen_groups: int = count("topk_group", "expert_group_used_count", default=1)
    draft_layers: int = count("num_nextn_predict_layers", "num_mtp_layers", "nextn_predict_layers", default=0)

    @classmethod
    def gather(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        values = super().gather(checkpoint)
        return _from_gguf(values, checkpoint) if checkpoint.convention == "gguf" else _from_hf(values, checkpoint)

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        self.check_each_layer(mlp_layer_types=self.mlp_layer_types)
        if self.plain_dim <= 0:
            raise ValueError(f"its queries have {self.query_dim} dimensions, of which {self.rope_dim} are rotary")
        route = self.route
        if self.experts and route.groups > 1:
            group, rest = divmod(self.experts, route.groups)
            if rest or group < 1 + route.best_two or route.chosen_groups * group < self.chosen:
                raise ValueError(
                    f"it cannot choose {self.chosen} of its {self.experts} experts from {route.chosen_groups} "
                    f"(topk_group) of {route.groups} equal groups (n_group)"
                )
        return self

    def to_gguf(self) -> dict[str, Any]:
        """GGUF states the sizes of the absorbed form, which has one KV head. llama.cpp needs every key of experts."""
        dense_layers = next((layer for layer in range(self.layers) if not self.is_dense(layer)), self.layers)
        keys = super().to_gguf() | {
            "attention.value_length": self.kv_rank,
            "attention.key_length_mla": self.query_dim,
            "attention.value_length_mla": self.value_dim,
            "attention.q_lora_rank": self.q_rank,
            "leading_dense_block_count": dense_layers,
            "expert_feed_forward_length": self.expert_width,
            "expert_shared_count": self.shared_experts,
            "expert_gating_func": self.expert_gating_func,
            "expert_group_count": self.route.groups,
            "expert_group_used_count": self.route.chosen_groups,
        }
        if self.rope.rope_type == "yarn":
            keys["rope.scaling.yarn_beta_fast"] = float(self.rope.beta_fast)
            keys["rope.scaling.yarn_beta_slow"] = float(self.rope.beta_slow)
        if self.rope.mscale_all_dim:
            keys[_LOG_MULTIPLIER] = self.rope.mscale_all_dim / 10
        return keys

    def is_dense(self, layer: int) -> bool:
        is_leading = self.mlp_layer_types[layer] == "dense" if self.mlp_layer_types else layer < self.dense_layers
        return is_leading or not self.experts

    @property
    def route(self) -> Route:
        is_sigmoid = self.expert_gating_func == _SIGMOID
        route = replace(super().route, sigmoid=is_sigmoid, eps=1e-20)
        if self.expert_group_count <= max(self.chosen_groups, 1):
            return route
        return replace(route, groups=self.expert_group_count, chosen_groups=self.chosen_groups, best_two=is_sigmoid)

    @property
    def attention_scale(self) -> float:
        return self.rope.gain(self.rope.mscale_all_dim) ** 2 / math.sqrt(self.query_dim)

    @property
    def head_dim(self) -> int:
        """The latent and the rotary key, which are all that the cache holds of a token."""
        return self.kv_rank + self.rope_dim

    @property
    def kv_heads(self) -> int:
        return 1

    @property
    def plain_dim(self) -> int:
        """The part of a query that is not rotated."""
        return self.query_dim - self.rope_dim

    @property
    def q_width(self) -> int:
        return self.heads * self.query_dim

    @property
    def values_width(self) -> int:
        return self.heads * self.value_dim

    @property
    def shared_width(self) -> int:
        return self.shared_experts * self.expert_width


def _from_hf(stated: dict[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
    values = _HF_DEFAULTS[checkpoint.architecture] | stated
    values |= {name: 0 for name in DeepseekConfig.hf_nullable if name in values and values[name] is None}
    for name in ("qk_nope_head_dim", "qk_rope_head_dim"):
        if type(values[name]) is not int or values[name] < 1:
            raise checkpoint.unusable(f"its {name} is {values[name]!r:.80}, which is not a size")
    values["attention.key_length_mla"] = values["qk_nope_head_dim"] + values["qk_rope_head_dim"]

    # With any other of these, transformers and the model's own code would route in different ways.
    is_v2 = checkpoint.architecture == "deepseek_v2"
    allowed: dict[str, tuple[object, ...]] = {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)}
    if is_v2:
        methods = "greedy", "group_limited_greedy"
        allowed = {"scoring_func": ("softmax",), "topk_method": methods, "norm_topk_prob": (False,)}
    for name, choices in allowed.items():
        if values.setdefault(name, choices[0]) not in choices:
            raise checkpoint.unusable(f"its config sets {name} to {values[name]!r:.80}, which is not supported")
    if values["topk_method"] == "greedy":
        values["n_group"] = 1
    values |= {"expert_gating_func": _SOFTMAX if is_v2 else _SIGMOID, "has_expert_bias": not is_v2}

    rope = values["rope"]
    rope["dimensions"] = values["qk_rope_head_dim"]
    rope["adjacent"] = is_v2 or values.get("rope_interleave", True)
    return values


def _from_gguf(values: dict[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
    rope = values["rope"]
    rope["adjacent"] = True
    if isinstance(rope.get(_LOG_MULTIPLIER), float):  # Any other value is left to be refused.
        rope["mscale_all_dim"] = 10 * rope.pop(_LOG_MULTIPLIER)
        rope["mscale"] = rope["mscale_all_dim"]  # The file has no key for it. Every published model has the two equal.
    has_bias = any("exp_probs_b" in name for name in checkpoint.tensors)
    # The config of GLM-4.7-Flash does not name its sigmoid, so neither do some of its files.
    implied: dict[str, Any] = {"expert_gating_func": _SIGMOID if has_bias else _SOFTMAX, "has_expert_bias": has_bias}
    for sizes, (groups, chosen) in _PUBLISHED_GROUPS:
        if sizes == (values.get("embedding_length"), values.get("expert_count")):
            implied |= {"expert_group_count": groups, "expert_group_used_count": chosen}
    return implied | values
