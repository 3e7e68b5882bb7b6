"""Checks a request's images before any is decoded. The model would open a path, so none may get past here."""

from __future__ import annotations

from collections.abc import Sequence

from infer.errors import InferError
from infer.model.prompts import Messages
from infer.model.vision.data_urls import is_inline
from infer.model.vision.images import ImageError, ImageTooLarge, checked_header, name_of, read_file
from infer_server.config import Config
from infer_server.problems import Problem

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_WANTED_PIXELS = 1 << 22
"""What a model keeps of an image under the default `image_tokens`."""


def images_in(messages: Messages) -> list[str]:
    """The routes build every part themselves, so this is the only form that an image has."""
    parts = (part for message in messages if isinstance(message.get("content"), list) for part in message["content"])
    return [part["image_url"]["url"] for part in parts if part["type"] != "text"]


def check_images(urls: Sequence[str], config: Config) -> None:
    try:
        _check(urls, config)
    except ImageError as error:
        raise Problem.of(error) from None
    except InferError as error:
        raise Problem.of(ImageError(str(error))) from None


def _check(urls: Sequence[str], config: Config) -> None:
    if len(urls) > config.max_images:
        raise ImageTooLarge(f"the request has {len(urls)} images, and the limit is {config.max_images}. Send fewer.")
    pixels = 0
    for number, url in enumerate(urls, 1):
        name = name_of(b"", number, len(urls))
        pixels += _decoded_pixels(url, name, config)
        if pixels > config.max_pixels:
            raise ImageTooLarge(
                f"{name} brings the request to {pixels} pixels, and the limit is {config.max_pixels}. "
                "Scale the images down, or send fewer."
            )


def _decoded_pixels(url: str, name: str, config: Config) -> int:
    """By the header alone. A JPEG that is decoded to a smaller size counts as that."""
    if not is_inline(url):
        raise ImageError(f"cannot use {name}, {url!r:.80}: the server fetches nothing. Send a base64 data URL.")
    data = read_file(url, name, config.max_image_bytes)
    header = checked_header(data, name, _WANTED_PIXELS, _FORMATS, config.max_image_memory)
    with header.image as image:
        return max(image.width * image.height, header.memory // 4)
