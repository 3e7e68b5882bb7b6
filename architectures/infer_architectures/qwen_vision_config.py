"""The config of Qwen's vision tower, from `vision_config` and the image processor's, or from an `mmproj` file."""

from __future__ import annotations

import math
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from infer.checkpoints import Checkpoint
from infer.config import Config, Positive, key, size
from infer.layers import Rope

_HF_DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "out_hidden_size": 3584,
    "num_position_embeddings": 2304,
    "deepstack_visual_indexes": [8, 16, 24],
}
_PROCESSOR = ("image_mean", "image_std", "min_pixels", "max_pixels", "resample", "rescale_factor")
_STAGES = ("do_resize", "do_rescale", "do_normalize")


class TowerConfig(Config):
    layers: int = size("depth", "num_hidden_layers", "block_count")
    context: int = 2**24
    vocab: int = 1
    width: int = size("hidden_size", "embedding_length")
    mlp_width: int = size("intermediate_size", "feed_forward_length")
    heads: int = size("num_heads", "num_attention_heads", "attention.head_count")
    text_width: int = size("out_hidden_size", "projection_dim")
    patch: int = size("patch_size")
    frames: int = size("temporal_patch_size", default=2)
    merge: int = size("spatial_merge_size", default=2)
    """So many patches each way become one token."""
    places: int = size("num_position_embeddings")
    taps: tuple[Annotated[int, Field(ge=0)], ...] = key("deepstack_visual_indexes", default=())
    """The layers whose outputs also go to the text model."""
    eps: Positive = key("attention.layer_norm_epsilon", default=1e-6)
    rope: Rope = key("rope_parameters", default=Rope(rope_type="axial"))
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    in_channels: Literal[3] = 3
    projector_type: Literal["qwen3vl_merger"] = "qwen3vl_merger"
    use_gelu: Literal[True] = True

    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)
    rescale_factor: Positive = 1 / 255
    min_pixels: int = key("min_pixels", "shortest_edge", "image_min_pixels", default=64 * 64, ge=0)
    max_pixels: int = key("max_pixels", "longest_edge", "image_max_pixels", default=4096 * 4096, gt=0)
    resample: Literal[0, 1, 2, 3, 4, 5] = 3
    """Pillow's number for a filter."""
    do_resize: Literal[True] = True
    do_rescale: Literal[True] = True
    do_normalize: Literal[True] = True

    @classmethod
    def gather(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        if checkpoint.convention == "hf":
            tower, processor = (_table(checkpoint.metadata, name) for name in ("vision_config", "image_processor"))
            chosen = {name: value for name, value in processor.items() if name in (*_PROCESSOR, *_STAGES)}
            return _HF_DEFAULTS | tower | _table(processor, "size") | chosen
        values = {
            name.removeprefix("clip.").removeprefix("vision."): v.tolist() if isinstance(v, np.ndarray) else v
            for name, v in checkpoint.metadata.items()
            if name.startswith("clip.")
        }
        table, is_tap = checkpoint.tensors.get("v.position_embd.weight"), values.get("is_deepstack_layers", [])
        taps = [layer for layer, tap in enumerate(is_tap) if tap] if isinstance(is_tap, list) else is_tap
        places = table.shape[0] if table and table.shape else 1  # With no table, tracing names it.
        return values | {"num_position_embeddings": places, "deepstack_visual_indexes": taps}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.width % self.heads or self.rope.rope_type != "axial" or not self.rope.pairs(self.head_dim):
            raise ValueError(
                f"its vision tower's {self.heads} heads cannot have axial positions in {self.width} values"
            )
        if math.isqrt(self.places) ** 2 != self.places:
            raise ValueError(f"its num_position_embeddings, {self.places}, is not a square")
        if sorted(set(self.taps)) != list(self.taps) or max(self.taps, default=0) >= self.layers:
            raise ValueError(f"its deepstack_visual_indexes, {list(self.taps)}, are not among its layers in order")
        return self

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def qkv_width(self) -> int:
        return 3 * self.width

    @property
    def patch_values(self) -> int:
        return 3 * self.patch**2

    @property
    def merged_width(self) -> int:
        return self.width * self.merge**2


def _table(values: Any, name: str) -> dict[str, Any]:
    table = values.get(name)
    return {name: value for name, value in table.items() if value is not None} if isinstance(table, dict) else {}
