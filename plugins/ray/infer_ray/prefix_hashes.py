"""Hashes of ever longer prefixes of a prompt. Two prompts have the same hashes for as long as they agree."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping

_MIN_BLOCK_BYTES = 64
_BLOCK_DIVISOR = 32
"""A block grows to 1/32 of the prefix before it, so that an image makes hundreds of hashes and not millions."""


def prefix_hashes(prompt: object, tools: object = None) -> list[bytes]:
    """One hash ends each block of bytes, and each message. The prompt is still unchecked, so it may be anything."""
    hashes: list[bytes] = []
    digest = hashlib.blake2b(digest_size=8)
    length = 0
    for part, is_closed in _parts(prompt, tools):
        start = 0
        while start < len(part):
            size = max(_MIN_BLOCK_BYTES, length // _BLOCK_DIVISOR)
            block = part[start : start + size]
            digest.update(block)
            start += size
            length += len(block)
            if is_closed or len(block) == size:
                hashes.append(digest.digest())
    return hashes


def _parts(prompt: object, tools: object) -> Iterator[tuple[bytes, bool]]:
    """The parts in a template's order, each with whether it is closed: a longer prompt could not extend it."""
    if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
        if tools:
            yield _json_bytes(tools), True
        for message in prompt:
            yield _json_bytes(message), True
    else:
        yield _json_bytes(prompt)[:-1], False  # Without the closing quote or bracket.


def _json_bytes(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str).encode(errors="replace")
