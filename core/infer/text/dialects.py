"""Dialects: how a family of models writes tool calls and reasoning. Plugins bring them, through `infer_dialects`."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from infer.text.calls import Call, CallWriter, from_text, read_json, write_json
from infer.text.literals import Literals, as_json, escaped
from infer.text.scanner import Mismatch, Reading, Scanner

__all__ = [
    "Call",
    "CallDialect",
    "CallWriter",
    "ChannelDialect",
    "Dialect",
    "Header",
    "Literals",
    "Mismatch",
    "Reading",
    "ReasoningDialect",
    "Scanner",
    "as_json",
    "escaped",
    "from_text",
    "read_json",
]

_TOKEN_NAME = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """What every dialect has. A chat template gets one for reasoning and one for calls, or else one for channels."""

    name: str
    recognises: Callable[[str], bool]
    """Whether a chat template, given as its source, is one that the dialect is for."""
    rank: int = 0
    """Of the dialects that recognise a template, the highest is used. Those that come with infer rank below 0."""
    opening: str
    closing: str


@dataclass(frozen=True, kw_only=True)
class ReasoningDialect(Dialect):
    """The markers around a block of reasoning at the start of a reply."""

    gap: str = ""
    """What the model writes between the block and the answer."""

    @property
    def markers(self) -> tuple[str, ...]:
        return (*_token_names(self.opening), *_token_names(self.closing))


@dataclass(frozen=True, kw_only=True)
class CallDialect(Dialect):
    """The markers around one or more tool calls, and the notation between them.

    With an empty `opening`, calls take the place of the answer. With an empty `closing`, they end by themselves.
    """

    read: Callable[[Scanner, CallWriter], Reading[None]] = read_json
    """Reads one call, or raises `Mismatch`."""
    write: Callable[[Call], str] = write_json
    """Writes one call without its markers, for a template that does not write calls itself."""
    padding: str = ""
    """What is written inside the markers, and between calls."""
    arguments_key: str = "arguments"
    """The key of the arguments in a constrained call, which is always JSON."""
    skip_before: tuple[str, ...] = ("[", ",", ";", "```json", "```xml", "```")
    skip_after: tuple[str, ...] = ("}", "]", ";")
    starts: tuple[str, ...] = ("{",)
    """What a call begins with, by which it is found when the model has left out the opening marker."""
    unmistakable_start: str = ""
    """One of the `starts` that ordinary text does not have, so that such a call also counts after some text."""
    other_markers: tuple[str, ...] = ()
    """Control tokens inside a call. The reader sees no others."""
    headers: tuple[str, ...] = ()
    """Markup that the model writes between the parts of a reply, and that is dropped from its text."""
    end_token: str | None = None
    """A token with which the model waits for results, in place of ending its turn."""
    template_variables: Callable[[object], dict[str, object]] = lambda tools: {}
    """Given a chat's tools, any variables that the template needs besides the usual ones."""
    template_inputs: Callable[[Mapping[str, Any]], Mapping[str, Any]] = lambda given: given
    """Changes the variables that the template is given, among which are `messages` and `tools`."""

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opening, self.closing, *self.other_markers)))

    @property
    def header_markers(self) -> tuple[str, ...]:
        return tuple(name for header in self.headers for name in _token_names(header))

    def text_of(self, call: Call) -> str:
        """The call as the model would write it, with its markers."""
        return self.padding.join((self.opening, self.write(call), self.closing))


@dataclass(frozen=True)
class Header:
    """What a message of a reply is, by its header. One that is neither reasoning nor a call is text for the user."""

    is_reasoning: bool = False
    recipient: str | None = None
    """The name of the tool whose arguments the message is."""


@dataclass(frozen=True, kw_only=True)
class ChannelDialect(Dialect):
    """A reply that is a series of messages: `opening`, a header, `separator`, the message's text, and `closing`.

    The prompt ends with the first message's `opening`. The text of a call is the JSON of its arguments.
    """

    separator: str
    gap: str = ""
    """What the model writes between `separator` and the text."""
    end_tokens: tuple[str, ...]
    """The tokens that end the reply. `closing` never does, whatever the model's files say."""
    header_starts: tuple[str, ...]
    """What a message can start with, whether or not it has its `opening`."""
    other_markers: tuple[str, ...] = ()
    """Control tokens inside a header, besides those among `header_starts`."""
    read_header: Callable[[str], Header]
    reasoning_header: str
    preamble_header: str
    """The header of text for the user that more messages follow."""
    answer_headers: tuple[str, ...]
    """The headers that a constrained answer may have. A prefill gets the first."""
    call_headers: Callable[[str], Sequence[str]]
    """The headers that a forced or strict call of the tool with this name may have."""
    template_inputs: Callable[[Mapping[str, Any]], Mapping[str, Any]] = lambda given: given
    """Changes the variables that the template is given, among which are `messages` and `tools`."""

    @property
    def header_markers(self) -> tuple[str, ...]:
        """The control tokens among `header_starts`."""
        return tuple(start for start in self.header_starts if _TOKEN_NAME.fullmatch(start))

    @property
    def markers(self) -> tuple[str, ...]:
        names = self.start_marker, self.separator, self.closing, *self.header_markers, *self.other_markers
        return tuple(dict.fromkeys(names))

    @property
    def start_marker(self) -> str:
        """The part of `opening` that every message has, whoever speaks."""
        return _token_names(self.opening)[0]

    def open_header(self, prompt: str) -> Header | None:
        """The header of the message whose text a prompt ends in, or None if the model is to write the header."""
        message = prompt.rpartition(self.start_marker)[2]
        header, separator, _ = message.partition(self.separator)
        return self.read_header(header) if separator else None


def _token_names(markup: str) -> list[str]:
    """The parts that may be tokens of their own: `<|channel>`, and not the word that follows it."""
    return _TOKEN_NAME.findall(markup) or [markup]
