"""A reply as users get it: its tokens turned into text, reasoning and tool calls, and ended at a stop string."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from infer.text.reply_channels import parser_for
from infer.text.reply_parser import ReplyFormat
from infer.text.reply_parts import Kind, Part
from infer.text.stops import ControlStops, StopMatcher
from infer.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ToolCall:
    """A call that the model has made. Its `arguments` are the text of a JSON object."""

    name: str
    arguments: str


@dataclass(frozen=True)
class PartialCall:
    """More of a call, while the model writes it. If the call breaks off, its arguments never become valid JSON."""

    name: str
    """Only the first piece of each call has it."""
    arguments: str


@dataclass(frozen=True)
class Logprob:
    """A token's log probability by the model's own distribution, before any option changes it."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest tokens in its place, best first."""


@dataclass(frozen=True)
class Delta:
    """The part of a streamed reply that has become certain since the delta before it."""

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    logprobs: tuple[Logprob, ...] = ()
    partial_calls: tuple[PartialCall, ...] = ()
    """They come after any text. The last piece of a call comes with that call in `tool_calls`."""

    def __bool__(self) -> bool:
        return bool(self.text or self.reasoning or self.tool_calls or self.logprobs or self.partial_calls)

    def __add__(self, later: Delta) -> Delta:
        return Delta(*(getattr(self, name) + getattr(later, name) for name in self.__dataclass_fields__))


@dataclass(frozen=True)
class Chat:
    """What a chat asks of its reply, in OpenAI's terms."""

    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool = True
    template_variables: Mapping[str, Any] | None = None
    """More for the chat template, such as `enable_thinking`."""
    earlier_tokens: Sequence[int] = ()
    """Token ids that go in front of the messages, such as those of earlier turns. They bring their own BOS."""


class Constraint(Protocol):
    """Limits the tokens of one reply, as a grammar does."""

    def allowed(self) -> NDArray[np.bool_] | None:
        """For each token id, whether it may come next; or None if all may."""

    def accept(self, token: int) -> None: ...


class Reader:
    """Turns the tokens of one reply into deltas."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str], form: ReplyFormat | None = None
    ) -> None:
        """With no `form`, the reply is all text."""
        form = form or ReplyFormat()
        # An embedding table may be padded beyond the ids that the tokenizer knows. Those rows have no text.
        self._known = tokenizer.vocab_size
        self._controls = ControlStops(stops, tokenizer.control_tokens_in(stops), form.markers)
        self._stops = StopMatcher(self._controls.stops)
        self.parser = parser_for(form)
        known = [token for token in prompt if token < self._known]
        self._decoder = tokenizer.decoder(known, keep=form.markers, exact=form.is_constrained)
        self.has_called = False
        self.may_end_reply = bool(stops)
        """Whether the text of any token could end the reply, so that it must be read at once."""
        self.is_at_limit = False
        """Whether the text has reached a limit, which ends the reply as the limit on tokens does."""

    @property
    def stop(self) -> str | None:
        """The stop string that has ended the reply."""
        return self._stops.found and self._controls.as_given(self._stops.found)

    def push(self, token: int) -> list[Delta]:
        """The deltas that a token adds. There is more than one only where the order of their parts needs it."""
        text = self._decoder.push(token) if token < self._known else ""
        return self._deltas(self.parser.push(text + self._controls.stand_in(token)))

    def flush(self, *, is_cut: bool) -> list[Delta]:
        """The rest of a reply, which `is_cut` unless the model has ended it."""
        deltas = self._deltas(self.parser.push(self._decoder.flush(), is_last=True, is_cut=is_cut))
        rest = self._controls.removed(self._stops.flush())
        return [*deltas, Delta(rest)] if rest else deltas

    def _deltas(self, parts: Sequence[Part]) -> list[Delta]:
        if len(parts) == 1 and parts[0].kind is not Kind.ARGUMENTS and not self.stop:  # As for nearly every token.
            delta = self._delta(parts[0])
            return [delta] if delta else []
        deltas = [Delta()]
        for part in parts:
            if self.stop:
                break
            is_after_call = part.kind in (Kind.TEXT, Kind.REASONING) and deltas[-1].partial_calls
            if is_after_call or (part.kind is Kind.REASONING and deltas[-1].text):
                deltas.append(Delta())
            if part.kind is Kind.ARGUMENTS and part.name:  # No stop string reaches across a call.
                deltas[-1] += Delta(self._controls.removed(self._stops.flush()))
            deltas[-1] += self._delta(part)
        return list(filter(None, deltas))

    def _delta(self, part: Part) -> Delta:
        text = self._controls.removed(self._stops.push(part.text) if part.kind is Kind.TEXT else part.text)
        if part.kind is Kind.TEXT:
            return Delta(text)
        if part.kind is Kind.REASONING:
            return Delta(reasoning=text)
        if part.kind is Kind.ARGUMENTS:
            return Delta(partial_calls=(PartialCall(part.name, text),))
        self.has_called = True
        return Delta(tool_calls=(ToolCall(part.name, text),))


@dataclass(frozen=True)
class SingleCallConstraint:
    """A constraint that ends a reply once it has called a tool, and until then is `inner`."""

    reader: Reader
    ends: frozenset[int]
    vocab: int
    inner: Constraint | None = None

    def allowed(self) -> NDArray[np.bool_] | None:
        if self.reader.has_called and not self.reader.parser.is_in_call:
            return np.isin(np.arange(self.vocab), list(self.ends))
        return self.inner.allowed() if self.inner else None

    def accept(self, token: int) -> None:
        if self.inner:
            self.inner.accept(token)
