"""Opens what users give as an image."""

from __future__ import annotations

import base64
import io
import os
import re
from typing import TYPE_CHECKING, Any

import numpy as np

from infer.errors import InferError, UsageError

if TYPE_CHECKING:
    from PIL.Image import Image

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "ICO", "JPEG2000")
"""Pillow has many more, some of which start other programs."""


def open_image(source: object) -> Image:
    """A path, a data URL, a file's bytes or a PIL image: upright, in RGB, and on white where it is transparent."""
    try:
        from PIL import Image, ImageOps, UnidentifiedImageError
    except ImportError:
        raise InferError("images need Pillow. Install it, or infer's extra `vision`.") from None

    is_path = isinstance(source, os.PathLike) or (isinstance(source, str) and not source.startswith("data:"))
    name = f"the image {source}" if is_path else "an image"
    try:
        if isinstance(source, Image.Image):
            return _in_rgb(ImageOps.exif_transpose(source))
        Image.init()
        with Image.open(_file_of(source), formats=[each for each in _FORMATS if each in Image.OPEN]) as image:
            return _in_rgb(ImageOps.exif_transpose(image))
    except InferError:
        raise
    except UnidentifiedImageError:
        raise InferError(f"cannot read {name}: it is not in a known format. Save it as PNG or JPEG.") from None
    except Exception as error:  # A decoder reports damage with whatever exception it likes.
        reason = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise InferError(f"cannot read {name}: {reason}. Check the file, or save it again.") from error


def _file_of(source: object) -> Any:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"{source!r:.80} is not an image. Give a path, a data URL or a PIL image.")
    if isinstance(source, str) and (url := re.match(r"data:[^,]*;base64,", source)):
        return io.BytesIO(base64.b64decode(source[url.end() :]))
    if isinstance(source, str) and re.match(r"data:|\w{2,}://", source):
        raise UsageError(f"cannot use {source:.80}: images are never downloaded. Give a path or a base64 data URL.")
    return os.path.expanduser(source)


def _in_rgb(image: Image) -> Image:
    from PIL import Image

    if not image.width or not image.height:
        raise InferError("an image has no pixels. Give another.")
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to a byte.
        values = np.nan_to_num(np.asarray(image, np.float32))
        is_16_bit = image.mode.startswith("I;16") or values.max() > 255
        white = 65535 if is_16_bit else 1 if image.mode == "F" and values.max() <= 1 else 255
        image = Image.fromarray(np.clip(values * (255 / white), 0, 255).round().astype(np.uint8))
    if image.has_transparency_data:
        layer = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), layer)
    return image.convert("RGB")
