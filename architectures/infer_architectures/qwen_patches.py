"""From an image to the rows that Qwen's vision tower takes."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from infer.architecture import PreparedImage
from infer_architectures.qwen_vision_config import TowerConfig

if TYPE_CHECKING:
    from PIL.Image import Image


def grid_for(height: int, width: int, config: TowerConfig, max_tokens: int) -> tuple[int, int]:
    """Rows and columns of tokens that keep an image near its size and shape, within the limits on its area."""
    side = config.token_side
    max_pixels = min(config.max_pixels, max_tokens * side**2)
    rows = round(height / side)
    columns = round(width / side)
    if rows * columns * side**2 < min(max(config.min_pixels, 1), max_pixels):
        scale = math.sqrt(max(config.min_pixels, 1) / (height * width))
        rows = math.ceil(height * scale / side)
        columns = math.ceil(width * scale / side)
        max_pixels = max_tokens * side**2
    if rows * columns * side**2 > max_pixels:
        scale = math.sqrt(height * width / max_pixels)
        rows, columns = (max(math.floor(length / scale / side), 1) for length in (height, width))
    return min(rows, max_tokens), min(columns, max_tokens)  # A thin strip is squeezed.


def cut_into_patches(image: Image, config: TowerConfig, max_tokens: int) -> PreparedImage:
    """Resize, normalise and cut up an image. The patches of each token are neighbours, and tokens go row by row."""
    rows, columns = grid_for(image.height, image.width, config, max_tokens)
    image_patches = config.cut(config.resized(image, rows, columns))
    patches = image_patches.patches
    # The corners of the image lie on those of the table of position embeddings.
    places = patches[:, 1:] * (math.isqrt(config.positions) - 1) / np.maximum(patches[-1, 1:], 1)
    tokens = np.indices((1, rows, columns), np.int32).reshape(3, -1).T
    return PreparedImage({**image_patches.external, "places": places}, patches, tokens)
