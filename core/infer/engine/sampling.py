"""Chooses one sequence's tokens: bias, penalties, temperature, top-k, top-p and min-p, in that order."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infer.engine.options import Options
from infer.errors import InferError

_RUN = 256


class Sampler:
    def __init__(self, options: Options, prompt: Sequence[int]) -> None:
        self._options = options
        self._seen = set(prompt) if options.repetition_penalty != 1 else None
        self._written: Counter[int] | None = (
            Counter() if options.presence_penalty or options.frequency_penalty else None
        )
        if options.temperature:
            self._random = np.random.default_rng(None if options.seed is None else options.seed % 2**64)

    def pick(self, logits: NDArray[np.float32]) -> int:
        """The next token, which is remembered for the penalties. `logits` is left as it is."""
        logits = self._adjusted(logits)
        token = int(logits.argmax())  # A NaN wins, so one check finds any.
        if not math.isfinite(logits[token]):
            if logits[token] < 0:
                raise InferError("no token can be chosen: all are forbidden. Take some out of logit_bias.")
            raise InferError("the model's logits are not finite, so its weights may be damaged. Download it again.")
        if self._options.temperature:
            tokens, weights = candidates(logits, self._options)
            totals = weights.cumsum(dtype=np.float64)
            token = int(tokens[totals.searchsorted(self._random.random() * totals[-1], side="right")])
        if self._seen is not None:
            self._seen.add(token)
        if self._written is not None:
            self._written[token] += 1
        return token

    def _adjusted(self, logits: NDArray[np.float32]) -> NDArray[Any]:
        options = self._options
        if not (options.logit_bias or self._seen or self._written):
            return logits
        adjusted = logits.astype(np.float64)
        adjusted[list(options.logit_bias)] += list(options.logit_bias.values())
        if self._seen:
            seen = np.fromiter(self._seen, np.intp)
            adjusted[seen] *= np.where(adjusted[seen] > 0, 1 / options.repetition_penalty, options.repetition_penalty)
        if self._written:
            counts = np.fromiter(self._written.values(), np.float64)
            adjusted[list(self._written)] -= options.presence_penalty + options.frequency_penalty * counts
        return adjusted


def candidates(logits: NDArray[Any], options: Options) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """The tokens that pass the filters, and weights in proportion to their probabilities. The best always passes."""
    tokens = _top_k(logits, options.top_k) if 0 < options.top_k < len(logits) else None
    kept = (logits if tokens is None else logits[tokens]).astype(np.float64)
    with np.errstate(over="ignore"):
        weights = np.exp((kept - kept.max()) / options.temperature)
    total = weights.sum()

    # Tokens below the first floor cannot add up to the share that top-p drops, so they need no sorting.
    floor = max((1 - options.top_p) * total / len(weights), options.min_p)
    passing = np.flatnonzero(weights >= min(floor, 1.0))
    if options.top_p < 1:
        passing = passing[np.argsort(-weights[passing], kind="stable")]
        passing = passing[: weights[passing].cumsum().searchsorted(options.top_p * total) + 1]
    return passing if tokens is None else tokens[passing], weights[passing]


def _top_k(logits: NDArray[Any], k: int) -> NDArray[np.intp]:
    """Ties go to the lower id."""
    # The k-th best of the maxima of interleaved subsets is a cheap floor under the k-th best of all.
    runs = max(_RUN, 4 * k)
    maxima = logits[: len(logits) // runs * runs].reshape(-1, runs).max(axis=0) if len(logits) >= runs else logits
    near = np.flatnonzero(logits >= np.partition(maxima, -k)[-k])
    return near[np.argsort(-logits[near], kind="stable")[:k]]
