"""Parses a schema's `pattern`: ECMAScript's syntax, with the flags and escapes that Rust's and Python's add."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import Enum, auto

from infer.text.schemas.limits import MAX_PATTERN, SchemaError


@dataclass(frozen=True)
class Characters:
    """Any one character of a class."""

    members: str
    """The class, in the syntax of Rust's `regex` crate."""
    ignores_case: bool = False


@dataclass(frozen=True)
class Sequence:
    """Items that match one after another."""

    items: tuple[Pattern, ...]


@dataclass(frozen=True)
class Choice:
    """Branches of which any one may match."""

    branches: tuple[Pattern, ...]


@dataclass(frozen=True)
class Repeat:
    """An item that matches from `least` to `most` times, or with no upper limit."""

    item: Pattern
    least: int
    most: int | None


@dataclass(frozen=True)
class Lookahead:
    """An item that must, or must not, match at a place, without taking any text."""

    item: Pattern
    is_negative: bool


class Anchor(Enum):
    """A condition on a place in the text."""

    START = auto()
    END = auto()
    WORD_BOUNDARY = auto()
    NO_WORD_BOUNDARY = auto()


Pattern = str | Characters | Sequence | Choice | Repeat | Lookahead | Anchor
"""A string is one character, which stands for itself."""

ANY_CHARACTER = Characters(r"[\x{0}-\x{10FFFF}]")
WORD_CHARACTER = Characters("[0-9A-Za-z_]")
OTHER_CHARACTER = Characters("[^0-9A-Za-z_]")

