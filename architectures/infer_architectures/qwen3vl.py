"""Qwen3-VL: Qwen3 with three-axis positions, and features of the image added after its first layers (deepstack)."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from infer import layers as nn
from infer.architecture import Weights
from infer.checkpoints import Checkpoint
from infer.config import count
from infer.layers import Step, Tensor
from infer_architectures.qwen import QWEN3, QWEN3MOE, block
from infer_architectures.qwen_config import Qwen3MoeConfig, QwenConfig
from infer_architectures.qwen_vision import TINY_TOWER, VISION, deepstack_count

_DEFAULTS = {"vocab_size": 151_936, "max_position_embeddings": 128_000, "rope_theta": 500_000.0}


class Qwen3VLConfig(QwenConfig):
    """Qwen3-VL's text settings. The tower's are in `TowerConfig`."""

    hf_defaults: ClassVar[Mapping[str, Any]] = _DEFAULTS | {"head_dim": 128}

    deepstack_layers: int = count("n_deepstack_layers", default=0)

    @classmethod
    def gather(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        values = super().gather(checkpoint)
        values["rope"].setdefault("mrope_section", (24, 20, 20))
        values["use_sliding_window"] = False  # As in transformers, whatever the config says.
        if checkpoint.convention == "hf":
            values["n_deepstack_layers"] = deepstack_count(checkpoint)
        return values


class Qwen3VLMoeConfig(Qwen3VLConfig, Qwen3MoeConfig):
    """The text settings of Qwen3-VL with experts."""

    hf_defaults: ClassVar[Mapping[str, Any]] = {
        **_DEFAULTS,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
    }

    experts: int = count("num_local_experts", "num_experts", "expert_count")  # type: ignore[assignment]

    @classmethod
    def gather(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        return super().gather(checkpoint) | {"norm_topk_prob": True}  # As in transformers, whatever the config says.


def forward(w: Weights, config: Qwen3VLConfig, step: Step) -> Tensor:
    x = nn.overlay(nn.embed(step, w.embed), "image")
    for layer in w.layers:
        x = block(x, layer, config)
        if layer.index < config.deepstack_layers:
            x = nn.overlay(x, f"deepstack {layer.index}", adds=True)
    return nn.conclude(x, w, config)


_TINY = {"rope_scaling": {"mrope_section": [6, 5, 5]}, "vision_config": TINY_TOWER | {"deepstack_visual_indexes": [0]}}

QWEN3VL = replace(
    QWEN3,
    name="qwen3vl",
    model_types=("qwen3_vl", "qwen3_vl_text"),
    config=Qwen3VLConfig,
    forward=forward,
    vision=VISION,
    tiny={**QWEN3.tiny, **_TINY},
    default_model="Qwen/Qwen3-VL-4B-Instruct-GGUF:Q4_K_M",
)
QWEN3VLMOE = replace(
    QWEN3MOE,
    name="qwen3vlmoe",
    model_types=("qwen3_vl_moe", "qwen3_vl_moe_text"),
    config=Qwen3VLMoeConfig,
    forward=forward,
    vision=VISION,
    tiny={**QWEN3MOE.tiny, **_TINY},
    default_model="Qwen/Qwen3-VL-30B-A3B-Instruct-GGUF:Q4_K_M",
)
