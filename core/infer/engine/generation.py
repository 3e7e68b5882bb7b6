"""One request, from its prompt to its completion. It is told logits, and knows no device."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from infer.engine.job import Job
from infer.engine.logits_processor import LogitsEdits
from infer.engine.media import Media
from infer.engine.options import Options
from infer.engine.prefill_jobs import logprob_of
from infer.engine.sampling import Sampler
from infer.step import SamplingParams, TopKRequest
from infer.text.reply import Constraint, Delta, Logprob, Reader, ToolCall

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Usage:
    """The tokens that a request read and wrote."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = field(default=0, compare=False)
    """So many of the prompt's tokens were not computed again. Replies are equal whatever it is."""


@dataclass(frozen=True)
class Completion:
    """A finished reply."""

    text: str
    token_ids: list[int]
    """The new tokens, without the end token."""
    finish_reason: FinishReason
    usage: Usage
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    logprobs: tuple[Logprob, ...] = ()
    stop: str | None = None
    """The stop string that ended it."""
    end: Logprob | None = None
    """The end token that ended it, if log-probabilities were asked for."""


class Generation(Job):
    """A job that samples tokens until an end token, a stop string or its limit, and turns them into deltas."""

    def __init__(
        self,
        prompt: Sequence[int],
        options: Options,
        context: int,
        reader: Reader | None = None,
        ends: Collection[int] = (),
        constraint: Constraint | None = None,
        media: Media | None = None,
        edits: LogitsEdits | None = None,
    ) -> None:
        """Without a reader, the completion has ids and no text."""
        super().__init__(prompt, media)
        self._limit = context if options.max_tokens is None else min(context, len(prompt) + options.max_tokens)
        self._sampler = Sampler(options, prompt)
        self._reader = reader
        self._ends = ends
        self._constraint = constraint
        self._edits = edits or LogitsEdits()
        self.options = options
        self.unread: deque[Delta] = deque()
        """The deltas that a stream has not taken yet."""
        self._deltas: list[Delta] = []
        self._end: Logprob | None = None
        self.finish_reason: FinishReason | None = "length" if len(prompt) >= self._limit else None
        self.is_over = self.finish_reason is not None

    @property
    def max_draft(self) -> int:
        return self._limit - len(self.tokens) - 1

    @property
    def _needs_logits(self) -> bool:
        is_edited = self._edits.need_logits(len(self.tokens))
        return is_edited or bool(self._constraint) or self.options.logprobs is not None

    def top_k_requests(self, vocab: int) -> Sequence[TopKRequest]:
        return () if self._needs_logits else self._sampler.top_k_requests(vocab, self.draft)

    def sampling_params(self, vocab: int, steps: int) -> SamplingParams | None:
        return None if self._needs_logits else self._sampler.sampling_params(vocab, steps)

    def take_rows(self, rows: Any) -> int:
        for accepted, guess in enumerate(self.draft):
            if self._advance(rows[accepted]) != guess or self.finish_reason:
                return accepted
        self._advance(rows[-1])
        return len(self.draft)

    def completion(self) -> Completion | None:
        if self.finish_reason is None:
            return None
        new = self.tokens[self.prompt_tokens :]
        deltas = self._deltas
        return Completion(
            "".join(delta.text for delta in deltas),
            new,
            self.finish_reason,
            Usage(self.prompt_tokens, len(new), min(self.cached_tokens or 0, self.prompt_tokens)),
            "".join(delta.reasoning for delta in deltas),
            tuple(call for delta in deltas for call in delta.tool_calls),
            tuple(each for delta in deltas for each in delta.logprobs),
            self._reader.stop if self._reader else None,
            self._end,
        )

    def _advance(self, logits: Any) -> int:
        """Choose the next token, and give out whatever is now certain."""
        edited = self._edits.applied(logits, self.tokens) if self._edits.need_logits(len(self.tokens)) else logits
        token = self._sampler.pick(edited, self._constraint.allowed() if self._constraint else None)
        logprob = None if self.options.logprobs is None else logprob_of(logits, token, self.options.logprobs)
        reader = self._reader
        deltas: list[Delta] = []
        reason: FinishReason | None = "stop"
        if token in self._ends:
            self._end = logprob
        else:
            self.tokens.append(token)
            if self._constraint:
                self._constraint.accept(token)
            deltas = reader.push(token) if reader else []
            if logprob:
                deltas[:1] = [sum(deltas[:1], Delta(logprobs=(logprob,)))]
            reason = "length" if len(self.tokens) >= self._limit else None
        if reader and (reason or reader.stop):
            deltas += reader.flush(is_cut=reason != "stop")
            reason = "stop" if reader.stop else reason
        self._deltas += deltas
        self.unread += deltas
        if reason:
            has_calls = reason == "stop" and any(each.tool_calls for each in self._deltas)
            self.finish_reason = "tool_calls" if has_calls else reason
            self.is_over = True
        return token