_NO_CHARACTER = r"[^\x{0}-\x{10FFFF}]"
_DOT = Characters(r"[^\n\r\x{2028}\x{2029}]")
_SPACES = r"\t-\r\x{20}\x{A0}\x{1680}\x{2000}-\x{200A}\x{2028}\x{2029}\x{202F}\x{205F}\x{3000}\x{FEFF}"
_CLASSES = {"d": "0-9", "w": "0-9A-Za-z_", "s": _SPACES}
_CONTROLS = {"t": "\t", "n": "\n", "r": "\r", "f": "\f", "v": "\v", "a": "\a", "b": "\b", "0": "\0"}
_ANCHORS = {
    "^": Anchor.START,
    r"\A": Anchor.START,
    "$": Anchor.END,
    r"\z": Anchor.END,
    r"\Z": Anchor.END,
    r"\b": Anchor.WORD_BOUNDARY,
    r"\B": Anchor.NO_WORD_BOUNDARY,
}
_NUMBERED = r"\\(?:[xu]\{H{1,6}\}|xH{2}|uH{4}|UH{8})".replace("H", "[0-9A-Fa-f]")
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def parse(pattern: str) -> Pattern:
    if len(pattern) > MAX_PATTERN:
        raise SchemaError(f"it has more than the limit of {MAX_PATTERN:,} characters")
    return _Parser(pattern).parse()


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0
        self._flags: set[str] = set()

    def parse(self) -> Pattern:
        pattern = self._choice()
        if self._position < len(self._text):
            raise SchemaError("it closes a group that is not open")
        return pattern

    def _take(self, expression: str) -> re.Match[str] | None:
        found = re.compile(expression, re.DOTALL | re.ASCII).match(self._text, self._position)
        if found:
            self._position = found.end()
        return found

    def _choice(self) -> Pattern:
        branches = [self._sequence()]
        while self._take(r"\|"):
            branches.append(self._sequence())
        return branches[0] if len(branches) == 1 else Choice(tuple(branches))

    def _sequence(self) -> Pattern:
        items = []
        self._skip_comments()
        while not self._take(r"(?=[|)]|\Z)"):
            items.append(self._repeated(self._atom()))
            self._skip_comments()
        return items[0] if len(items) == 1 else Sequence(tuple(items))

    def _skip_comments(self) -> None:
        if "x" in self._flags:
            self._take(r"(?:\s|#[^\n]*)*")

    def _repeated(self, item: Pattern) -> Pattern:
        self._skip_comments()
        found = self._take(r"(?:([*+?])|\{(?=,?\d)(\d{0,9})(,?)(\d{0,9})\})\??")
        if found is None:
            return item
        if found[1]:
            return Repeat(item, *_COUNTS[found[1]])
        least = int(found[2] or 0)
        most = int(found[4]) if found[4] else None if found[3] else least
        if most is not None and most < least:
            raise SchemaError(f"the count {found[0]} is out of order")
        return Repeat(item, least, most)

    def _atom(self) -> Pattern:
        if found := self._take(r"[$^]|\\[AzZbB]"):
            return _ANCHORS[found[0]]
        if self._take(r"\("):
            return self._group()
        if self._take(r"\."):
            return ANY_CHARACTER if "s" in self._flags else _DOT
        if found := self._take(r"[*+?]|\{\d+,?\d*\}"):
            raise SchemaError(f"{found[0]:.20} has nothing to repeat, or too large a count")
        ignores_case = "i" in self._flags
        members = self._class() if self._take(r"\[") else self._named_class()
        if members:
            return Characters(members, ignores_case)
        point = self._code_point()
        is_plain = not ignores_case and not 0xD800 <= point <= 0xDFFF
        return chr(point) if is_plain else Characters(f"[{_range(point, point)}]", ignores_case)

    def _group(self) -> Pattern:
        outer_flags = self._flags
        if self._take(r"\?<[=!]"):
            raise SchemaError("look-behind is not supported")
        lookahead = self._take(r"\?([=!])")
        if not lookahead and (found := self._take(r"\?([isux]*)(?:-([isx]+))?([:)])")):
            self._flags = (self._flags | set(found[1])) - set(found[2] or "")
            if found[3] == ")":  # These flags last to the end of the group around them.
                return Sequence(())
        elif not lookahead and not self._take(r"\?P?<\w+>") and (found := self._take(r"\?.?")):
            raise SchemaError(f"a group that starts with ({found[0]} is not supported")
        item = self._choice()
        if not self._take(r"\)"):
            raise SchemaError("it has an unclosed group")
        self._flags = outer_flags
        return Lookahead(item, lookahead[1] == "!") if lookahead else item

    def _class(self) -> str:
        negation = "^" if self._take(r"\^") else ""
        members = []
        while not self._take(r"\]"):
            if found := self._take(r"\[:\^?[a-z]+:\]"):
                members.append(found[0])
            elif named := self._named_class():
                members.append(named)
            else:
                first = self._code_point()
                last = self._code_point() if self._take(r"-(?!\]|\\[dwsDWSpP])") else first
                members.append(_range(first, last))
        return f"[{negation}{''.join(members) or _NO_CHARACTER}]"

    def _named_class(self) -> str | None:
        if found := self._take(r"\\([dwsDWS])"):
            return f"[{'^' if found[1].isupper() else ''}{_CLASSES[found[1].lower()]}]"
        if found := self._take(r"\\[pP](?:[A-Z]|\{[\w =]+\})"):
            return f"[{found[0]}]"
        return None

    def _code_point(self) -> int:
        if found := self._take(r"(?i)\\u(d[89ab][\da-f]{2})\\u(d[c-f][\da-f]{2})"):
            return ord(bytes.fromhex(found[1] + found[2]).decode("utf-16-be"))
        if found := self._take(_NUMBERED):
            point = int(found[0][2:].strip("{}"), 16)
            if point > 0x10FFFF:
                raise SchemaError(f"{found[0]} is not a character")
            return point
        if found := self._take(r"\\c([A-Za-z])"):
            return ord(found[1]) % 32
        if found := self._take(r"\\([tnrfvab]|0(?!\d))"):
            return ord(_CONTROLS[found[1]])
        if found := self._take(r"\\[1-9k]"):
            raise SchemaError(f"the back-reference {found[0]} is not supported")
        if found := self._take(r"\\[A-Za-z\d]"):
            raise SchemaError(f"the escape {found[0]} is not supported")
        if found := self._take(r"\\.|[^\\]"):
            return ord(found[0][-1])
        raise SchemaError("it ends inside a class or an escape")


def _range(first: int, last: int) -> str:
    """Members of a class, without the surrogates, which are not characters."""
    if last < first:
        raise SchemaError("a range of characters is out of order")
    spans = [(first, min(last, 0xD7FF)), (max(first, 0xE000), last)]
    return "".join(rf"\x{{{low:X}}}-\x{{{high:X}}}" for low, high in spans if low <= high) or _NO_CHARACTER
