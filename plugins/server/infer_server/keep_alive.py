"""Reads how long an idle model stays loaded, in the forms that Ollama's `keep_alive` takes."""

from __future__ import annotations

import math
import re

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)"
_PART = rf"({_NUMBER})({'|'.join(_UNITS)})"
_MAX_LENGTH = 40
_CENTURY_S = 100 * 365 * 86400
"""Anything longer counts as for ever, so that a time of expiry is always a date."""


def parse_keep_alive(value: object) -> float:
    """Seconds, from a number or from text such as `1h30m`. A negative one is for ever, which is `math.inf`."""
    seconds = _seconds_in(value.strip()) if isinstance(value, str) else value
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise ValueError("it should be a number of seconds, or a duration such as 30s, 5m or 1h30m")
    return float(seconds) if 0 <= seconds <= _CENTURY_S else math.inf


def _seconds_in(text: str) -> float | None:
    if len(text) > _MAX_LENGTH:
        return None
    if re.fullmatch(rf"[-+]?{_NUMBER}", text):
        return float(text)
    if not re.fullmatch(rf"[-+]?(?:{_PART})+", text):
        return None
    seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, text))
    return -seconds if text.startswith("-") else seconds
