"""A prompt as marks along its length. Two prompts have the same marks for as long as they agree."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator

from infer.model.prompts import is_chat

_LEAST_BYTES = 64
_GROWTH = 32
"""Marks are at most 1/32 of the way so far apart, so that an image makes hundreds of them and not millions."""


def marks_of(prompt: object, tools: object = None) -> list[bytes]:
    """There is one at the end of each message. A prompt has not been checked yet, so it may be anything."""
    marks, digest, length = list[bytes](), hashlib.blake2b(digest_size=8), 0
    for part, is_whole in _parts(prompt, tools):
        start = 0
        while start < len(part):
            size = max(_LEAST_BYTES, length // _GROWTH)
            digest.update(block := part[start : start + size])
            start, length = start + size, length + len(block)
            if is_whole or len(block) == size:
                marks.append(digest.digest())
    return marks


def _parts(prompt: object, tools: object) -> Iterator[tuple[bytes, bool]]:
    """In a template's order, each with whether a longer prompt would also have a break at its end."""
    if isinstance(prompt, list | tuple) and is_chat(prompt):
        yield from ((_bytes_of(part), True) for part in (*([tools] if tools else ()), *prompt))
    else:
        yield _bytes_of(prompt)[:-1], False  # Without the closing quote or bracket.


def _bytes_of(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str).encode(errors="replace")
