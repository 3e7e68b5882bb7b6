"""A reply as users get it: its tokens turned into text, reasoning and tool calls, and ended at a stop string."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from infer.text.splitting import Form, Kind, Splitter
from infer.text.stops import StopMatcher
from infer.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    """A JSON object."""


@dataclass(frozen=True)
class Logprob:
    """By the model's own distribution, before any option changes it."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest tokens in its place, best first."""


@dataclass(frozen=True)
class Delta:
    """What has become certain since the last."""

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    logprobs: tuple[Logprob, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.text or self.reasoning or self.tool_calls or self.logprobs)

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


class Constraint(Protocol):
    def allowed(self) -> NDArray[np.bool_] | None:
        """For each token id, whether it may come next; or None if all may."""

    def accept(self, token: int) -> None: ...


class Reader:
    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str], form: Form | None = None
    ) -> None:
        """With no form, all is text."""
        form = form or Form()
        # An embedding table may be padded beyond the ids that the tokenizer knows. Those rows have no text.
        self._known, self._stops, self.splitter = tokenizer.vocab_size, StopMatcher(stops), Splitter(form)
        known = [token for token in prompt if token < self._known]
        self._decoder = tokenizer.decoder(known, keep=form.markers, exact=form.is_constrained)
        self.has_called = False

    @property
    def stop(self) -> str | None:
        """The stop string that has ended the reply."""
        return self._stops.found

    def push(self, token: int) -> Delta:
        return self._read(self._decoder.push(token) if token < self._known else "", is_last=False)

    def flush(self) -> Delta:
        return self._read(self._decoder.flush(), is_last=True) + Delta(self._stops.flush())

    def _read(self, text: str, *, is_last: bool) -> Delta:
        delta = Delta()
        for part in self.splitter.push(text, is_last=is_last):
            if self.stop:
                break
            if part.kind is Kind.TEXT:
                delta += Delta(self._stops.push(part.text))
            elif part.kind is Kind.REASONING:
                delta += Delta(reasoning=part.text)
            else:
                delta += Delta(tool_calls=(ToolCall(part.name, part.text),))
                self.has_called = True
        return delta


@dataclass(frozen=True)
class OneCall:
    """A constraint that ends a reply once it has called a tool, and until then is `inner`."""

    reader: Reader
    ends: frozenset[int]
    vocab: int
    inner: Constraint | None = None

    def allowed(self) -> NDArray[np.bool_] | None:
        if self.reader.has_called:
            return np.isin(np.arange(self.vocab), list(self.ends))
        return self.inner.allowed() if self.inner else None

    def accept(self, token: int) -> None:
        if self.inner:
            self.inner.accept(token)
