"""The errors that reach users, and helpers for their messages."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

__all__ = ["InferError", "NoTokenizer", "PromptTooLong", "UsageError", "format_bytes"]


class InferError(Exception):
    """Anything that a user can cause. The message says what happened, to what, and what to do."""


class UsageError(InferError):
    """An argument, setting or option that is wrong whatever the model."""


class PromptTooLong(InferError):
    """A prompt does not fit in the context."""

    def __init__(self, message: str, tokens: int = 0, context: int = 0) -> None:
        super().__init__(message)
        self.tokens = tokens
        self.context = context

    @classmethod
    def of(cls, name: str, tokens: int, context: int, *, is_estimate: bool = False) -> PromptTooLong:
        return cls(
            f"{name} has {'about ' * is_estimate}{tokens} tokens, and the context holds {context}. "
            "Shorten it, or load the model with a larger context.",
            tokens,
            context,
        )


class NoTokenizer(InferError):
    """A checkpoint has weights only. It can still give logits."""


def unknown(kind: str, name: object, known: Iterable[str]) -> UsageError:
    """The error for a name that is not among the known ones."""
    choices = sorted(known)
    folded = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(str(name).lower(), folded, n=1)
    hint = f" Did you mean {folded[close[0]]!r}?" if close else ""
    return UsageError(f"unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices) or 'none installed'}.")


def format_bytes(count: float) -> str:
    """A size as people read it: `512 bytes`, `4.7 GiB`."""
    if count < 1024:
        return f"{count:.0f} bytes"
    for unit in ("KiB", "MiB", "GiB"):
        count /= 1024
        if count < 1024:
            return f"{count:.1f} {unit}"
    return f"{count / 1024:.1f} TiB"
