"""Opens what users give as an image."""

from __future__ import annotations

import base64
import io
import os
import re
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from infer.checkpoints.files import refuse_stand_in
from infer.errors import InferError, UsageError, format_bytes

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_BYTES = 256 << 20
MAX_PIXELS = 1 << 26
MAX_SIDE = 1 << 16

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
        file = io.BytesIO(_content(source, name))
        with Image.open(file, formats=[each for each in _FORMATS if each in Image.OPEN]) as image:
            _check_size(image, name)
            ImageOps.exif_transpose(image, in_place=True)
            return _in_rgb(image)
    except InferError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InferError(f"{name} has too many pixels: the limit is {MAX_PIXELS:,}. Scale it down.") from None
    except UnidentifiedImageError:
        raise InferError(f"cannot read {name}: it is cut short, or not in a known format. Save it as PNG.") from None
    except Exception as error:  # A decoder reports damage with whatever exception it likes.
        reason = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise InferError(f"cannot read {name}: {reason}. Check the file, or save it again.") from error


def _check_size(image: Image, name: str) -> None:
    """By its header alone. A JPEG that is too large is decoded at half its size, still more than models see."""
    size = f"{image.width:,} × {image.height:,}"
    if image.width * image.height > MAX_PIXELS:
        image.draft(None, (image.width // 2, image.height // 2))
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
        raise InferError(
            f"{name} has too many pixels ({size}): the limit is {MAX_PIXELS:,}, and {MAX_SIDE:,} a side. Scale it down."
        )


def _content(source: object, name: str) -> bytes:
    if not (data := _bytes_of(source)):
        raise InferError(f"{name} is empty. Save or download it again.")
    if len(data) > MAX_BYTES:
        raise InferError(f"{name} is larger than the limit of {format_bytes(MAX_BYTES)}. Scale it down.")
    refuse_stand_in(name, data[:256])
    return data


def _bytes_of(source: object) -> bytes:
    if isinstance(source, bytes):
        return source
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"{source!r:.80} is not an image. Give a path, a data URL or a PIL image.")
    if isinstance(source, str) and (url := re.match(r"data:[^,]*;base64,", source)):
        return base64.b64decode(source[url.end() :])
    if isinstance(source, str) and re.match(r"data:|\w{2,}://", source):
        raise UsageError(f"cannot use {source:.80}: images are never downloaded. Give a path or a base64 data URL.")
    with open(os.path.expanduser(source), "rb") as file:
        return b"".join(islice(iter(lambda: file.read(1 << 20), b""), (MAX_BYTES >> 20) + 1))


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
