"""Decodes an image's file to RGB, at a cost that its header foretells. This is the only module that needs Pillow."""

from __future__ import annotations

import io
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import numpy as np
from PIL import ExifTags, Image, ImageOps
from PIL.JpegImagePlugin import JpegImageFile

FULL_SIZE_PIXELS = 1 << 24
"""An image of up to so many pixels is never shrunk here, so a model sees just what transformers would show it."""
MAX_SCANS = 100
"""Each scan of a JPEG is a pass over all its pixels. Encoders write about ten."""

_STRIP_PIXELS = 1 << 19
_START_OF_SCAN = re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e]")
_WORKING_BYTES = {"WEBP": 12, "AVIF": 12, "JPEG2000": 12, "TIFF": 3}
"""What a format's decoder may hold for each pixel, besides the decoded image."""


@dataclass(frozen=True)
class Header:
    """An image that is open and not yet decoded."""

    image: Image.Image
    size: tuple[int, int]
    """As the file has it. A large JPEG is decoded to less."""
    memory: int
    """The bytes that decoding it takes."""


def read_header(data: bytes, formats: Sequence[str], wanted_pixels: int) -> Header | None:
    """None if the file has none of the formats. A large JPEG is set to decode to no less than `wanted_pixels`."""
    # `Image.open` would apply Pillow's limit, which is for the whole process and below what cameras make.
    Image.init()
    openers = (Image.OPEN[name] for name in formats if name in Image.OPEN)
    opener = next((opener for opener, accepts in openers if accepts and accepts(data[:16]) is True), None)
    if opener is None:
        return None
    file = io.BytesIO(data)
    image = opener(file, "")
    size = image.size
    if isinstance(image, JpegImageFile):
        working = _coefficient_bytes(image, data)
        factor = _shrink_factor(image, wanted_pixels)
        image.draft(None, (max(image.width // factor, 1), max(image.height // factor, 1)))
    else:
        working = image.width * image.height * _WORKING_BYTES.get(image.format or "", 0)
        _scale_transparent_colour(image, data)
    pixel_bytes = 1 if image.mode in ("1", "L", "P") else 2 if image.mode.startswith("I;16") else 4
    return Header(image, size, working + image.width * image.height * pixel_bytes)


def to_rgb(image: Image.Image, wanted_pixels: int) -> Image.Image:
    """Upright, and on white where it is transparent. A large image shrinks, to no less than `wanted_pixels`."""
    image.load()
    factor = _shrink_factor(image, wanted_pixels)
    width, height = image.size
    # Strip by strip, no second copy of the whole image is ever made.
    rows = factor * max(_STRIP_PIXELS // (width * factor), 1)
    boxes = [(0, top, width, min(top + rows, height)) for top in range(0, height, rows)]
    to_bytes = _byte_converter(image, boxes)
    result = Image.new("RGB", (math.ceil(width / factor), math.ceil(height / factor)))
    for box in boxes:
        strip = _on_white(to_bytes(image.crop(box)))
        result.paste(strip.reduce(factor), (0, box[1] // factor))
    # Viewers show a photograph whose EXIF is damaged, and its parser raises whatever it likes.
    with suppress(Exception):
        result.getexif()[ExifTags.Base.Orientation] = image.getexif()[ExifTags.Base.Orientation]
    ImageOps.exif_transpose(result, in_place=True)
    return result


def _shrink_factor(image: Image.Image, wanted_pixels: int) -> int:
    pixels = image.width * image.height
    return max(math.isqrt(pixels // wanted_pixels), 1) if pixels > FULL_SIZE_PIXELS else 1


def _coefficient_bytes(image: JpegImageFile, data: bytes) -> int:
    """A JPEG that comes in several scans is held whole, whatever size it is decoded to."""
    lengths = [scan[0][-1] for scan in islice(_START_OF_SCAN.finditer(data), MAX_SCANS + 1)]
    if len(lengths) > MAX_SCANS:
        raise ValueError(f"it has more than the limit of {MAX_SCANS} scans")
    has_every_channel_in_each_scan = all(length >= 6 + 2 * image.layers for length in lengths)
    if has_every_channel_in_each_scan and not image.info.get("progressive"):
        return 0
    samples = [across * down for _, across, down, _ in image.layer]
    return 2 * image.width * image.height * sum(samples) // max(samples)


def _scale_transparent_colour(image: Image.Image, data: bytes) -> None:
    """Pillow brings a PNG's samples to 8 bits, and leaves the colour that stands for transparency as it was."""
    colour = image.info.get("transparency")
    if image.format != "PNG" or colour is None:
        return
    depth = data[24]
    if image.mode == "RGB" and depth == 16:
        image.info["transparency"] = tuple(sample >> 8 for sample in colour)
    elif image.mode == "L" and depth < 8 and colour < 1 << depth:
        image.info["transparency"] = colour * 255 // ((1 << depth) - 1)


def _byte_converter(
    image: Image.Image, boxes: Sequence[tuple[int, int, int, int]]
) -> Callable[[Image.Image], Image.Image]:
    """What scales a strip's samples to a byte each. Pillow would clip the wider ones."""
    if not image.mode.startswith(("I", "F")):
        return lambda strip: strip

    def values_of(strip: Image.Image) -> np.typing.NDArray[np.float32]:
        return np.nan_to_num(np.asarray(strip, np.float32))

    if image.mode.startswith("I;16") or image.format == "PNG":
        white = 65535
    else:
        brightest = max(values_of(image.crop(box)).max() for box in boxes)
        white = 65535 if brightest > 255 else 1 if image.mode == "F" and brightest <= 1 else 255

    def convert(strip: Image.Image) -> Image.Image:
        values = values_of(strip)
        if "transparency" in image.info:
            values[values == image.info["transparency"]] = white
        return Image.fromarray((np.clip(values, 0, white) * (255 / white)).round().astype(np.uint8))

    return convert


def _on_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        layer = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), layer)
    return image.convert("RGB")
