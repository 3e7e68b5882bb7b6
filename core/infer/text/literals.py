"""Reads values as JSON and Python write them, since models mix the two, and writes JSON as it goes."""

from __future__ import annotations

import json
import math
import re
import sys

from infer.text.scanner import Mismatch, Reading, Scanner, Sink, read_all
from infer.text.unicode import well_formed

MAX_DEPTH = 100

_QUOTES = ('"""', "'''", '"', "'")
_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "\\": "\\", "/": "/", "'": "'", '"': '"'}
_WORD = re.compile(r"[\w.+-]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_KEYS = {sign: re.compile(rf"[^{sign},(){{}}\n]*") for sign in ":="}


def as_json(text: str) -> str:
    """The JSON of a text that is one value. It raises `Mismatch` otherwise."""
    pieces: list[str] = []
    read_all(text, lambda scanner: Literals(scanner).value(pieces.append))
    return "".join(pieces)


def escaped(text: str) -> str:
    """The text as it stands between the quotes of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def nulling_suffix(members: str) -> str:
    """What to add to the unfinished members of an object, so that each is null to a client that parses partial JSON."""
    signs = re.sub(r'"(?:[^"\\]++|\\.)*+"', "0", members)
    signs, quote, _ = signs.partition('"')
    closings: list[str] = []
    for sign in signs:
        if sign in "[{":
            closings.append("]" if sign == "[" else "}")
        elif sign in "]}":
            closings.pop()
    ending = (quote or ("null" if members.endswith(" ") else "")) + "".join(reversed(closings))
    return ending + "".join(f', "{escaped(key)}": null' for key in json.loads(f"{{{members}{ending}}}"))


class Literals:
    """Reads literal values from a scanner. A method that takes `write` passes their JSON to it, piece by piece."""

    def __init__(self, scanner: Scanner, raw_quote: str = "") -> None:
        """`raw_quote` is a marker that the model puts around strings in which nothing is escaped."""
        self._scanner = scanner
        self._raw_quote = raw_quote
        self._quotes = (raw_quote, *_QUOTES) if raw_quote else _QUOTES

    def value(self, write: Sink, depth: int = 0) -> Reading[None]:
        if depth > MAX_DEPTH:
            raise Mismatch
        opening = yield from self._scanner.take(*self._quotes, "{", "[", "(")
        if opening in self._quotes:
            write('"')
            yield from self._quoted(opening, lambda text: write(escaped(text)))
            write('"')
        elif opening == "{":
            write("{")
            yield from self.members(write, depth=depth)
            write("}")
        elif opening:
            write("[")
            yield from self._items(write, depth)
            write("]")
        else:
            write((yield from self._word()))

    def arguments(self, write: Sink) -> Reading[None]:
        """Reads an object, a string that holds one, or null, and writes its members without the braces."""
        start = yield from self._scanner.take("{", "null", "None")
        if start == "{":
            yield from self.members(write)
        elif not start:
            text = yield from self.string()
            arguments = "" if text is None else as_json(text.strip() or "{}")
            if not arguments.startswith("{"):
                raise Mismatch
            write(arguments[1:-1])

    def members(self, write: Sink, sign: str = ":", closing: str = "}", depth: int = 0) -> Reading[None]:
        """Reads the pairs of an object or a Python call, from after its opening bracket. No brackets are written."""
        is_doubled = yield from self._scanner.take("{" if closing == "}" else "")
        separator = ""
        while not (yield from self._scanner.take(closing)):
            key = yield from self.key(sign)
            write(f'{separator}"{escaped(key)}": ')
            yield from self.value(write, depth + 1)
            yield from self._end_item(closing)
            separator = ", "
        if is_doubled:
            yield from self._scanner.take(closing)

    def key(self, sign: str = ":") -> Reading[str]:
        """Reads a key, with or without quotes, and the sign that follows it, which is `:` or `=`."""
        key = yield from self.string()
        if key is None:
            yield from self._scanner.spaces()
            key = (yield from self._scanner.run(_KEYS[sign])).strip()
            if not key:
                raise Mismatch
        yield from self._scanner.expect(sign)
        return key

    def string(self) -> Reading[str | None]:
        """Reads a string and returns its text, or None if no string is next."""
        quote = yield from self._scanner.take(*self._quotes)
        if not quote:
            return None
        pieces: list[str] = []
        yield from self._quoted(quote, pieces.append)
        return "".join(pieces)

    def _items(self, write: Sink, depth: int) -> Reading[None]:
        separator = ""
        while not (yield from self._scanner.take("]", ")")):
            write(separator)
            yield from self.value(write, depth + 1)
            yield from self._end_item("]", ")")
            separator = ", "

    def _end_item(self, *closings: str) -> Reading[None]:
        if not (yield from self._scanner.sees(*closings)):
            yield from self._scanner.expect(",")

    def _word(self) -> Reading[str]:
        yield from self._scanner.spaces()
        word = yield from self._scanner.run(_WORD)
        if _NUMBER.fullmatch(word) and math.isfinite(float(word)):
            return word
        if word.lower() not in _WORDS:
            raise Mismatch
        return _WORDS[word.lower()]

    def _quoted(self, quote: str, write: Sink) -> Reading[None]:
        """Some models escape no apostrophe, so a quote ends a string only where a string can end."""
        scanner = self._scanner
        is_raw = quote == self._raw_quote
        while True:
            mark = yield from scanner.until((quote,) if is_raw else (quote, "\\"), write)
            if not mark:
                raise Mismatch
            yield from scanner.read(len(mark))
            if mark == "\\":
                write((yield from _read_escape(scanner, is_python=quote != '"')))
            elif is_raw or (yield from scanner.sees(*",:)]}")) or (yield from scanner.sees_end()):
                return
            else:
                write(mark)


def _read_escape(scanner: Scanner, *, is_python: bool) -> Reading[str]:
    """What follows a backslash. One that escapes nothing stands for itself, as in a regular expression."""
    first = yield from _read_code(scanner, "u", 4)
    if is_python:
        first = first or (yield from _read_code(scanner, "x", 2)) or (yield from _read_code(scanner, "U", 8))
    if not first:
        letter = yield from scanner.read(1)
        return _ESCAPES.get(letter, "\\" + letter)
    start = scanner.position
    second = (yield from _read_code(scanner, "\\u", 4)) if "\ud800" <= first <= "\udbff" else ""
    if "\udc00" <= second <= "\udfff":
        return well_formed(first + second)
    scanner.rewind(start)
    return well_formed(first)


def _read_code(scanner: Scanner, lead: str, count: int) -> Reading[str]:
    start = scanner.position
    if (yield from scanner.peek(lead)):
        digits = (yield from scanner.read(len(lead) + count)).removeprefix(lead)
        if re.fullmatch(f"[0-9a-fA-F]{{{count}}}", digits) and int(digits, 16) <= sys.maxunicode:
            return chr(int(digits, 16))
    scanner.rewind(start)
    return ""
