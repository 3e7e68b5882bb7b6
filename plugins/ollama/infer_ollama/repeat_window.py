"""Ollama's `repeat_last_n`: a repetition penalty that looks only at the latest tokens."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from infer.engine.logits_processor import LogitsEdit, LogitsProcessor, ReplyInfo
from infer.errors import UsageError

_MOST_PENALTY = 1e6


def _start(reply: ReplyInfo) -> LogitsEdit | None:
    match reply.options:
        case None:
            return None
        case {"penalty": int() | float() as penalty, "tokens": int(window)} if (
            window > 0 and 1 / _MOST_PENALTY <= penalty <= _MOST_PENALTY
        ):
            pass
        case _:
            raise UsageError(
                f"a repeat_penalty with repeat_last_n cannot be {reply.options!r:.80}. "
                'Give a positive penalty and a number of tokens, such as {"penalty": 1.1, "tokens": 64}.'
            )

    def apply(logits: NDArray[np.float32], tokens: Sequence[int]) -> None:
        recent = np.unique(tokens[-window:])
        values = logits[recent]
        logits[recent] = np.where(values > 0, values / penalty, values * penalty)

    return LogitsEdit(apply=apply)


REPEAT_WINDOW = LogitsProcessor("repeat_window", _start)
