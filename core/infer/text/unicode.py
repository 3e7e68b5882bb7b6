"""Mends text that a client has cut in the middle of a UTF-16 pair."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, overload

_SURROGATE = re.compile("[\ud800-\udfff]")


@overload
def well_formed(value: str) -> str: ...
@overload
def well_formed(value: object) -> Any: ...
def well_formed(value: Any) -> Any:
    """A copy of a JSON value, with U+FFFD for each lone surrogate in any of its strings."""
    if isinstance(value, str):
        if value.isascii() or not _SURROGATE.search(value):
            return value
        return value.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    if isinstance(value, Mapping):
        return {well_formed(key): well_formed(item) for key, item in value.items()}
    return [well_formed(item) for item in value] if isinstance(value, list | tuple) else value
