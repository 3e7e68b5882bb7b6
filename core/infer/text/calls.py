"""The notations in which models write tool calls. Each is read as it arrives, and its arguments come out as JSON."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from infer.text.literals import as_json, escaped, read_key, read_members, read_string, read_value
from infer.text.parameters import Parameters, Schema, ValueTypes
from infer.text.scanner import SPACE, Mismatch, Reading, Scanner, Sink

Schemas = Mapping[str, Schema]
"""Each tool's parameters, by its name."""

FUNCTION_TAG = "<function="
FUNCTION_END = "</function>"
GEMMA_CALL = "call:"

_PARAMETER_TAG = "<parameter="
_PARAMETER_END = "</parameter>"
_NAME = re.compile(r"[^\s(){}\[\]<>]*")
_IN_TAG = re.compile(r"[^>\n]*")


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class CallWriter(Protocol):
    """Takes one call while it is being read."""

    def begin(self, name: str) -> None:
        """The call is of this known tool."""

    def write(self, members: str) -> None:
        """More of the JSON that stands between the braces of its arguments."""


def write_json(call: Call) -> str:
    return json.dumps(call._asdict(), ensure_ascii=False)


def write_python(call: Call) -> str:
    pairs = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in call.arguments.items())
    return f"[{call.name}({', '.join(pairs)})]"


