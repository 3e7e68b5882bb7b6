"""Whom the server answers, and how much it takes on."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Config:
    api_key: str | None = field(default=None, repr=False)
    hosts: tuple[str, ...] = ()
    """Names that the Host header may have, besides `localhost` and plain addresses. `*` is any."""
    model_dirs: tuple[Path, ...] = ()
    """Where the admin routes may load from, with links resolved. With none, those routes are off."""
    max_body: int = 32 * 2**20
    max_images: int = 16
    max_image_bytes: int = 16 * 2**20
    max_image_memory: int = 256 * 2**20
    """What decoding one image may take."""
    max_pixels: int = 256_000_000
    """Of all the images of a request together."""
    max_queue: int = 256
    drain_timeout: float = 60.0
