"""A reply as users get it: its tokens turned into text, reasoning and tool calls, and ended at a stop string."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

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
    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str]) -> None:
        # An embedding table may be padded beyond the ids that the tokenizer knows. Those rows have no text.
        self._known, self._stops = tokenizer.vocab_size, StopMatcher(stops)
        self._decoder = tokenizer.decoder([token for token in prompt if token < self._known])

    @property
    def stop(self) -> str | None:
        """The stop string that has ended the reply."""
        return self._stops.found

    def push(self, token: int) -> Delta:
        return Delta(self._stops.push(self._decoder.push(token) if token < self._known else ""))

    def flush(self) -> Delta:
        return Delta(self._stops.push(self._decoder.flush()) + self._stops.flush())
