"""Reads a file that is written out in a string: a data URL (RFC 2397), or an image's base64 with no header."""

from __future__ import annotations

import binascii
import re
from urllib.parse import unquote_to_bytes

_SCHEME = re.compile(r"\s*data:", re.IGNORECASE)
_HEADER = re.compile(r'\s*data:((?:[^",]++|"(?:[^"\\]|\\.)*+")*+|[^,]*+),', re.IGNORECASE)
"""A parameter in quotes may hold a comma."""
_BARE_BASE64 = re.compile(r"\s*(?:iVBORw0KGgo|/9j/|_9j_|R0lGOD|UklGR)[A-Za-z0-9+/_-]{16}")
"""How PNG, JPEG, GIF and WebP begin."""
_PERCENT_RUN = re.compile(rb"(?s:.{1,65536})[^%]{0,2}")
"""A part of a URL that cuts no escape in two."""
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def is_inline(source: str) -> bool:
    """Whether a string holds a file. One that does is never opened as a path."""
    return bool(_SCHEME.match(source) or _BARE_BASE64.match(source))


def decode_inline(source: str) -> bytes:
    """The file in a string, whatever media type it claims. A `ValueError` says what is wrong."""
    if not _SCHEME.match(source):
        return _from_base64(_unquoted(source))
    header = _HEADER.match(source)
    if header is None:
        raise ValueError("its data URL has no comma before the data")
    data = _unquoted(source[header.end() :].partition("#")[0])
    is_base64 = re.search(r"(?:^|;)\s*+base64\s*+(?:;|$)", header[1], re.IGNORECASE)
    return _from_base64(data) if is_base64 else data


def _unquoted(text: str) -> bytes:
    """In parts, since the library makes an object of every escape."""
    runs = _PERCENT_RUN.finditer(text.encode(errors="replace"))
    return b"".join(unquote_to_bytes(run[0]) for run in runs)


def _from_base64(text: bytes) -> bytes:
    digits = text.translate(_FROM_URL_SAFE, delete=b" \t\n\r\f\v").rstrip(b"=")
    try:
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except binascii.Error:
        raise ValueError("it is not valid base64") from None
