"""LFM2-VL's tower: SigLIP 2 on an image at its own shape, or on the tiles of a large one and then its thumbnail."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import StrictBool, model_validator

from infer import layers as nn
from infer.architecture import Architecture, ExternalInput, Name, PreparedImage, TiledImage, Weights
from infer.checkpoints import Checkpoint, read_bytes
from infer.config import Positive, key, size
from infer.layers import Step, Tensor
from infer.ops import Floats, Select
from infer_architectures.towers import siglip
from infer_architectures.towers.config import stored_shape
from infer_architectures.towers.ops import Resample
from infer_architectures.towers.tensors import GGUF_POSITIONS, with_bias, with_patch_convolution

if TYPE_CHECKING:
    from PIL.Image import Image

_FILTERS = {"lanczos": 1, "bilinear": 2, "bicubic": 3}
"""Pillow's number for each filter that an `mmproj` file may name."""
_PROJECTOR_EPS = 1e-5


class Lfm2TowerConfig(siglip.SiglipConfig):
    """The settings of LFM2-VL's tower and projector, and of the scaling and tiling of its images."""

    hf_defaults: ClassVar[Mapping[str, Any]] = {
        **siglip.SiglipConfig.hf_defaults,
        "num_patches": 256,
        "projector_hidden_size": 2560,
        "text_width": 2560,
    }
    outer_keys: ClassVar[Collection[str]] = (
        *("downsample_factor", "projector_hidden_size", "projector_hidden_act"),
        *("projector_bias", "projector_use_layernorm"),
    )
    processor_keys: ClassVar[Collection[str]] = (
        *("rescale_factor", "resample", "min_image_tokens", "max_image_tokens", "use_image_special_tokens"),
        *("do_image_splitting", "min_tiles", "max_tiles", "tile_size", "max_pixels_tolerance", "use_thumbnail"),
    )

    projector_type: Literal["lfm2"] = "lfm2"
    positions: int = size("num_patches")
    merge: int = size("downsample_factor", "projector.scale_factor", default=2)
    projector_width: int = size("projector_hidden_size")
    projector_hidden_act: Literal["gelu", "gelu_pytorch_tanh"] = "gelu"
    projector_bias: StrictBool = True
    projector_use_layernorm: StrictBool = True

    min_image_tokens: int = size("min_image_tokens", default=64)
    max_image_tokens: int = size("max_image_tokens", default=256)
    """The most tokens of an image that is not tiled, and of a thumbnail."""
    do_image_splitting: StrictBool = True
    min_tiles: int = key("min_tiles", "preproc_min_tiles", default=2, gt=0, le=1024)
    max_tiles: int = key("max_tiles", "preproc_max_tiles", default=10, gt=0, le=1024)
    tile_size: int = size("tile_size", "preproc_tile_size", default=512)
    max_pixels_tolerance: Positive = key("max_pixels_tolerance", "preproc_max_pixels_tolerance", default=2.0)
    """An image is tiled if it has more than so many times `max_image_tokens`."""
    use_thumbnail: StrictBool = True
    use_image_special_tokens: StrictBool = True

    @classmethod
    def gather(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        values = super().gather(checkpoint)
        if checkpoint.convention == "hf":
            return _markup_settings(checkpoint) | values
        named = values.get("image_resize_algo", "bilinear")
        implied = {
            "resample": _FILTERS.get(named, named) if isinstance(named, str) else named,
            "num_patches": stored_shape(checkpoint, GGUF_POSITIONS, 0),
            "projector_hidden_size": stored_shape(checkpoint, "mm.1.weight", 0),
            "projector_bias": "mm.1.bias" in checkpoint.tensors,
            "projector_use_layernorm": "mm.input_norm.weight" in checkpoint.tensors,
        }
        return implied | values

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.side**2 != self.positions:
            raise ValueError(f"its num_patches, {self.positions}, is not a square")
        if self.splits and (self.min_tiles > self.max_tiles or self.tile_size % self.token_side):
            raise ValueError(
                f"it cannot cut an image into {self.min_tiles} to {self.max_tiles} tiles of {self.tile_size} pixels, "
                f"with tokens of {self.token_side}"
            )
        return self

    def to_gguf(self) -> dict[str, Any]:
        names = {number: name for name, number in _FILTERS.items()}
        vision = {
            "image_size": 256,  # llama.cpp requires it, although images have no one size.
            "projector.scale_factor": self.merge,
            "projector_hidden_act": self.projector_hidden_act,
            "image_resize_algo": names.get(self.resample, "bilinear"),
            "preproc_min_tiles": self.min_tiles if self.splits else 1,
            "preproc_max_tiles": self.max_tiles if self.splits else 1,
            "preproc_max_pixels_tolerance": float(self.max_pixels_tolerance),
        }
        return super().to_gguf() | {f"vision.{name}": value for name, value in vision.items()}

    @property
    def side(self) -> int:
        return math.isqrt(self.positions)

    @property
    def merged_width(self) -> int:
        return self.width * self.merge**2

    @property
    def splits(self) -> bool:
        return self.do_image_splitting and self.max_tiles > 1

    def prepare(self, image: Image, max_tokens: int) -> TiledImage:
        """An image that `max_tokens` leaves no room to tile is scaled down whole."""
        whole = self.resized(image, *self._token_grid(image, max_tokens))
        thumbnail_tokens = whole.width * whole.height // self.token_side**2 if self.use_thumbnail else 0
        grid = self._tile_grid(image, max_tokens - thumbnail_tokens)
        parts = self._tiles(image, *grid) if grid else [("", whole)]
        if len(parts) > 1 and self.use_thumbnail:
            parts.append(("<|img_thumbnail|>", whole))
        markup = "<image>" * len(parts)
        if self.use_image_special_tokens:
            markup = "<|image_start|>" + "".join(f"{label}<image>" for label, _ in parts) + "<|image_end|>"
        return TiledImage(markup, [self._with_filter(part) for _, part in parts])

    def _token_grid(self, image: Image, max_tokens: int) -> tuple[int, int]:
        """Rows and columns of tokens that keep an image near its size and shape, within the limits on their number."""
        most = min(self.max_image_tokens, max_tokens)
        lengths = image.height, image.width
        area = image.height * image.width
        rows, columns = (max(round(length / self.token_side), 1) for length in lengths)
        if rows * columns < min(self.min_image_tokens, most):
            scale = math.sqrt(self.min_image_tokens * self.token_side**2 / area)
            rows, columns = (math.ceil(length * scale / self.token_side) for length in lengths)
            most = max_tokens  # Rounding up may pass `max_image_tokens`.
        if rows * columns > most:
            scale = math.sqrt(area / (most * self.token_side**2))
            rows, columns = (max(math.floor(length / scale / self.token_side), 1) for length in lengths)
        return min(rows, max_tokens), min(columns, max_tokens)  # A thin strip is squeezed.

    def _tile_grid(self, image: Image, max_tokens: int) -> tuple[int, int] | None:
        """The rows and columns of tiles that are nearest to the image's shape, if it is to be tiled."""
        rounded = (max(round(length / self.token_side) * self.token_side, self.patch) for length in image.size)
        if (
            not self.splits
            or math.prod(rounded) <= self.max_image_tokens * self.token_side**2 * self.max_pixels_tolerance
        ):
            return None
        most = min(self.max_tiles, max_tokens // (self.tile_size // self.token_side) ** 2)
        best = None
        least_error = math.inf
        for count in range(self.min_tiles, most + 1):
            # Of two grids that are equally near, the larger is taken if the image fills half of it.
            fills_half = 2 * image.width * image.height > count * self.tile_size**2
            for rows in (rows for rows in range(count, 0, -1) if count % rows == 0):
                error = abs(image.width / image.height - count // rows / rows)
                if error < least_error or (error == least_error and fills_half):
                    best = rows, count // rows
                    least_error = error
        return best

    def _tiles(self, image: Image, rows: int, columns: int) -> list[tuple[str, Image]]:
        """Each tile, after the token that says where it lies."""
        length = self.tile_size
        resized = image.resize((columns * length, rows * length), self.resample)
        tiles = []
        for row, column in itertools.product(range(rows), range(columns)):
            label = f"<|img_row_{row + 1}_col_{column + 1}|>" if rows * columns > 1 else ""
            tiles.append(
                (label, resized.crop((column * length, row * length, (column + 1) * length, (row + 1) * length)))
            )
        return tiles

    def _with_filter(self, image: Image) -> PreparedImage:
        """An image's patches, with the weights that stretch the table of positions over them."""
        tile = self.cut(image)
        by_row = _triangle_filter(self.side, image.height // self.patch)[tile.patches[:, 1]]
        by_column = _triangle_filter(self.side, image.width // self.patch)[tile.patches[:, 2]]
        return replace(tile, external={**tile.external, "filter": np.hstack([by_row, by_column])})


def _markup_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """The setting that belongs to the whole processor, and not to its image processor."""
    file = checkpoint.path / "processor_config.json"
    stated = json.loads(read_bytes(file)).get("use_image_special_tokens") if file.is_file() else None
    return {} if stated is None else {"use_image_special_tokens": stated}


def _triangle_filter(sources: int, targets: int) -> Floats:
    """The weights of bilinear resizing with antialiasing, as [target, source]."""
    scale = sources / targets
    distances = np.abs((np.arange(targets)[:, None] + 0.5) * scale - (np.arange(sources) + 0.5))
    weights = np.maximum(1 - distances / max(scale, 1), 0)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)


_PROJECTOR = "multi_modal_projector"
TENSORS = {
    **siglip.TENSORS,
    **with_bias("merged_norm", f"{_PROJECTOR}.layer_norm", "mm.input_norm", "merged_width"),
    "merge_up": Name(
        f"{_PROJECTOR}.linear_1.weight", "mm.1.weight", ("projector_width", "merged_width"), biased="projector_bias"
    ),
    "merge_down": Name(
        f"{_PROJECTOR}.linear_2.weight", "mm.2.weight", ("text_width", "projector_width"), biased="projector_bias"
    ),
}


def forward(w: Weights, config: Lfm2TowerConfig, step: Step) -> Tensor:
    (positions,) = step.apply(
        Resample(config.side, config.width), ExternalInput("filter", 2 * config.side), w.positions
    )
    (merged,) = step.apply(Select(config.merge**2), siglip.encode(positions, w, config))
    if config.projector_use_layernorm:
        merged = nn.layer_norm(merged, w.merged_norm, w.merged_norm_bias, _PROJECTOR_EPS)
    else:
        w.skip("merged_norm", "merged_norm_bias")
    activation = nn.exact_gelu if config.projector_hidden_act == "gelu" else nn.gelu
    return activation(merged @ w.merge_up) @ w.merge_down


TOWER = Architecture(
    "clip", (), Lfm2TowerConfig, TENSORS, forward, arrange=siglip.siglip_tensors, restore=with_patch_convolution
)
