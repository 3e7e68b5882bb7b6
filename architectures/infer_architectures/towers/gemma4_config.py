"""The configs of Gemma 4's two ways to see: a transformer over patches, and the unified models' embedder."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import StrictBool, field_validator, model_validator

from infer.architecture import TiledImage
from infer.checkpoints import Checkpoint
from infer.config import count, key, size
from infer.errors import InferError
from infer.layers import Rope
from infer_architectures.towers.config import TowerConfig, stored_shape
from infer_architectures.towers.tensors import GGUF_PATCH, GGUF_POSITIONS

if TYPE_CHECKING:
    from PIL.Image import Image

_DEFAULTS = {"patch_size": 16, "rms_norm_eps": 1e-6, "text_width": 2304}


class Gemma4ImageConfig(TowerConfig):
    """What both kinds share: an image keeps its shape, and is scaled to as many tokens as `max_soft_tokens` allows."""

    processor_keys: ClassVar[Collection[str]] = (*TowerConfig.processor_keys, "max_soft_tokens")
    processor_defaults: ClassVar[Mapping[str, Any]] = {"do_normalize": False}

    merge: int = size("pooling_kernel_size", "projector.scale_factor", default=3)
    eps: float = key("rms_norm_eps", "attention.layer_norm_epsilon", ge=0, le=1e12)
    table_rows: int = size("position_embedding_size", "mm_posemb_size")
    """How many columns of patches, and how many rows, have an embedding."""
    resample: Literal[0, 1, 2, 3, 4, 5] = 3
    max_soft_tokens: int = size("max_soft_tokens", default=280)

    @classmethod
    def gather(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        values = super().gather(checkpoint)
        if checkpoint.convention == "gguf":
            values["position_embedding_size"] = stored_shape(checkpoint, GGUF_POSITIONS, 1)
        return values

    def to_gguf(self) -> dict[str, Any]:
        """llama.cpp requires an `image_size`, although images have no one size."""
        keys = super().to_gguf() | {"vision.image_size": 224}
        keys["vision.projector_type"] = keys.pop("projector_type")  # A file may have another for sound.
        return keys

    @property
    def positions(self) -> int:
        return 2 * self.table_rows

    def prepare(self, image: Image, max_tokens: int) -> TiledImage:
        most = min(self.max_soft_tokens, max_tokens)
        scale = math.sqrt(most * self.token_side**2 / (image.height * image.width))
        rows = math.floor(scale * image.height / self.token_side)
        columns = math.floor(scale * image.width / self.token_side)
        if not rows or not columns:  # A thin strip is squeezed.
            rows = min(max(image.height // image.width, 1), most)
            columns = min(max(image.width // image.height, 1), most)
        if max(rows, columns) * self.merge > self.table_rows:
            raise InferError(
                f"an image of {image.width} × {image.height} pixels has more than the {self.table_rows} patches a side "
                "that the vision tower has positions for. Crop it, or lower image_tokens."
            )
        return TiledImage("<|image><|image|><image|>", [self.cut(self.resized(image, rows, columns))])


class Gemma4TowerConfig(Gemma4ImageConfig):
    """The settings of the transformer over patches."""

    hf_defaults: ClassVar[Mapping[str, Any]] = {
        **_DEFAULTS,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 16,
        "num_attention_heads": 12,
        "num_key_value_heads": 12,
        "head_dim": 64,
        "position_embedding_size": 10_240,
    }

    projector_type: Literal["gemma4v"] = "gemma4v"
    mlp_width: int = size("intermediate_size", "feed_forward_length")
    heads: int = size("num_attention_heads", "attention.head_count")
    kv_heads: int = size("num_key_value_heads", "attention.head_count_kv")
    head_dim: int = size("head_dim", "attention.head_dim")
    rope: Rope = key("rope_parameters", default=Rope(rope_type="axial", rope_theta=100.0))
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    use_clipped_linears: StrictBool = False
    """Whether each matrix has bounds for its inputs and for its outputs."""
    standardize: StrictBool = False
    one: ClassVar[int] = 1

    @classmethod
    def gather(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        values = super().gather(checkpoint)
        if checkpoint.convention == "hf":
            return values
        head_dim = stored_shape(checkpoint, "v.blk.0.attn_q_norm.weight", 0)
        implied = {
            "head_dim": head_dim if head_dim > 1 else 4,
            "num_key_value_heads": max(stored_shape(checkpoint, "v.blk.0.attn_k.weight", 0) // max(head_dim, 1), 1),
            "rope_parameters": {"rope_theta": values.get("rope.freq_base", 100.0)},
            "use_clipped_linears": any(
                name.startswith("v.") and name.endswith("put_min") for name in checkpoint.tensors
            ),
            "standardize": "v.std_scale" in checkpoint.tensors,
        }
        return values | implied

    @field_validator("rope", mode="before")
    @classmethod
    def _axial_by_default(cls, rope: object) -> object:
        if not isinstance(rope, dict):
            return rope
        kind = rope.get("rope_type", "default")
        return {"rope_theta": 100.0, **rope, "rope_type": "axial" if kind == "default" else kind}

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.heads % self.kv_heads:
            raise ValueError(f"its vision tower's {self.heads} heads cannot share {self.kv_heads} KV heads")
        if self.rope.rope_type != "axial" or 2 * self.rope.pairs(self.head_dim) != self.head_dim:
            raise ValueError("its vision tower's rope_parameters are not axial ones for whole heads")
        return self

    def to_gguf(self) -> dict[str, Any]:
        return super().to_gguf() | {"vision.rope.freq_base": float(self.rope.rope_theta)}

    @property
    def q_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim


class Gemma4EmbedderConfig(Gemma4ImageConfig):
    """The settings of the embedder. It has no layers, and its one `patch` for a token is as large as the token."""

    hf_defaults: ClassVar[Mapping[str, Any]] = _DEFAULTS | {"mm_embed_dim": 3840, "mm_posemb_size": 1120}

    projector_type: Literal["gemma4uv"] = "gemma4uv"
    layers: int = count("block_count", default=0)
    width: int = size("mm_embed_dim", "embedding_length")

    @classmethod
    def gather(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        values = super().gather(checkpoint)
        if checkpoint.convention == "gguf":
            side = math.isqrt(stored_shape(checkpoint, GGUF_PATCH, -1) // 3) or 1
        else:
            sizes = values["patch_size"], values.get("pooling_kernel_size", 3)
            side = math.prod(sizes) if all(type(each) is int for each in sizes) else 0
        return values | {"patch_size": side, "pooling_kernel_size": 1}

    def to_gguf(self) -> dict[str, Any]:
        unused = ("block_count", "feed_forward_length", "attention.head_count")  # llama.cpp requires them.
        keys = super().to_gguf() | {f"vision.{name}": 0 for name in unused}
        if self.patch % 3 == 0:  # As published. Only the product of the two matters.
            keys |= {"vision.patch_size": self.patch // 3, "vision.projector.scale_factor": 3}
        return keys
