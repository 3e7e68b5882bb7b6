"""Splits a reply into reasoning, text and tool calls as it arrives. How it is cut into pieces makes no difference."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from infer.text.dialects import HERMES, PYTHON_TAG, Calling, Dialect, Thinking
from infer.text.tools import Tools

_BARE_OPENINGS = ("{", PYTHON_TAG, "; {", ";{")


class Kind(Enum):
    REASONING = auto()
    TEXT = auto()
    CALL = auto()


class Part(NamedTuple):
    kind: Kind
    text: str
    """Of a call, its arguments."""
    name: str = ""


@dataclass(frozen=True)
class Form:
    """What a reply may consist of: a block of reasoning, and then text and calls."""

    thinking: Thinking | None = None
    is_thinking: bool = False
    """The prompt has opened the block."""
    calling: Calling = HERMES
    tools: Tools = field(default_factory=Tools)
    markers: tuple[str, ...] = ()
    """Control tokens with these names must reach the splitter."""
    is_constrained: bool = False
    """The answer is then given out exactly, and nothing inside it is a call."""

    @classmethod
    def after(cls, prompt_end: str, dialect: Dialect, tools: Tools, *, is_constrained: bool = False) -> Form:
        """The prompt tells whether the model is reasoning, has done so, or may yet begin."""
        end, thinking = prompt_end.rstrip(), dialect.thinking
        if thinking and end.endswith(thinking.closing):
            thinking = None
        is_thinking = thinking is not None and end.endswith(thinking.opening)
        markers = (*(dialect.thinking_markers if thinking else ()), *(dialect.calling.markers if tools.schemas else ()))
        return cls(thinking, is_thinking, dialect.calling, tools, markers, is_constrained)


class Splitter:
    """Each state takes what is certain from the held text, and returns the next state, or None to wait for more."""

    def __init__(self, form: Form) -> None:
        self._form, self._thinking = form, form.thinking or Thinking("", "")
        self._state: State = self._answer
        if form.thinking:
            self._state = self._block_start if form.is_thinking else self._start
        self._held, self._is_last = "", False
        self._parts: list[Part] = []
        self._space = ""
        """White space that is dropped if only calls follow it."""
        self._searched = 0
        """In a call, the held text has no good end before here."""
        self._has_text = self._follows_call = False

    @property
    def held(self) -> str:
        """The text that has not been given out. In a call, it starts with the opening marker."""
        return self._held

    @property
    def is_in_call(self) -> bool:
        return self._state == self._call

    def push(self, text: str, *, is_last: bool = False) -> list[Part]:
        self._held, self._is_last = self._held + text, is_last
        while state := self._state():
            self._state = state
        parts, self._parts = self._parts, []
        return parts

    def _start(self) -> State | None:
        opening = self._thinking.opening
        text = self._held if self._form.is_constrained else self._held.lstrip()
        if text.startswith(opening):
            self._held = text.removeprefix(opening)
            return self._block_start
        return None if opening.startswith(text) and not self._is_last else self._answer

    def _block_start(self) -> State | None:
        self._held = self._held.lstrip("\n")
        return self._block if self._held else None

    def _block(self) -> State | None:
        at, closing = self._next([self._thinking.closing])
        if reasoning := self._take(len(self._held[:at].rstrip("\n"))):
            self._parts.append(Part(Kind.REASONING, reasoning))
        if not closing:
            return None
        self._take(at - len(reasoning) + len(closing))
        return self._gap

    def _gap(self) -> State | None:
        if not self._form.is_constrained:
            self._held = self._held.lstrip("\n")
            return self._answer if self._held else None
        if len(self._held) < len(self._thinking.gap):
            return None
        self._held = self._held.removeprefix(self._thinking.gap)
        return self._answer

    def _answer(self) -> State | None:
        if not self._form.tools.schemas:
            return self._only_text
        at, opening = self._next([self._form.calling.opening] if self._form.calling.opening else _BARE_OPENINGS)
        self._say(self._take(at))
        if self._has_text and (self._form.is_constrained or not self._form.calling.opening):
            return self._only_text
        if opening:
            self._searched = len(opening)
            return self._call
        return self._only_text if self._is_last and not self._follows_call else None

    def _only_text(self) -> State | None:
        if text := self._space + self._take(len(self._held)):
            self._parts.append(Part(Kind.TEXT, text))
        self._space = ""
        return None

    def _call(self) -> State | None:
        """A closing marker may be part of an argument, so the call ends at the first with which it parses."""
        closing = self._form.calling.closing or "}"
        while (at := self._held.find(closing, self._searched)) >= 0:
            self._searched = at + len(closing)
            if calls := self._calls_in(self._held[: self._searched]):
                self._take(self._searched)
                self._parts += calls[:1] if self._form.tools.is_single else calls
                self._follows_call = True
                return self._done if self._form.tools.is_single else self._answer
        if not self._is_last:
            self._searched = max(self._searched, len(self._held) - len(closing))
            return None
        self._say(self._take(1))  # It was no call, though a later one may be.
        return self._answer

    def _done(self) -> State | None:
        self._held = ""
        return None

    def _calls_in(self, text: str) -> list[Part]:
        calling = self._form.calling
        body = text.removeprefix(calling.opening).removesuffix(calling.closing).removeprefix(PYTHON_TAG).lstrip(";")
        try:
            calls = calling.read(body, self._form.tools.schemas)
            return [Part(Kind.CALL, _json(call.arguments), call.name) for call in calls]
        except (ValueError, RecursionError):
            return []

    def _say(self, text: str) -> None:
        if words := text.rstrip():
            said = self._space + words
            self._parts.append(Part(Kind.TEXT, said.lstrip() if self._follows_call and not self._has_text else said))
            self._space, self._has_text, self._follows_call = "", True, False
        self._space += text[len(words) :]

    def _next(self, markers: Iterable[str]) -> tuple[int, str]:
        """The place of the first marker, and which it is; or else the place from which one may yet be completed."""
        held, found = self._held, [(len(self._held), "")]
        for marker in markers:
            if (at := held.find(marker)) >= 0:
                found.append((at, marker))
            elif not self._is_last:
                found += [(len(held) - size, "") for size in range(1, len(marker)) if held.endswith(marker[:size])]
        return min(found)

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        return taken


State = Callable[[], "State | None"]


def _json(arguments: object) -> str:
    """A lone surrogate keeps its escape, so that the result can be encoded."""
    return json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace").decode()
