"""The parts of a reply, and what all parsers of replies share."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from enum import Enum, auto
from typing import NamedTuple

from infer.text.calls import Schemas
from infer.text.dialects import Dialect
from infer.text.literals import nulling_suffix
from infer.text.scanner import Mismatch, Reading, Scanner


class Kind(Enum):
    """What a part of a reply is."""

    REASONING = auto()
    TEXT = auto()
    ARGUMENTS = auto()
    """More of the call that is being written. Its first part has the name. It may yet turn out to be text."""
    CALL = auto()
    """A finished call, right after the last of its `ARGUMENTS`."""


class Part(NamedTuple):
    """A piece of a reply. The text of a call is the JSON of its arguments."""

    kind: Kind
    text: str
    name: str = ""


class Parser(ABC):
    """Splits the text of one reply into parts, as it arrives. How it is cut into pieces makes no difference."""

    def __init__(self) -> None:
        self._scanner = Scanner()
        self._parts: list[Part] = []
        self.is_in_call = False
        """True from the end of the markup that opens a call in the answer to the end of that call."""
        self._reading = self._reply()

    @property
    def held(self) -> str:
        """Outside a call, the end of the text that may be the start of a marker."""
        return self._scanner.unread

    def push(self, text: str, *, is_last: bool = False, is_cut: bool = False) -> list[Part]:
        """The parts that this text makes certain. `is_cut` says that a limit has ended the reply, not the model."""
        self._scanner.append(text)
        if is_last:
            self._scanner.end(is_cut=is_cut)
        next(self._reading, None)
        parts = _joined(self._parts)
        self._parts.clear()
        return parts

    @abstractmethod
    def _reply(self) -> Reading[None]:
        """Reads the whole reply from the scanner, and adds to the parts."""


class PartWriter:
    """The `CallWriter` that adds to a list of parts. The last brace waits, so a call that breaks off is never JSON."""

    def __init__(self, parts: list[Part], schemas: Schemas, dialect: Dialect, *, is_first: bool) -> None:
        self.schemas = schemas
        self.opening = dialect.opening
        self.closing = dialect.closing
        self.is_first = is_first
        self.looks_like_a_call = False
        self._parts = parts
        self._name = ""
        self._pieces: list[str] = []

    def begin(self, name: str) -> None:
        self.looks_like_a_call = True
        if name not in self.schemas:
            raise Mismatch
        self._name = name
        self._parts.append(Part(Kind.ARGUMENTS, "{", name))

    def write(self, members: str) -> None:
        self._pieces.append(members)
        self._parts.append(Part(Kind.ARGUMENTS, members))

    def finish(self) -> None:
        self._parts.append(Part(Kind.ARGUMENTS, "}"))
        self._parts.append(Part(Kind.CALL, f"{{{''.join(self._pieces)}}}", self._name))

    def abandon(self, *, is_cut: bool) -> None:
        """Takes the call back if none of it has gone out. Otherwise, unless a limit cut it, its values become null."""
        if not self._name:
            return
        unsent = list(itertools.takewhile(lambda part: part.kind is Kind.ARGUMENTS, reversed(self._parts)))
        if any(part.name for part in unsent):
            del self._parts[-1 - [bool(part.name) for part in unsent].index(True) :]
        elif not is_cut:
            self.write(nulling_suffix("".join(self._pieces)))


def _joined(parts: list[Part]) -> list[Part]:
    """Neighbours of one kind become one part, and empty ones go. A part with a name starts a new one."""
    joined: list[Part] = []
    for part in parts:
        if joined and joined[-1].kind is part.kind and not part.name:
            joined[-1] = Part(part.kind, joined[-1].text + part.text, joined[-1].name)
        else:
            joined.append(part)
    return [part for part in joined if part.text]
