"""One request, from its prompt to its completion. It is told logits, and knows no device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from infer.engine.media import Media
from infer.engine.options import Options
from infer.engine.sampling import Sampler, Shortlist
from infer.text import StopMatcher, Tokenizer

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]
    """The new tokens, without the end token."""
    finish_reason: FinishReason
    usage: Usage


class Generation:
    def __init__(
        self,
        prompt: Sequence[int],
        options: Options,
        tokenizer: Tokenizer | None,
        context: int,
        media: Media | None = None,
    ) -> None:
        """With no tokenizer there are ids only: no text, and no end token."""
        self.tokens, self.media = list(prompt), media
        self.prompt_tokens = len(prompt)
        self._limit = context if options.max_tokens is None else min(context, len(prompt) + options.max_tokens)
        self.sampler, self._stops = Sampler(options, prompt), StopMatcher(options.stop)
        # An embedding table may be padded beyond the ids that the tokenizer knows. Those rows have no text.
        self._known = tokenizer.vocab_size if tokenizer else 0
        self._decoder = tokenizer.decoder([token for token in prompt if token < self._known]) if tokenizer else None
        self._ends = tokenizer.end_ids if tokenizer and not options.ignore_eos else frozenset()
        self._pieces: list[str] = []
        self.finish_reason: FinishReason | None = "length" if len(prompt) >= self._limit else None

    def advance(self, logits: NDArray[np.float32] | Shortlist) -> str:
        """Choose the next token, and return whatever text is now certain."""
        token, text = self.sampler.pick(logits), ""
        if token in self._ends:
            self.finish_reason = "stop"
        else:
            self.tokens.append(token)
            text = self._decoder.push(token) if self._decoder and token < self._known else ""
            if len(self.tokens) >= self._limit:
                self.finish_reason = "length"
        if self.finish_reason and self._decoder:
            text += self._decoder.flush()
        text = self._stops.push(text)
        if self._stops.stopped:
            self.finish_reason = "stop"
        elif self.finish_reason:
            text += self._stops.flush()
        self._pieces.append(text)
        return text

    def completion(self) -> Completion | None:
        if self.finish_reason is None:
            return None
        new = self.tokens[self.prompt_tokens :]
        return Completion("".join(self._pieces), new, self.finish_reason, Usage(self.prompt_tokens, len(new)))
