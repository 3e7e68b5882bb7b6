"""Opens what users give as an image, within limits, and says which image is at fault when it cannot."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import islice
from typing import TYPE_CHECKING

from infer.checkpoints.files import refuse_lfs_pointer
from infer.errors import InferError, UsageError, format_bytes
from infer.model.vision.data_urls import decode_inline, is_inline

if TYPE_CHECKING:
    from PIL.Image import Image

    from infer.model.vision.decoding import Header

MAX_BYTES = 256 << 20
MAX_PIXELS = 1 << 28
MAX_SIDE = 1 << 16
MAX_MEMORY = 1 << 30

WANTED_PIXELS = 1 << 24
"""The most that Qwen's processors keep of an image, for callers that have no model to ask."""

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "ICO", "JPEG2000")
"""Pillow has many more, some of which start other programs."""


class ImageError(InferError):
    """An image cannot be read, or is past a limit."""


class ImageTooLarge(ImageError):
    """An image is past a limit."""


def name_of(source: object, number: int = 1, count: int = 1) -> str:
    """What errors call an image, which is the `number`th of `count`."""
    if isinstance(source, os.PathLike) or (isinstance(source, str) and not is_inline(source)):
        return f"the image {source!s:.300}"
    return "an image" if count == 1 else f"image {number} of {count}"


def open_image(source: object, name: str | None = None, wanted_pixels: int = WANTED_PIXELS) -> Image:
    """A path, a data URL, a file's bytes or a PIL image: upright, in RGB, and on white where it is transparent.

    An image far larger than `wanted_pixels` shrinks by a whole factor.
    """
    name = name or name_of(source)
    _require_pillow()
    from PIL.Image import Image

    from infer.model.vision.decoding import to_rgb

    with _explained(name):
        if isinstance(source, Image):
            if not source.width or not source.height:
                raise ImageError(f"{name} has no pixels. Give another.")
            return to_rgb(source, wanted_pixels)
        with checked_header(read_file(source, name), name, wanted_pixels).image as image:
            return to_rgb(image, wanted_pixels)


def read_file(source: object, name: str, max_bytes: int = MAX_BYTES) -> bytes:
    """The bytes of an image that is given as a path, inline in a string, or as bytes."""
    with _explained(name):
        data = _bytes_of(source, name)
    if not data:
        raise ImageError(f"{name} is empty. Save or download it again.")
    if len(data) > max_bytes:
        raise ImageTooLarge(
            f"{name} is larger than the limit of {format_bytes(max_bytes)}. Compress it, or scale it down."
        )
    return data


def checked_header(
    data: bytes, name: str, wanted_pixels: int, formats: Sequence[str] = _FORMATS, max_memory: int = MAX_MEMORY
) -> Header:
    """Refuses, before any pixel is decoded, a file that would cost too much."""
    _require_pillow()
    from infer.model.vision.decoding import read_header

    refuse_lfs_pointer(name, data[:256])
    with _explained(name):
        header = read_header(data, formats, wanted_pixels)
    if header is None:
        raise ImageError(f"cannot read {name}: it is not in a known format. Save it as PNG or JPEG.")
    width, height = header.size
    too_many = f"{name} has too many pixels ({width:,} × {height:,})"
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise ImageTooLarge(f"{too_many}: the limit is {MAX_PIXELS:,}, and {MAX_SIDE:,} a side. Scale it down.")
    if header.memory > max_memory:
        raise ImageTooLarge(
            f"{too_many}: decoding it takes {format_bytes(header.memory)}, and the limit is "
            f"{format_bytes(max_memory)}. Scale it down, or save it as a JPEG that is not progressive."
        )
    return header


def _require_pillow() -> None:
    if not find_spec("PIL"):
        raise InferError("images need Pillow. Install it, or infer's extra `vision`.")


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except InferError:
        raise
    except Exception as error:  # A decoder reports damage with whatever exception it likes.
        reason = str(getattr(error, "strerror", None) or error).rstrip(".") or type(error).__name__
        raise ImageError(f"cannot read {name}: {reason}. Check the file, or save it again.") from error


def _bytes_of(source: object, name: str) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"{source!r:.80} is not an image. Give a path, a data URL or a PIL image.")
    if isinstance(source, str) and is_inline(source):
        return decode_inline(source)
    if isinstance(source, str) and re.match(r"\s*\w{2,}://", source):
        raise UsageError(f"cannot use {name}: images are never downloaded. Give a path or a data URL.")
    with open(os.path.expanduser(source), "rb") as file:
        return b"".join(islice(iter(lambda: file.read(1 << 20), b""), (MAX_BYTES >> 20) + 1))
