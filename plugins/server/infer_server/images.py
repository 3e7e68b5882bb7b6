"""Checks a request's images before any is decoded. The model would open a path, so none may get past here."""

from __future__ import annotations

import base64
import io
import re
from collections.abc import Sequence

from infer.errors import format_bytes
from infer.prompts import Messages
from infer_server.config import Config
from infer_server.problems import Problem

_DATA_URL = re.compile(r"data:[\w/.+-]*;base64,")
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


def images_in(messages: Messages) -> list[str]:
    """The routes build every part themselves, so this is the only form that an image has."""
    parts = (part for message in messages if isinstance(message.get("content"), list) for part in message["content"])
    return [part["image_url"]["url"] for part in parts if part["type"] != "text"]


def check_images(urls: Sequence[str], config: Config) -> None:
    if len(urls) > config.max_images:
        raise Problem(413, f"the request has {len(urls)} images, and the limit is {config.max_images}. Send fewer.")
    if (pixels := sum(_pixels_of(_file_in(url, config.max_image_bytes)) for url in urls)) > config.max_pixels:
        raise Problem(413, f"the images have {pixels} pixels, and the limit is {config.max_pixels}. Scale them down.")


def _file_in(url: str, most: int) -> bytes:
    if not (head := _DATA_URL.match(url)):
        raise Problem(400, f"cannot use the image {url!r:.80}: the server fetches nothing. Send a base64 data URL.")
    try:
        data = base64.b64decode(re.sub(r"[\r\n]", "", url[head.end() :]), validate=True)
    except ValueError:
        raise Problem(400, "an image is not valid base64. Encode it again.") from None
    if len(data) > most:
        sizes = f"{format_bytes(len(data))}, and the limit is {format_bytes(most)}"
        raise Problem(413, f"an image has {sizes}. Compress it, or scale it down.")
    return data


def _pixels_of(data: bytes) -> int:
    """By its header alone."""
    try:
        from PIL import Image
    except ImportError:
        raise Problem(400, "this server takes no images: it lacks infer's extra `vision`. Leave them out.") from None
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            return image.width * image.height
    except Image.DecompressionBombError:
        raise Problem(413, "an image has too many pixels to be opened. Scale it down.") from None
    except Exception:  # A decoder reports damage with whatever exception it likes.
        raise Problem(400, f"cannot read an image. Send one of: {', '.join(_FORMATS)}.") from None
