"""Qwen's notation: `<function=f><parameter=x>1</parameter></function>`.

Nothing in a value is escaped, and values have no types but those in the tool's schema.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from infer.text.dialects import CallWriter, Mismatch, Reading, Scanner, escaped
from infer_dialects.notations.parameters import Parameters, ValueTypes

FUNCTION_TAG = "<function="
FUNCTION_END = "</function>"

_PARAMETER_TAG = "<parameter="
_PARAMETER_END = "</parameter>"
_IN_TAG = re.compile(r"[^>\n]*")


def read_tags(scanner: Scanner, call: CallWriter) -> Reading[None]:
    yield from scanner.expect(FUNCTION_TAG)
    call.looks_like_a_call = True
    name = yield from read_rest_of_tag(scanner)
    call.begin(name)
    yield from scanner.skip(f"{FUNCTION_TAG}{name}>", _PARAMETER_END)
    parameters = Parameters(call.schemas[name])
    given: dict[str, str] = {}
    while (yield from scanner.take(_PARAMETER_TAG)):
        key = yield from read_rest_of_tag(scanner)
        call.write(f'{", " if given else ""}"{escaped(key)}": ')
        value = _Value(parameters.types_of(key, given), call)
        given[key] = ""
        yield from _read_value(scanner, call, value, parameters, given)
        given[key] = value.finish()
    if not (given or (yield from scanner.sees(FUNCTION_END, call.closing))):
        raise Mismatch


def read_rest_of_tag(scanner: Scanner) -> Reading[str]:
    """Reads past the `>` of a tag, and returns the name before it without any quotes."""
    name = yield from scanner.run(_IN_TAG)
    yield from scanner.expect(">")
    return name.strip().strip("\"'")


def sees_end_of_calls(scanner: Scanner, call: CallWriter) -> Reading[bool]:
    """Whether a marker, another function's tag or the end of the reply is next."""
    return (yield from scanner.sees(call.closing, call.opening, FUNCTION_TAG)) or (yield from scanner.sees_end())


def _read_value(
    scanner: Scanner, call: CallWriter, value: _Value, parameters: Parameters, given: Mapping[str, str]
) -> Reading[None]:
    """A tag ends a value only if what comes next can follow a value."""
    tags = tuple(filter(None, (_PARAMETER_END, _PARAMETER_TAG, FUNCTION_TAG, FUNCTION_END, call.closing)))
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
            if (yield from _ends_value(scanner, call, value)):
                return
        elif (yield from _ends_unclosed_value(scanner, call, tag, value, parameters, given)):
            scanner.rewind(start)
            return
        scanner.rewind(start + len(tag))
        value.add(tag)
        value.tags.add(tag)


def _ends_value(scanner: Scanner, call: CallWriter, value: _Value) -> Reading[bool]:
    """Whether the `</parameter>` that has just been read is the value's own."""
    if _PARAMETER_TAG not in value.tags:
        yield from scanner.skip(_PARAMETER_END)
    if (yield from scanner.sees(_PARAMETER_TAG)):
        return True
    start = scanner.position
    yield from scanner.skip(FUNCTION_END, "```")
    is_last = yield from sees_end_of_calls(scanner, call)
    scanner.rewind(start)
    return is_last


def _ends_unclosed_value(
    scanner: Scanner, call: CallWriter, tag: str, value: _Value, parameters: Parameters, given: Mapping[str, str]
) -> Reading[bool]:
    """Whether a tag shows that `</parameter>` is missing. In a value that has tags of its own, none does."""
    if tag == FUNCTION_END:
        return not value.tags and (yield from sees_end_of_calls(scanner, call))
    if tag == call.closing:
        is_last = (yield from scanner.sees(call.opening)) or (yield from scanner.sees_end())
        return is_last and not value.tags
    if not value.ends_line:
        return False
    key = yield from scanner.run(_IN_TAG)
    if value.tags or key in given or not parameters.types_of(key, {}).is_declared:
        raise Mismatch  # It may be a parameter, or a line of the value.
    return True


class _Value:
    """A value that is being read. A string is written as it comes, and any other type when it has ended."""

    def __init__(self, types: ValueTypes, writer: CallWriter) -> None:
        self._types = types
        self._writer = writer
        self._pieces: list[str] = []
        self._head = ""
        self._is_streaming = False
        self.tags: set[str] = set()
        """The tags that are part of its text."""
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
