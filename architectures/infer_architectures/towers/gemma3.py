"""Gemma 3's tower: SigLIP on a square of one size, whose patches are averaged into a fixed number of tokens."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import StrictBool, model_validator

from infer import layers as nn
from infer.architecture import (
    Architecture,
    ExternalInput,
    Name,
    PreparedImage,
    Tensors,
    TiledImage,
    Weights,
    check_shape,
)
from infer.checkpoints import Checkpoint, StoredTensor
from infer.config import Positive, size
from infer.layers import Step, Tensor
from infer.ops import Interpolate
from infer_architectures.towers import siglip
from infer_architectures.towers.config import section
from infer_architectures.towers.ops import AveragePool
from infer_architectures.towers.tensors import GGUF_PROJECTION, with_axes_swapped, with_patch_convolution

if TYPE_CHECKING:
    from PIL.Image import Image

_MARKUP = "\n\n<start_of_image><image_soft_token><end_of_image>\n\n"


class Gemma3TowerConfig(siglip.SiglipConfig):
    """The settings of Gemma 3's tower, and of pan and scan, which also shows a long image in square crops."""

    hf_defaults: ClassVar[Mapping[str, Any]] = {
        **siglip.SiglipConfig.hf_defaults,
        "image_size": 224,
        "mm_tokens_per_image": 256,
        "text_width": 2304,
    }
    outer_keys: ClassVar[Collection[str]] = ("mm_tokens_per_image",)
    processor_keys: ClassVar[Collection[str]] = (
        *siglip.SiglipConfig.processor_keys,
        "do_pan_and_scan",
        "pan_and_scan_min_crop_size",
        "pan_and_scan_max_num_crops",
        "pan_and_scan_min_ratio_to_activate",
    )

    projector_type: Literal["gemma3"] = "gemma3"
    image_size: int = size("image_size")
    merge: int = size("projector.scale_factor", default=4)
    do_pan_and_scan: StrictBool = False
    pan_and_scan_min_crop_size: int = size("pan_and_scan_min_crop_size", default=256)
    pan_and_scan_max_num_crops: int = size("pan_and_scan_max_num_crops", default=4)
    pan_and_scan_min_ratio_to_activate: Positive = 1.2

    @classmethod
    def gather(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        values = super().gather(checkpoint)
        if checkpoint.convention == "gguf":
            return values
        side, patch, tokens = (values[name] for name in ("image_size", "patch_size", "mm_tokens_per_image"))
        if not all(type(each) is int and each > 0 for each in (side, patch, tokens)):
            raise checkpoint.unusable("its image_size, patch_size and mm_tokens_per_image are not all sizes")
        merge = side // patch // math.isqrt(tokens)
        if tokens * merge**2 != (side // patch) ** 2:
            raise checkpoint.unusable(f"its mm_tokens_per_image, {tokens}, are not equal squares of its patches")
        scaled_to = section(section(checkpoint.metadata, "image_processor"), "size")
        if any(length != side for length in scaled_to.values()):
            raise checkpoint.unusable(f"its image processor's size is {scaled_to!r:.80}, and its image_size is {side}")
        return values | {"projector.scale_factor": merge}

    @model_validator(mode="after")
    def _check_squares(self) -> Self:
        if not self.side or self.side % self.merge:
            raise ValueError(f"its tower's {self.side} patches a side cannot be pooled in squares of {self.merge}")
        return self

    @property
    def side(self) -> int:
        return self.image_size // self.patch

    @property
    def positions(self) -> int:
        return self.side**2

    def prepare(self, image: Image, max_tokens: int) -> TiledImage:
        """The whole image, and then its crops if `max_tokens` has room for them."""
        crops = self._crops(image, max_tokens // (self.side // self.merge) ** 2 - 1)
        markup = _MARKUP
        if crops:
            markup = f"Here is the original image {_MARKUP} and here are some crops to help you see better "
            markup += " ".join([_MARKUP] * len(crops))
        return TiledImage(markup, [self._square(each) for each in (image, *crops)])

    def _square(self, image: Image) -> PreparedImage:
        tile = self.cut(image.resize((self.image_size, self.image_size), self.resample))
        return replace(tile, external={**tile.external, "places": tile.patches[:, 1:].astype(np.float32)})

    def _crops(self, image: Image, most: int) -> list[Image]:
        short, long = sorted(image.size)
        if not self.do_pan_and_scan or most < 2 or long / short < self.pan_and_scan_min_ratio_to_activate:
            return []
        count = max(min(math.floor(long / short + 0.5), long // self.pan_and_scan_min_crop_size), 2)
        count = min(count, self.pan_and_scan_max_num_crops, most)
        length = math.ceil(long / count)
        if min(length, short) < self.pan_and_scan_min_crop_size:
            return []
        spans = [(start, min(start + length, long)) for start in range(0, long, length)]
        is_wide = image.width >= image.height
        return [image.crop((start, 0, end, short) if is_wide else (0, start, short, end)) for start, end in spans]


_PROJECTION = "multi_modal_projector.mm_input_projection_weight"
TENSORS = siglip.TENSORS | {
    "pooled_norm": Name(
        "multi_modal_projector.mm_soft_emb_norm.weight", "mm.soft_emb_norm.weight", ("width",), hf_offset=1.0
    ),
    "projection": Name(_PROJECTION, GGUF_PROJECTION, ("text_width", "width"), precision="full"),
}


def forward(w: Weights, config: Gemma3TowerConfig, step: Step) -> Tensor:
    (positions,) = step.apply(Interpolate(config.side, config.width), ExternalInput("places", 2), w.positions)
    pooled = siglip.encode(positions, w, config).apply(AveragePool(config.merge**2))
    return nn.rms_norm(pooled, w.pooled_norm, config.eps) @ w.projection


def tower_tensors(tensors: Tensors, config: Gemma3TowerConfig) -> Tensors:
    """Both kinds of file have the projection as [inputs, outputs]."""
    own = siglip.siglip_tensors(tensors, config)
    for name in own.keys() & {_PROJECTION, GGUF_PROJECTION}:
        own[name] = _transposed(own[name], config.width, config.text_width)
    return own


def tower_file_tensors(tensors: Tensors, config: Gemma3TowerConfig) -> Tensors:
    projection = _transposed(tensors[GGUF_PROJECTION], config.text_width, config.width)
    return with_patch_convolution(tensors, config) | {GGUF_PROJECTION: projection}


def _transposed(matrix: StoredTensor, rows: int, columns: int) -> StoredTensor:
    check_shape(matrix, (rows, columns))
    return with_axes_swapped(matrix, (1, rows, columns, 1), (columns, rows))


TOWER = Architecture("clip", (), Gemma3TowerConfig, TENSORS, forward, arrange=tower_tensors, restore=tower_file_tensors)
