"""Reads values as JSON, Python and Gemma write them, since models mix the three, and writes JSON as it goes."""

from __future__ import annotations

import json
import math
import re
import sys

from infer.text.scanner import SPACE, Mismatch, Reading, Scanner, Sink, read_whole
from infer.text.unicode import well_formed

GEMMA_QUOTE = '<|"|>'
MAX_DEPTH = 100

_QUOTES = (GEMMA_QUOTE, '"""', "'''", '"', "'")
_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "\\": "\\", "/": "/", "'": "'", '"': '"'}
_WORD = re.compile(r"[\w.+-]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_KEYS = {sign: re.compile(rf"[^{sign},(){{}}\n]*") for sign in ":="}


def as_json(text: str) -> str:
    """The JSON of a text that is one value. It raises `Mismatch` otherwise."""
    pieces: list[str] = []
    read_whole(text, lambda scanner: read_value(scanner, pieces.append))
    return "".join(pieces)


def escaped(text: str) -> str:
    """As it stands between the quotes of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def voiding(members: str) -> str:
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


def read_value(scanner: Scanner, write: Sink, depth: int = 0) -> Reading[None]:
    if depth > MAX_DEPTH:
        raise Mismatch
    opening = yield from scanner.take(*_QUOTES, "{", "[", "(")
    if opening in _QUOTES:
        write('"')
        yield from _read_quoted(scanner, opening, lambda text: write(escaped(text)))
        write('"')
    elif opening == "{":
        write("{")
        yield from read_members(scanner, write, depth)
        write("}")
    elif opening:
        write("[")
        yield from _read_items(scanner, write, depth)
        write("]")
    else:
        write((yield from _read_word(scanner)))


def read_members(scanner: Scanner, write: Sink, depth: int = 0, sign: str = ":", closing: str = "}") -> Reading[None]:
    """The pairs of an object or of a Python call, from after its opening bracket. The brackets are not written."""
    is_doubled = yield from scanner.take("{" if closing == "}" else "")
    separator = ""
    while not (yield from scanner.take(closing)):
        key = yield from read_key(scanner, sign)
        write(f'{separator}"{escaped(key)}": ')
        yield from read_value(scanner, write, depth + 1)
        yield from _end_item(scanner, closing)
        separator = ", "
    if is_doubled:
        yield from scanner.take(closing)


def read_key(scanner: Scanner, sign: str = ":") -> Reading[str]:
    """A key, with or without quotes, and the sign that follows it."""
    key = yield from read_string(scanner)
    if key is None:
        yield from scanner.run(SPACE)
        key = (yield from scanner.run(_KEYS[sign])).strip()
        if not key:
            raise Mismatch
    yield from scanner.expect(sign)
    return key


def read_string(scanner: Scanner) -> Reading[str | None]:
    """The text of the string that is next, if one is."""
    quote = yield from scanner.take(*_QUOTES)
    if not quote:
        return None
    pieces: list[str] = []
    yield from _read_quoted(scanner, quote, pieces.append)
    return "".join(pieces)


def _read_items(scanner: Scanner, write: Sink, depth: int) -> Reading[None]:
    separator = ""
    while not (yield from scanner.take("]", ")")):
        write(separator)
        yield from read_value(scanner, write, depth + 1)
        yield from _end_item(scanner, "]", ")")
        separator = ", "


def _end_item(scanner: Scanner, *closings: str) -> Reading[None]:
    if not (yield from scanner.sees(*closings)):
        yield from scanner.expect(",")


def _read_word(scanner: Scanner) -> Reading[str]:
    yield from scanner.run(SPACE)
    word = yield from scanner.run(_WORD)
    if _NUMBER.fullmatch(word) and math.isfinite(float(word)):
        return word
    if word.lower() not in _WORDS:
        raise Mismatch
    return _WORDS[word.lower()]


def _read_quoted(scanner: Scanner, quote: str, write: Sink) -> Reading[None]:
    """Gemma's strings have no escapes. LFM2 escapes no apostrophe, so a quote only ends a string where one can end."""
    marks = (quote,) if quote == GEMMA_QUOTE else (quote, "\\")
    while True:
        mark = yield from scanner.until(marks, write)
        if not mark:
            raise Mismatch
        yield from scanner.read(len(mark))
        if mark == "\\":
            write((yield from _read_escape(scanner, is_python=quote != '"')))
        elif mark == GEMMA_QUOTE or (yield from scanner.sees(*",:)]}")) or (yield from scanner.sees_end()):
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
