"""The config of Qwen's vision tower, from `vision_config` and the image processor's, or from an `mmproj` file."""

from __future__ import annotations

import math
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from infer.architecture import Misfit
from infer.checkpoints import Checkpoint
from infer.config import key, size
from infer.layers import Rope
from infer_architectures.towers import config as shared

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
# What transformers takes for keys that a processor's config leaves out. They are Qwen2-VL's.
_PROCESSOR_DEFAULTS = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
    "shortest_edge": 56 * 56,
    "longest_edge": 28 * 28 * 1280,
}
_PROCESSOR = ("min_pixels", "max_pixels", "resample", "rescale_factor", "do_resize")


class TowerConfig(shared.TowerConfig):
    """The settings of Qwen's vision tower, and of the preprocessing of its images."""

    layers: int = size("depth", "num_hidden_layers", "block_count")
    mlp_width: int = size("intermediate_size", "feed_forward_length")
    heads: int = size("num_heads", "num_attention_heads", "attention.head_count")
    text_width: int = size("out_hidden_size", "projection_dim")
    frames: int = size("temporal_patch_size", default=2)
    merge: int = size("spatial_merge_size", default=2)
    positions: int = size("num_position_embeddings")
    deepstack: tuple[Annotated[int, Field(ge=0)], ...] = key("deepstack_visual_indexes", default=())
    """The layers whose outputs also go to the text model."""
    eps: ClassVar[float] = 1e-6
    """It is fixed in transformers. What an mmproj file states is the text model's, which the converter copies."""
    rope: Rope = key("rope_parameters", default=Rope(rope_type="axial"))
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    in_channels: Literal[3] = 3
    projector_type: Literal["qwen3vl_merger"] = "qwen3vl_merger"
    use_gelu: Literal[True] = True

    min_pixels: int = key("min_pixels", "shortest_edge", "image_min_pixels", default=64 * 64, ge=0, le=2**40)
    max_pixels: int = key("max_pixels", "longest_edge", "image_max_pixels", default=4096 * 4096, gt=0, le=2**40)
    resample: Literal[0, 1, 2, 3, 4, 5] = 3

    @classmethod
    def gather(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        if checkpoint.convention == "hf":
            tower, processor = (
                shared.section(checkpoint.metadata, name) for name in ("vision_config", "image_processor")
            )
            chosen = shared.processor_settings(processor, _PROCESSOR)
            defaults = _HF_DEFAULTS | (_PROCESSOR_DEFAULTS if processor else {})
            return defaults | tower | shared.section(processor, "size") | chosen
        values = super().gather(checkpoint)
        flags = values.get("is_deepstack_layers", [])
        deepstack = [layer for layer, flag in enumerate(flags) if flag] if isinstance(flags, list) else flags
        table = checkpoint.tensors.get("v.position_embd.weight")
        positions = table.shape[0] if table and table.shape else 1  # A missing table is reported later, by name.
        return values | {"num_position_embeddings": positions, "deepstack_visual_indexes": deepstack}

    @field_validator("rope")
    @classmethod
    def _axial_by_default(cls, rope: Rope) -> Rope:
        return rope.model_copy(update={"rope_type": "axial"}) if rope.rope_type == "default" else rope

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.width % self.heads or self.rope.rope_type != "axial" or not self.rope.pairs(self.head_dim):
            raise ValueError(
                f"its vision tower's {self.heads} heads cannot have axial positions in {self.width} values"
            )
        if math.isqrt(self.positions) ** 2 != self.positions:
            raise ValueError(f"its num_position_embeddings, {self.positions}, is not a square")
        indexes = list(self.deepstack)
        if len(set(indexes)) != len(indexes) or max(indexes, default=0) >= self.layers:
            raise ValueError(f"its deepstack_visual_indexes, {indexes}, are not distinct layers of its tower")
        return self

    def to_gguf(self) -> dict[str, Any]:
        for name in ("rescale_factor", "resample"):
            if not math.isclose(getattr(self, name), TowerConfig.model_fields[name].default):
                raise Misfit(f"an mmproj file cannot state the {name} of its image processor")
        vision = {
            "block_count": self.layers,
            "embedding_length": self.width,
            "feed_forward_length": self.mlp_width,
            "attention.head_count": self.heads,
            "attention.layer_norm_epsilon": self.eps,
            "projection_dim": self.text_width,
            "patch_size": self.patch,
            "image_size": math.isqrt(self.positions) * self.patch,
            "spatial_merge_size": self.merge,
            "is_deepstack_layers": [layer in self.deepstack for layer in range(self.layers)],
            "image_mean": self.image_mean,
            "image_std": self.image_std,
            "image_min_pixels": self.min_pixels,
            "image_max_pixels": self.max_pixels,
        }
        general = {"has_vision_encoder": True, "projector_type": self.projector_type, "use_gelu": self.use_gelu}
        return general | {f"vision.{name}": value for name, value in vision.items()}

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def qkv_width(self) -> int:
        return 3 * self.width

    @property
    def merged_width(self) -> int:
        return self.width * self.merge**2


class TowerConfigWithoutDeepstack(TowerConfig):
    """Qwen3.5's tower has no deepstack, whatever its config says."""

    @classmethod
    def gather(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        values = super().gather(checkpoint)
        is_another_familys = any(name.startswith("v.deepstack.") for name in checkpoint.tensors)
        return values if is_another_familys else values | {"deepstack_visual_indexes": []}
