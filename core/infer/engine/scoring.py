"""Requests that only read: for the logits of given tokens, or for their probabilities."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from infer.engine.job import Job
from infer.engine.media import Media
from infer.engine.sampling import not_finite, top_k
from infer.text.reply import Logprob


def logprob_of(logits: NDArray[np.float32], token: int, top: int) -> Logprob:
    if not np.isfinite(largest := logits.max()):
        raise not_finite()
    total = float(largest) + float(np.log(np.exp(logits - largest).sum(dtype=np.float64)))
    best = top_k(logits, min(top, len(logits))).tolist() if top else []
    return Logprob(token, float(logits[token]) - total, tuple((each, float(logits[each]) - total) for each in best))


class Logits(Job):
    def __init__(self, tokens: Sequence[int], vocab: int, media: Media | None) -> None:
        super().__init__(tokens, media)
        self.result, self._done = np.empty((len(tokens), vocab), np.float32), 0
        self.uses_cache, self.is_over = False, not tokens

    @property
    def first_wanted(self) -> int:
        return self._done

    def take(self, rows: Sequence[NDArray[np.float32]]) -> int:
        self.result[self._done : self._done + len(rows)] = rows
        self._done += len(rows)
        self.is_over |= self._done == len(self.tokens)
        return 0


class Score(Job):
    """The log-probability of each token of a continuation. Its last token need not go through the model."""

    def __init__(self, prompt: Sequence[int], continuation: Sequence[int], top: int = 0) -> None:
        super().__init__([*prompt, *continuation[:-1]])
        self._start, self._continuation, self._top = len(prompt) - 1, continuation, top
        self.result: list[Logprob] = []
        self.marks, self.is_over = {self._start}, not continuation

    @property
    def first_wanted(self) -> int:
        return self._start + len(self.result)

    def take(self, rows: Sequence[NDArray[np.float32]]) -> int:
        self.result += [
            logprob_of(row, token, self._top)
            for row, token in zip(rows, self._continuation[len(self.result) :], strict=False)
        ]
        self.is_over |= len(self.result) == len(self._continuation)
        return 0