class CallReader:
    """Reads one call in whichever notation it has: a constrained call is JSON, whatever the model's own is."""

    def __init__(self, scanner: Scanner, schemas: Schemas, opening: str, closing: str, writer: CallWriter) -> None:
        """`opening` and `closing` are the markers that the model puts around a call."""
        self._scanner = scanner
        self._schemas = schemas
        self._opening = opening
        self._closing = closing
        self._writer = writer
        self.looks_like_a_call = False
        """Whether the text has begun as a call does, even if it turns out to be none."""

    def read(self) -> Reading[None]:
        """It raises `Mismatch` unless a call of a known tool is next."""
        start = yield from self._scanner.take("{", FUNCTION_TAG, GEMMA_CALL)
        self.looks_like_a_call = bool(start)
        if start == "{":
            yield from self._json()
        elif start == FUNCTION_TAG:
            yield from self._tags()
        elif start == GEMMA_CALL:
            yield from self._bracketed("{", ":", "}")
        else:
            yield from self._bracketed("(", "=", ")")
            if not ((yield from self._scanner.sees(",", "]")) or (yield from self._sees_end_of_calls())):
                raise Mismatch  # A quote inside a string has been taken for its end.

    def _known(self, name: str | None) -> str:
        if name is None or name not in self._schemas:
            raise Mismatch
        return name

    def _bracketed(self, opening: str, sign: str, closing: str) -> Reading[None]:
        """Python's `f(x=1)`, or Gemma's `f{x:1}`."""
        yield from self._scanner.run(SPACE)
        name = (yield from self._scanner.run(_NAME)).removeprefix(GEMMA_CALL)  # Models double it.
        if not (name and (yield from self._scanner.peek(opening, f" {opening}"))):
            raise Mismatch
        self.looks_like_a_call = True
        self._writer.begin(self._known(name))
        yield from self._scanner.expect(opening)
        yield from read_members(self._scanner, self._writer.write, sign=sign, closing=closing)

    def _json(self) -> Reading[None]:
        """`{"name": "f", "arguments": {"x": 1}}`, with its keys in any order, or that under a key `function`."""
        scanner = self._scanner
        yield from scanner.skip("{")
        name = None
        early: list[str] = []  # Arguments that come before the name.
        has_arguments = has_begun = False
        while not (yield from self._json_ends()):
            key = yield from read_key(scanner)
            if key == "function" and (yield from scanner.take("{")):
                continue
            if key in ("name", "function") and name is None:
                name = self._known((yield from read_string(scanner)))
            elif key in ("arguments", "parameters") and not has_arguments:
                has_arguments = True
                if name is not None:
                    self._writer.begin(name)
                    has_begun = True
                yield from self._json_arguments(self._writer.write if has_begun else early.append)
            elif key == "id":
                yield from read_value(scanner, lambda _: None)
            elif key != "type" or (yield from read_string(scanner)) != "function":
                raise Mismatch
            yield from scanner.take(",")
        if not has_arguments and not (
            yield from (scanner.sees(self._closing) if self._closing else scanner.sees_end())
        ):
            raise Mismatch  # It may be mere data that has a name.
        if not has_begun:
            self._writer.begin(self._known(name))
            self._writer.write("".join(early))

    def _json_ends(self) -> Reading[bool]:
        """The marker, or the end of the turn, may stand for the last brace."""
        if (yield from self._scanner.take("}")) or (yield from self._scanner.sees(self._closing)):
            return True
        return (yield from self._scanner.sees_end())

    def _json_arguments(self, write: Sink) -> Reading[None]:
        """An object, a string that holds one, or null."""
        start = yield from self._scanner.take("{", "null", "None")
        if start == "{":
            yield from read_members(self._scanner, write)
        elif not start:
            text = yield from read_string(self._scanner)
            arguments = "" if text is None else as_json(text.strip() or "{}")
            if not arguments.startswith("{"):
                raise Mismatch
            write(arguments[1:-1])

    def _tags(self) -> Reading[None]:
        """`<function=f><parameter=x>1</parameter></function>`. The values have no types but those in the schema."""
        name = self._known((yield from self._rest_of_tag()))
        self._writer.begin(name)
        yield from self._scanner.skip(f"{FUNCTION_TAG}{name}>", _PARAMETER_END)
        parameters = Parameters(self._schemas[name])
        given: dict[str, str] = {}
        while (yield from self._scanner.take(_PARAMETER_TAG)):
            key = yield from self._rest_of_tag()
            self._writer.write(f'{", " if given else ""}"{escaped(key)}": ')
            value = _TaggedValue(parameters.types_of(key, given), self._writer)
            given[key] = ""
            yield from self._tagged_value(value, parameters, given)
            given[key] = value.finish()
        if not (given or (yield from self._scanner.sees(FUNCTION_END, self._closing))):
            raise Mismatch

    def _rest_of_tag(self) -> Reading[str]:
        name = yield from self._scanner.run(_IN_TAG)
        yield from self._scanner.expect(">")
        return name.strip().strip("\"'")

    def _tagged_value(self, value: _TaggedValue, parameters: Parameters, given: Mapping[str, str]) -> Reading[None]:
        """Nothing is escaped in a value, so a tag ends it only if what follows can follow a value."""
        scanner = self._scanner
        tags = tuple(filter(None, (_PARAMETER_END, _PARAMETER_TAG, FUNCTION_TAG, FUNCTION_END, self._closing)))
        if (yield from scanner.peek("\n")):
            yield from scanner.read(1)
        examples = 0  # Calls that the value quotes, and has not closed yet.
        while True:
            tag = yield from scanner.until(tags, value.add)
            if not tag:
                raise Mismatch
            start = scanner.position
            yield from scanner.read(len(tag))
            if tag == FUNCTION_TAG:
                yield from scanner.run(_IN_TAG)
                if (yield from scanner.take(">")) and (yield from scanner.sees(_PARAMETER_TAG, FUNCTION_END)):
                    examples += 1
            elif examples:
                examples -= tag == FUNCTION_END
            elif tag == _PARAMETER_END:
                if (yield from self._ends_value(value)):
                    return
            elif (yield from self._ends_unclosed_value(tag, value, parameters, given)):
                scanner.rewind(start)
                return
            scanner.rewind(start + len(tag))
            value.add(tag)
            value.tags.add(tag)

    def _ends_value(self, value: _TaggedValue) -> Reading[bool]:
        """Whether the `</parameter>` that has just been read is the value's own."""
        if _PARAMETER_TAG not in value.tags:
            yield from self._scanner.skip(_PARAMETER_END)
        if (yield from self._scanner.sees(_PARAMETER_TAG)):
            return True
        start = self._scanner.position
        yield from self._scanner.skip(FUNCTION_END, "```")
        is_last = yield from self._sees_end_of_calls()
        self._scanner.rewind(start)
        return is_last

    def _ends_unclosed_value(
        self, tag: str, value: _TaggedValue, parameters: Parameters, given: Mapping[str, str]
    ) -> Reading[bool]:
        """Whether a tag shows that `</parameter>` is missing. In a value that has tags of its own, none does."""
        if tag == FUNCTION_END:
            return not value.tags and (yield from self._sees_end_of_calls())
        if tag == self._closing:
            is_last = (yield from self._scanner.sees(self._opening)) or (yield from self._scanner.sees_end())
            return is_last and not value.tags
        if not value.ends_line:
            return False
        key = yield from self._scanner.run(_IN_TAG)
        if value.tags or key in given or not parameters.types_of(key, {}).is_declared:
            raise Mismatch  # It may be a parameter, or a line of the value.
        return True

    def _sees_end_of_calls(self) -> Reading[bool]:
        if (yield from self._scanner.sees(self._closing, self._opening, FUNCTION_TAG)):
            return True
        return (yield from self._scanner.sees_end())


class _TaggedValue:
    """A string is written as it comes. What may have another type is held until it is whole."""

    def __init__(self, types: ValueTypes, writer: CallWriter) -> None:
        self._types = types
        self._writer = writer
        self._pieces: list[str] = []
        self._head = ""
        self._is_streaming = False
        self.tags: set[str] = set()
        """Those that are part of its text."""
        self.ends_line = False
        """A line end is held back, since the one before the closing tag is no part of the value."""

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def add(self, text: str) -> None:
        piece = "\n" * self.ends_line + text.removesuffix("\n")
        self.ends_line = text.endswith("\n")
        self._pieces.append(piece)
        if self._is_streaming:
            self._writer.write(escaped(piece))
            return
        self._head = (self._head + piece).lstrip()[:16]
        if self._types.is_string(self._head):
            self._is_streaming = True
            self._writer.write(f'"{escaped(self.text)}')

    def finish(self) -> str:
        self._writer.write('"' if self._is_streaming else self._types.json_of(self.text))
        return self.text
