"""JSON Lines, as commands read them."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from infer.cli.prompt import read_text
from infer.errors import UsageError


@dataclass(frozen=True)
class Line:
    number: int
    text: str

    def record(self) -> dict[str, Any]:
        """A line that is only a string is a prompt. NaN is how pandas writes a null."""
        try:
            value = json.loads(self.text, parse_constant=lambda name: None if name == "NaN" else float(name))
        except json.JSONDecodeError as error:
            raise UsageError(
                f"it is not JSON: {error.msg}, at column {error.colno}. Give one object to a line."
            ) from None
        except (ValueError, RecursionError) as error:
            raise UsageError(f"its JSON cannot be read: {error}.") from None
        if not isinstance(value, dict | str):
            raise UsageError('it is not a JSON object. Give one to a line, such as {"prompt": "Hello"}.')
        return {"prompt": value} if isinstance(value, str) else value


def read_lines(file: str) -> Iterator[Line]:
    """Those that are not blank. Files that were joined may have a BOM at the start of any."""
    for number, text in enumerate(read_text(file).split("\n"), 1):
        if text := text.removeprefix("\ufeff").strip():
            yield Line(number, text)
