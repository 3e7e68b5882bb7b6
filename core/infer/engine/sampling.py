"""Chooses one sequence's tokens: bias, penalties, temperature, top-k, top-p and min-p, in that order."""

from __future__ import annotations

import copy
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infer.engine.options import Options
from infer.errors import InferError
from infer.ops.top_k import FORBIDDEN, MAX_TOP_K, NOT_FINITE, adjusted
from infer.step import SamplingParams, TopKRequest

_RUN = 256


@dataclass(frozen=True)
class TopKResult:
    """The best tokens of a row and their adjusted logits, best first, as a GPU found them."""

    tokens: NDArray[np.intp]
    logits: NDArray[np.float32]


class Sampler:
    """The sampling state of one sequence: its random numbers, and the penalties that its tokens have earned."""

    def __init__(self, options: Options, prompt: Sequence[int]) -> None:
        self._options = options
        self._written = Counter[int]()
        self._changes: dict[int, tuple[float, float, float]] = {}
        """The bias, penalty and cost of each token whose logit is adjusted."""
        self._penalises = options.repetition_penalty != 1 or options.presence_penalty or options.frequency_penalty
        for token, bias in options.logit_bias.items():
            self._changes[token] = bias, 1.0, 0.0
        for token in set(prompt) if options.repetition_penalty != 1 else ():
            self._penalise(token)
        if options.temperature:
            self._random = np.random.default_rng(None if options.seed is None else options.seed % 2**64)

    def top_k_requests(self, vocab: int, draft: Sequence[int] = ()) -> list[TopKRequest]:
        """What a GPU should find for the next token and after each of a draft; or nothing, if every logit counts."""
        count = self._candidate_count(vocab)
        if count > MAX_TOP_K:
            return []
        requests = [self._top_k_request(count)]
        after_draft = self
        if draft and self._penalises:
            after_draft = copy.copy(self)
            after_draft._written = self._written.copy()
            after_draft._changes = self._changes.copy()
        for token in draft:
            after_draft._remember(token)
            requests.append(after_draft._top_k_request(count))
        return requests

    def sampling_params(self, vocab: int, steps: int) -> SamplingParams | None:
        """How it will sample in the next steps, unless a penalty makes each depend on the choice before it."""
        options = self._options
        count = self._candidate_count(vocab)
        if self._penalises or count > MAX_TOP_K:
            return None
        numbers = copy.deepcopy(self._random).random(steps).tolist() if options.temperature else [0.0] * steps
        return SamplingParams(count, options.temperature, options.top_p, options.min_p, numbers)

    def pick(self, result: NDArray[np.float32] | TopKResult, allowed: NDArray[np.bool_] | None = None) -> int:
        """The next token, which is remembered for the penalties. The logits are left as they are."""
        logits = result.logits if isinstance(result, TopKResult) else self._adjusted(result)
        if allowed is not None:
            logits = np.where(allowed, logits, -np.inf)
        best = int(logits.argmax())  # A NaN wins, so one check finds any.
        # A device has no infinities. It stands in for them with numbers that no model comes near.
        if not abs(logits[best]) < (NOT_FINITE / 4 if isinstance(result, TopKResult) else math.inf):
            if logits[best] < 0:
                raise InferError("no token can be chosen: all are forbidden. Take some out of logit_bias.")
            raise not_finite()
        if self._options.temperature:
            indices, weights = candidates(logits, self._options)
            totals = weights.cumsum(dtype=np.float64)
            best = int(indices[totals.searchsorted(self._random.random() * totals[-1], side="right")])
        token = int(result.tokens[best]) if isinstance(result, TopKResult) else best
        self._remember(token)
        return token

    def _candidate_count(self, vocab: int) -> int:
        return min(self._options.top_k or vocab, vocab) if self._options.temperature else 1

    def _top_k_request(self, count: int) -> TopKRequest:
        tokens, changes = self._adjustments()
        return TopKRequest(count, tokens, np.maximum(changes, FORBIDDEN).astype(np.float32))

    def _remember(self, token: int) -> None:
        if self._penalises:
            self._written[token] += 1
            self._penalise(token)

    def _penalise(self, token: int) -> None:
        options = self._options
        count = self._written[token]
        cost = options.presence_penalty + options.frequency_penalty * count if count else 0.0
        self._changes[token] = options.logit_bias.get(token, 0.0), options.repetition_penalty, cost

    def _adjustments(self) -> tuple[NDArray[np.int32], NDArray[np.float64]]:
        changes = np.fromiter(itertools.chain.from_iterable(self._changes.values()), np.float64)
        return np.fromiter(self._changes, np.int32), changes.reshape(-1, 3)

    def _adjusted(self, logits: NDArray[np.float32]) -> NDArray[Any]:
        if not self._changes:
            return logits
        tokens, changes = self._adjustments()
        result = logits.astype(np.float64)
        result[tokens] = adjusted(result[tokens], *changes.T)
        return result


def not_finite() -> InferError:
    return InferError("the model's logits are not finite, so its weights may be damaged. Download it again.")


def candidates(logits: NDArray[Any], options: Options) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """The tokens that pass the filters, and weights in proportion to their probabilities. The best always passes."""
    tokens = top_k(logits, options.top_k) if 0 < options.top_k < len(logits) else None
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


def top_k(logits: NDArray[Any], k: int) -> NDArray[np.intp]:
    """The ids of the k largest logits, best first. Ties go to the lower id."""
    # The k-th best of the maxima of interleaved subsets is a cheap floor under the k-th best of all.
    runs = max(_RUN, 4 * k)
    maxima = logits[: len(logits) // runs * runs].reshape(-1, runs).max(axis=0) if len(logits) >= runs else logits
    near = np.flatnonzero(logits >= np.partition(maxima, -k)[-k])
    return near[np.argsort(-logits[near], kind="stable")[:k]]
