"""Checks a request's images before any is decoded. The model would open a path, so none may get past here."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from infer import InferError
from infer.serving import ImageError, ImageTooLarge, checked_header, is_inline, read_file
from infer_server.config import Config
from infer_server.errors import ApiError

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_WANTED_PIXELS = 1 << 22
"""What a model keeps of an image under the default `image_tokens`."""


def image_urls(prompt: Sequence[Any]) -> Iterator[str]:
    """The URLs of a chat's images. The model knows more forms of image, and these are refused as unchecked."""
    if not prompt or isinstance(prompt[0], str | int):
        return
    for message in prompt:
        content = message.get("content") if isinstance(message, Mapping) else None
        for part in content if isinstance(content, list | tuple) else [content]:
            match part:
                case None | str() | {"type": "text"}:
                    pass
                case {"type": "image_url", "image_url": {"url": str(url)}} if len(part) == 2:
                    yield url
                case _:
                    raise ApiError(400, "a message has a part that is neither text nor an image_url. Leave it out.")


def check_images(urls: Sequence[str], config: Config) -> None:
    try:
        _check(urls, config)
    except ImageError as error:
        raise ApiError.of(error) from None
    except InferError as error:
        raise ApiError.of(ImageError(str(error))) from None


def _check(urls: Sequence[str], config: Config) -> None:
    if len(urls) > config.max_images:
        raise ImageTooLarge(f"the request has {len(urls)} images, and the limit is {config.max_images}. Send fewer.")
    pixels = 0
    for number, url in enumerate(urls, 1):
        name = "an image" if len(urls) == 1 else f"image {number} of {len(urls)}"
        pixels += _decoded_pixels(url, name, config)
        if pixels > config.max_pixels:
            raise ImageTooLarge(
                f"{name} brings the request to {pixels} pixels, and the limit is {config.max_pixels}. "
                "Scale the images down, or send fewer."
            )


def _decoded_pixels(url: str, name: str, config: Config) -> int:
    """Count an image's pixels by its header alone. A JPEG that is decoded to a smaller size counts as that."""
    if not is_inline(url):
        raise ImageError(f"cannot use {name}, {url!r:.80}: the server fetches nothing. Send a base64 data URL.")
    data = read_file(url, name, config.max_image_bytes)
    header = checked_header(data, name, _WANTED_PIXELS, _FORMATS, config.max_image_memory)
    with header.image as image:
        return max(image.width * image.height, header.memory // 4)
