"""What a reader of tool calls works with, and the reader of the one notation that every model needs: JSON."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from infer.errors import InferError
from infer.text.literals import Literals
from infer.text.scanner import Mismatch, Reading, Scanner
from infer.text.unicode import well_formed

Schemas = Mapping[str, Mapping[str, Any]]
"""The JSON schema of each tool's parameters, by the tool's name."""


class Call(NamedTuple):
    """A finished call of a tool."""

    name: str
    arguments: dict[str, Any]


class CallWriter(Protocol):
    """Takes one call from a reader while it is being read, and tells the reader what the call may be."""

    schemas: Schemas
    opening: str
    closing: str
    """With `opening`, the markers of the dialect in use."""
    is_first: bool
    """Whether the call comes right after an opening marker, and not after another call or amid text."""
    looks_like_a_call: bool
    """Whether the text has begun as a call does. If it then fails to be one, no call that it quotes is made.

    `begin` sets it, and a reader may set it sooner.
    """

    def begin(self, name: str) -> None:
        """Starts the call. It raises `Mismatch` if there is no such tool."""

    def write(self, members: str) -> None:
        """Adds to the JSON that stands between the braces of the arguments."""


def write_json(call: Call) -> str:
    return json.dumps(call._asdict(), ensure_ascii=False)


def from_text(parse: Callable[[str], Call]) -> Callable[[Scanner, CallWriter], Reading[None]]:
    """A reader that gives all the text between the markers to `parse`, which raises `ValueError` if it is no call."""

    def read(scanner: Scanner, call: CallWriter) -> Reading[None]:
        if not call.is_first:
            raise Mismatch
        call.looks_like_a_call = True
        pieces: list[str] = []
        closing = yield from scanner.until(tuple(filter(None, [call.closing or call.opening])), pieces.append)
        if not closing and scanner.was_cut:
            raise Mismatch
        try:
            name, arguments = parse("".join(pieces))
            written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        except (LookupError, RecursionError, TypeError, ValueError):
            raise Mismatch from None
        if not (isinstance(name, str) and isinstance(arguments, dict)):
            raise InferError(f"{parse!r} should return a name and a dict of arguments. Mend or uninstall its plugin.")
        call.begin(name)
        call.write(well_formed(written[1:-1]))

    return read


def read_json(scanner: Scanner, call: CallWriter, raw_quote: str = "") -> Reading[None]:
    """Reads `{"name": "f", "arguments": {"x": 1}}`, with its keys in any order, or that under a key `function`."""
    literals = Literals(scanner, raw_quote)
    yield from scanner.expect("{")
    call.looks_like_a_call = True
    yield from scanner.skip("{")
    name = None
    arguments_before_name: list[str] = []
    has_arguments = False
    has_begun = False
    while not (yield from _ends_object(scanner, call.closing)):
        key = yield from literals.key()
        if key == "function" and (yield from scanner.take("{")):
            continue
        if key in ("name", "function") and name is None:
            name = yield from literals.string()
            if name not in call.schemas:
                raise Mismatch
        elif key in ("arguments", "parameters") and not has_arguments:
            has_arguments = True
            if name is not None:
                call.begin(name)
                has_begun = True
            yield from literals.arguments(call.write if has_begun else arguments_before_name.append)
        elif key == "id":
            yield from literals.value(lambda _: None)
        elif key != "type" or (yield from literals.string()) != "function":
            raise Mismatch
        yield from scanner.take(",")
    if not has_arguments and not (yield from (scanner.sees(call.closing) if call.closing else scanner.sees_end())):
        raise Mismatch  # It may be mere data that has a name.
    if not has_begun:
        call.begin(name or "")
        call.write("".join(arguments_before_name))


def _ends_object(scanner: Scanner, closing: str) -> Reading[bool]:
    """The closing marker, or the end of the reply, may stand for the last brace."""
    return bool((yield from scanner.take("}")) or (yield from scanner.sees(closing)) or (yield from scanner.sees_end()))
