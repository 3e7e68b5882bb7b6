"""Jobs that generate nothing: they want the logits of tokens, their probabilities, an embedding or a score."""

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


class Pooled(Job):
    """A job that makes one vector from the row of its last token."""

    result: NDArray[np.float32]

    def __init__(self, tokens: Sequence[int], *, can_chunk: bool) -> None:
        super().__init__(tokens)
        self.can_chunk = can_chunk
        self.uses_cache = False

    def take_rows(self, rows: Sequence[NDArray[np.float32]]) -> int:
        if not np.isfinite(rows[0]).all():
            raise InferError("the model's results are not finite, so its weights may be damaged. Download it again.")
        self.result = self._result_of(rows[0])
        self.is_over = True
        return 0

    def _result_of(self, row: NDArray[np.float32]) -> NDArray[np.float32]:
        """By default it is the row itself, such as a cross-encoder's one score."""
        return row.copy()


class Embedding(Pooled):
    """The pooled vector of one text, or its first `width` values, at unit length."""

    def __init__(self, tokens: Sequence[int], *, can_chunk: bool, width: int | None = None) -> None:
        super().__init__(tokens, can_chunk=can_chunk)
        self._width = width

    def _result_of(self, row: NDArray[np.float32]) -> NDArray[np.float32]:
        kept = row[: self._width].astype(np.float64)
        return np.asarray(kept / max(float(np.linalg.norm(kept)), 1e-12), np.float32)


class LogOdds(Pooled):
    """A language model's verdict on a document: the logit of one token, less that of any other.

    The documents of one query share the start of their prompts, which the prefix cache therefore computes once.
    """

    def __init__(self, tokens: Sequence[int], yes: int, no: int | None, cache_scope: str) -> None:
        super().__init__(tokens, can_chunk=True)
        self.uses_cache = True
        self.cache_scope = cache_scope
        self._yes = yes
        self._no = no

    def _result_of(self, row: NDArray[np.float32]) -> NDArray[np.float32]:
        return np.array([row[self._yes] - (0 if self._no is None else row[self._no])], np.float32)
