"""One request, from its prompt to its completion. It is told logits or sampled tokens, and knows no device."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from infer.engine.job import Job
from infer.engine.logits_processor import LogitsEdits
from infer.engine.media import Media
from infer.engine.options import Options
from infer.engine.prefill_jobs import logprob_of
from infer.engine.sampling import Mask, Sampler
from infer.ops.sampling_table import SamplingRequest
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
        self._ends = frozenset(ends)
        self._constraint = constraint
        self._edits = edits or LogitsEdits()
        self.options = options
        self.is_repeatable = options.seed is not None or not options.temperature
        self.unread: deque[Delta] = deque()
        """The deltas that a stream has not taken yet."""
        self._deltas: list[Delta] = []
        self._end: Logprob | None = None
        self._unwritten: list[int] = []
        """The newest tokens, if they have not been turned into text yet."""
        self._mask: tuple[int, Mask] = 0, None
        """A length of the sequence, and what the constraint allows after it."""
        self.finish_reason: FinishReason | None = "length" if len(prompt) >= self._limit else None
        self.is_over = self.finish_reason is not None

    @property
    def max_draft(self) -> int:
        """A draft ends where the logits processors do, so each token is drawn where it would be without one."""
        end = min(self._limit, self._edits.until) if len(self.tokens) < self._edits.until else self._limit
        return math.ceil(end) - len(self.tokens) - 1

    @property
    def can_multi_step(self) -> bool:
        return not self._needs_logits and self._allowed() is None

    def multi_step_request(self, steps: int) -> SamplingRequest:
        return self._sampler.multi_step_request(steps)

    def sampling_requests(self, *, deterministic: bool) -> Sequence[SamplingRequest]:
        if self._needs_logits:
            return ()
        allowed = self._allowed()
        # The masks along a draft are not known yet, so only the host can sample there. It rounds differently.
        if self.draft and allowed is not None and self.options.temperature and not deterministic:
            return ()
        return self._sampler.requests(self.draft, allowed)

    def take_rows(self, rows: Any) -> int:
        if self._is_uneventful(rows):
            self._sampler.accept(rows)
            self.tokens += rows
            self._unwritten += rows
            return len(self.draft)
        self.write_text()
        for accepted, guess in enumerate(self.draft):
            if self._advance(rows[accepted]) != guess or self.finish_reason or self._missed_mask(rows[accepted + 1]):
                return accepted
        self._advance(rows[-1])
        return len(self.draft)

    def write_text(self) -> None:
        if self._reader:
            deltas = [delta for token in self._unwritten for delta in self._reader.push(token)]
            self._deltas += deltas
            self.unread += deltas
        self._unwritten.clear()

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

    @property
    def _needs_logits(self) -> bool:
        return len(self.tokens) < self._edits.until or self.options.logprobs is not None

    def _allowed(self) -> Mask:
        """The constraint's mask for the next token, which is worked out once."""
        if self._constraint and self._mask[0] != len(self.tokens):
            self._mask = len(self.tokens), self._constraint.allowed()
        return self._mask[1]

    def _is_uneventful(self, rows: Any) -> bool:
        """Whether a GPU has drawn tokens after which the reply goes on whatever their text is, so the text can wait."""
        if not isinstance(rows[0], int) or self._constraint or (self._reader and self._reader.may_end_reply):
            return False
        has_room = len(self.tokens) + len(rows) < self._limit
        return has_room and rows[:-1] == self.draft and min(rows) >= 0 and self._ends.isdisjoint(rows)

    def _missed_mask(self, row: Any) -> bool:
        """Whether a GPU drew the next token before its mask was known, and might have drawn another with it."""
        allowed = self._allowed()
        if allowed is None or not isinstance(row, int):
            return False
        return bool(self.options.temperature or row < 0 or not allowed[row])

    def _advance(self, row: Any) -> int:
        """Choose the next token, and give out whatever is now certain."""
        edited = self._edits.applied(row, self.tokens) if len(self.tokens) < self._edits.until else row
        token = self._sampler.pick(edited, self._allowed())
        logprob = None if self.options.logprobs is None else logprob_of(row, token, self.options.logprobs)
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
            reason = "length" if len(self.tokens) >= self._limit or (reader and reader.is_at_limit) else None
        if reader and (reason or reader.stop):
            deltas += reader.flush(is_cut=reason != "stop")
            reason = "stop" if reader.stop else reason
        self._deltas += deltas
        self.unread += deltas
        if reason:
            has_calls = reason == "stop" and any(each.tool_calls for each in self._deltas)
            self.finish_reason = "tool_calls" if has_calls else reason
            self.is_over = True
            self._mask = 0, None
        else:
            self._allowed()  # Here, a constraint that fails ends only this request.
        return token
