"""JSON Lines, as commands read them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from infer.cli.output import explain
from infer.cli.prompt import filled_lines, name_of, read_text
from infer.errors import UsageError
from infer.user_files import STRAY_BYTE, parse_json

Record = dict[str, Any]

_IDS = ("id", "custom_id")


class Line(NamedTuple):
    """One line of a JSON Lines file. It is parsed only when it is run, so that a bad line fails alone."""

    number: int
    text: str

    def result(self, answer: Callable[[Record], Record]) -> Record:
        """Return the line's number and id, with its answer or an `error`. Only a lost device fails other lines too."""
        from infer.backend import DeviceLost

        result: Record = {"line": self.number}
        try:
            request = self.fields()
            result |= {name: request.pop(name) for name in _IDS if name in request}
            return result | answer(request)
        except DeviceLost:
            raise
        except Exception as error:
            return result | {"error": explain(error)}

    def fields(self) -> Record:
        """The fields that are not null. A line that is only a string is a prompt."""
        if STRAY_BYTE.search(self.text):
            raise UsageError("it has bytes that are not text. Save the file as UTF-8.")
        if not self.text.startswith(("{", '"')):
            raise UsageError('it is not a JSON object. Give one to a line, such as {"prompt": "Hello"}.')
        value = parse_json(self.text, nan=None)  # That is how pandas writes a null.
        if isinstance(value, str):
            return {"prompt": value}
        return {name: each for name, each in value.items() if each is not None}


def read_lines(file: str) -> list[Line]:
    text = read_text(file, strict=False)
    lines = [Line(number, line.strip()) for number, line in filled_lines(text)]
    try:
        parse_json(text)
    except UsageError:
        return lines
    if len(lines) > 1:
        raise UsageError(
            f"{name_of(file)} is one JSON value over many lines, not JSON Lines. "
            "Put each object on a line of its own, with no commas between them and no brackets around them."
        )
    return lines
