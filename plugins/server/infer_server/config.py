"""Whom the server answers, and how much it takes on."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from infer.errors import UsageError
from infer_server.origins import AllowedOrigins


@dataclass(frozen=True)
class Config:
    """The server's access rules and limits, as the flags of `infer serve` give them."""

    api_key: str | None = field(default=None, repr=False)
    hosts: tuple[str, ...] = ()
    """Names that the Host header may have, besides `localhost` and plain addresses. `*` is any."""
    model_dirs: tuple[Path, ...] = ()
    """Where the admin routes may load from, with links resolved. With none, those routes are off."""
    max_body: int = 32 * 2**20
    max_images: int = 16
    max_image_bytes: int = 16 * 2**20
    max_image_memory: int = 256 * 2**20
    """The memory that decoding one image may take."""
    max_pixels: int = 256_000_000
    """The limit for all the images of a request together."""
    max_queue: int = 256
    max_logprobs: int = 2_000_000
    """The limit for all the choices of a request together, counting the top tokens at each position."""
    response_store: int = 64 * 2**20
    """The memory for the responses that clients may fetch or continue."""
    drain_timeout: float = 60.0
    keep_alive: float = 300.0
    """The seconds for which a model that was loaded on demand may be idle. It may be `math.inf`."""
    allow_pull: bool = False
    allow_delete: bool = False
    origins: tuple[str, ...] = ()
    """The other origins whose pages may call the server, as `AllowedOrigins` takes them."""
    log_requests: bool = True

    def __post_init__(self) -> None:
        AllowedOrigins(self.origins)  # A mistyped one is reported before any model loads.
        if self.api_key is not None and not self.api_key.strip():
            raise UsageError("the API key in --api-key or INFER_API_KEY is empty. Give a key, or set neither.")
