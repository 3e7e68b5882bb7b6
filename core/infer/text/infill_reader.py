"""Ends a fill at a line, as editors ask: where its block of code ends, or when it has taken too long."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from infer.text.reply import Delta, Reader
from infer.text.reply_parser import ReplyFormat
from infer.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Infill:
    """Given as the option `infill`, it says that a prompt's ids ask for a fill, and how that ends."""

    min_indent: int = 0
    """The fill ends at a new line that has fewer spaces and tabs at its start, as an empty line has."""
    time_limit_s: float | None = None
    """So long after its first token, the fill ends with the line that it is in."""
    shared_tokens: int = 0
    """How many of the ids the next request is likely to start with."""


class InfillReader(Reader):
    """A `Reader` that also ends its reply at the limits of an `Infill`."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str], form: ReplyFormat, limits: Infill
    ) -> None:
        super().__init__(tokenizer, prompt, stops, form)
        self.may_end_reply |= bool(limits.min_indent or limits.time_limit_s)
        self._limits = limits
        self._started: float | None = None
        self._indent: int | None = None
        """The indentation of a new line, while that is all it has."""

    def push(self, token: int) -> list[Delta]:
        if self._started is None:
            self._started = time.monotonic()
        limit = self._limits.time_limit_s
        is_late = limit is not None and time.monotonic() - self._started > limit
        return self._within_limits(super().push(token), is_late=is_late)

    def flush(self, *, is_cut: bool) -> list[Delta]:
        return self._within_limits(super().flush(is_cut=is_cut), is_late=False)

    def _within_limits(self, deltas: list[Delta], *, is_late: bool) -> list[Delta]:
        cut = [replace(delta, text=self._kept(delta.text, is_late=is_late)) for delta in deltas]
        return list(filter(None, cut))

    def _kept(self, text: str, *, is_late: bool) -> str:
        """The start of the next text that no limit cuts off."""
        for index, character in enumerate(text):
            if self._indent is not None and character in " \t":
                self._indent += 1
            elif self._indent is not None:
                self.is_at_limit |= self._indent < self._limits.min_indent
                self._indent = None
            if self.is_at_limit:
                return text[:index]
            if character == "\n":
                self._indent = 0
                self.is_at_limit = is_late
        return text
