"""Jobs that generate nothing: they want the logits of given tokens, their probabilities, or an embedding."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from infer.engine.job import Job
from infer.engine.media import Media
from infer.engine.sampling import not_finite, top_k
from infer.errors import InferError
from infer.text.reply import Logprob


def logprob_of(logits: NDArray[np.float32], token: int, top: int) -> Logprob:
    largest = logits.max()
    if not np.isfinite(largest):
        raise not_finite()
    total = float(largest) + float(np.log(np.exp(logits - largest).sum(dtype=np.float64)))
    best = top_k(logits, min(top, len(logits))).tolist() if top else []
    return Logprob(token, float(logits[token]) - total, tuple((each, float(logits[each]) - total) for each in best))


class Logits(Job):
    """The logits at every position of a sequence."""

    def __init__(self, tokens: Sequence[int], vocab: int, media: Media | None) -> None:
        super().__init__(tokens, media)
        self.result = np.empty((len(tokens), vocab), np.float32)
        self._done = 0
        self.uses_cache = False
        self.is_over = not tokens

    @property
    def first_wanted(self) -> int:
        return self._done

    def take_rows(self, rows: Sequence[NDArray[np.float32]]) -> int:
        self.result[self._done : self._done + len(rows)] = rows
        self._done += len(rows)
        self.is_over |= self._done == len(self.tokens)
        return 0


class Score(Job):
    """The log-probability of each token of a continuation. Its last token need not go through the model."""

    def __init__(self, prompt: Sequence[int], continuation: Sequence[int], top: int, cache_scope: str) -> None:
        super().__init__([*prompt, *continuation[:-1]])
        self.cache_scope = cache_scope
        self._start = len(prompt) - 1
        self._continuation = continuation
        self._top = top
        self.result: list[Logprob] = []
        self.branch_points = {self._start}
        self.is_over = not continuation

    @property
    def first_wanted(self) -> int:
        return self._start + len(self.result)

    def take_rows(self, rows: Sequence[NDArray[np.float32]]) -> int:
        self.result += [
            logprob_of(row, token, self._top)
            for row, token in zip(rows, self._continuation[len(self.result) :], strict=False)
        ]
        self.is_over |= len(self.result) == len(self._continuation)
        return 0


class Embedding(Job):
    """The pooled vector of one text, at unit length."""

    result: NDArray[np.float32]

    def __init__(self, tokens: Sequence[int], *, can_chunk: bool) -> None:
        super().__init__(tokens)
        self.can_chunk = can_chunk
        self.uses_cache = False

    def take_rows(self, rows: Sequence[NDArray[np.float32]]) -> int:
        length = np.linalg.norm(rows[0].astype(np.float64))
        if not np.isfinite(length):
            raise InferError("the model's embeddings are not finite, so its weights may be damaged. Download it again.")
        self.result = (rows[0] / np.maximum(length, 1e-12)).astype(np.float32)
        self.is_over = True
        return 0
