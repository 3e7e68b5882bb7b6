"""A cursor over text that is still arriving.

Whatever reads with it is a generator, which yields when it cannot decide without more text. So a parser looks like one
for a finished text, takes linear time, and gives the same result however the text is cut into pieces.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")

Reading = Generator[None, None, T]
"""A parser at work. It yields to wait for text, and returns what it has read."""

Sink = Callable[[str], object]
"""Takes text piece by piece."""

_MOST_SKIPPED = 4
_SPACE = re.compile(r"\s*")


class Mismatch(Exception):
    """The text is not what the parser reads."""


class Scanner:
    """A cursor over the text of a reply. It keeps what has been read, so that a parser can look ahead and go back."""

    def __init__(self) -> None:
        self._past: list[str] = []
        self._past_length = 0
        self._text = ""
        self._at = 0
        self._has_ended = False
        self.was_cut = False

    def append(self, text: str) -> None:
        if self._at:
            self._past.append(self._text[: self._at])
            self._past_length += self._at
        self._text = self._text[self._at :] + text
        self._at = 0

    def end(self, *, is_cut: bool = False) -> None:
        """Marks the end of the text. `is_cut` says that a limit has ended it, and not the model."""
        self._has_ended = True
        self.was_cut = is_cut

    @property
    def unread(self) -> str:
        return self._text[self._at :]

    @property
    def position(self) -> int:
        return self._past_length + self._at

    def rewind(self, position: int) -> None:
        pieces = [self._text]
        while position < self._past_length:
            pieces.append(self._past.pop())
            self._past_length -= len(pieces[-1])
        self._text = "".join(reversed(pieces))
        self._at = position - self._past_length

    def read(self, count: int) -> Reading[str]:
        """Reads so many characters, or all that are left."""
        while len(self._text) - self._at < count and not self._has_ended:
            yield
        return self._advance(min(self._at + count, len(self._text)))

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Reads the longest run of a class of characters, given as `[…]*`."""
        pieces = []
        while True:
            found = characters.match(self._text, self._at)
            assert found
            pieces.append(self._advance(found.end()))
            if self._at < len(self._text) or self._has_ended:
                return "".join(pieces)
            yield

    def spaces(self) -> Reading[str]:
        return self.run(_SPACE)

    def peek(self, *literals: str) -> Reading[str]:
        """The first of the literals that stands right at the cursor, or "". The cursor stays."""
        for literal in filter(None, literals):
            while not self._has_ended and self._is_unfinished(literal, self._at):
                yield
            if self._text.startswith(literal, self._at):
                return literal
        return ""

    def take(self, *literals: str) -> Reading[str]:
        """Reads white space and one of the literals. If none is there, it reads nothing and returns ""."""
        start = self.position
        yield from self.spaces()
        literal = yield from self.peek(*literals)
        if literal:
            self._at += len(literal)
        else:
            self.rewind(start)
        return literal

    def expect(self, *literals: str) -> Reading[str]:
        """As `take`, but it raises `Mismatch` if none is there."""
        literal = yield from self.take(*literals)
        if not literal:
            raise Mismatch
        return literal

    def skip(self, *literals: str) -> Reading[None]:
        """Reads up to four of the literals in a row. A longer run would be a model in a loop."""
        for _ in range(_MOST_SKIPPED):
            if not (yield from self.take(*literals)):
                return

    def sees(self, *literals: str) -> Reading[bool]:
        """Whether one of the literals is next, after any white space. The cursor stays."""
        start = self.position
        literal = yield from self.take(*literals)
        self.rewind(start)
        return bool(literal)

    def sees_end(self) -> Reading[bool]:
        """Whether only white space is left of a text that was not cut. The cursor stays."""
        start = self.position
        yield from self.spaces()
        is_end = self._at == len(self._text) and not self.was_cut
        self.rewind(start)
        return is_end

    def until(self, literals: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Passes on the text before the first of the literals, and returns that one unread, or "" at the end."""
        pattern = _any_of(literals)
        while True:
            found = pattern.search(self._text, self._at)
            certain = found.start() if found else self._start_of_unfinished(literals)
            if certain > self._at:
                sink(self._advance(certain))
            if found or self._has_ended:
                return found[0] if found else ""
            yield

    def _advance(self, to: int) -> str:
        text = self._text[self._at : to]
        self._at = to
        return text

    def _is_unfinished(self, literal: str, at: int) -> bool:
        return len(self._text) - at < len(literal) and literal.startswith(self._text[at:])

    def _start_of_unfinished(self, literals: tuple[str, ...]) -> int:
        """The place from which the text may yet become one of the literals."""
        end = len(self._text)
        if self._has_ended or not literals:
            return end
        places = range(max(self._at, end - max(map(len, literals))), end)
        return next((at for at in places if any(self._is_unfinished(each, at) for each in literals)), end)


def read_all(text: str, parser: Callable[[Scanner], Reading[T]]) -> T:
    """What the parser makes of all of a text. It raises `Mismatch` if something is left."""
    scanner = Scanner()
    scanner.append(text)
    scanner.end()
    try:
        next(parser(scanner))
    except StopIteration as finished:
        if not scanner.unread.strip():
            result: T = finished.value
            return result
    raise Mismatch


@functools.lru_cache(maxsize=64)
def _any_of(literals: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, literals)) or "(?!)")
