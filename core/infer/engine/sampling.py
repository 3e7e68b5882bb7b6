"""Chooses one sequence's tokens: bias, penalties, temperature, top-k, top-p and min-p, in that order."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infer.engine.adjustments import Adjustments
from infer.engine.options import Options
from infer.errors import InferError
from infer.ops.sample_kernels import NAN_LOGITS
from infer.ops.sampling_table import SamplingParams, SamplingRequest

_RUN = 256
_DRAWN_AHEAD = 128
"""Random numbers are made so many at a time."""

Mask = NDArray[np.bool_] | None
"""For each token id, whether it may come next; or None if all may."""


class Sampler:
    """The sampling state of one sequence: its random numbers, and the penalties that its tokens have earned.

    It either picks a token from logits, or asks a GPU to do the same. The reply's nth token always takes the nth
    random number, so it makes no difference how many tokens were asked for at once, or were thrown away.
    """

    def __init__(self, options: Options, prompt: Sequence[int]) -> None:
        self._options = options
        self._params = SamplingParams(*(getattr(options, each.name) for each in dataclasses.fields(SamplingParams)))
        self._adjustments = Adjustments(self._params, options.logit_bias, prompt)
        seed = None if options.seed is None else options.seed % 2**64
        self._random = np.random.default_rng(seed) if options.temperature else None
        self._uniforms = np.empty(0)
        """The random numbers of the next tokens."""

    def requests(self, draft: Sequence[int], allowed: Mask) -> list[SamplingRequest]:
        """Asks a GPU for the next token, and for the one after each token of a draft. Only the first has the mask."""
        uniforms = self._next_uniforms(1 + len(draft)).astype(np.float32)
        adjustments = self._adjustments
        requests = [SamplingRequest(self._params, uniforms[:1], adjustments.entries, allowed)]
        for n, token in enumerate(draft, 1):
            adjustments = adjustments.after(token)
            requests.append(SamplingRequest(self._params, uniforms[n : n + 1], adjustments.entries))
        return requests

    def multi_step_request(self, steps: int) -> SamplingRequest:
        """Asks a GPU for a token in each of so many steps. It keeps the penalties' counts itself meanwhile."""
        return SamplingRequest(self._params, self._next_uniforms(steps).astype(np.float32), self._adjustments.entries)

    def pick(self, row: NDArray[np.float32] | int, allowed: Mask = None) -> int:
        """The next token, from a row of logits or from a GPU's answer to a request. Logits are left as they are."""
        token = row if isinstance(row, int) else self._draw(row, allowed)
        if token < 0:
            raise not_finite() if token == NAN_LOGITS else _all_forbidden()
        self.accept([token])
        return token

    def accept(self, tokens: Sequence[int]) -> None:
        """These tokens come next in the reply, and each has used its random number."""
        self._adjustments.count(tokens)
        self._next_uniforms(len(tokens))
        self._uniforms = self._uniforms[len(tokens) :]

    def _draw(self, logits: NDArray[np.float32], allowed: Mask) -> int:
        scores = self._adjustments.applied(logits)
        if allowed is not None:
            scores = np.where(allowed, scores, -np.inf)
        best = int(scores.argmax())  # A NaN wins, so one check finds any.
        if not math.isfinite(scores[best]):
            raise _all_forbidden() if scores[best] < 0 else not_finite()
        if not self._options.temperature:
            return best
        tokens, weights = candidates(scores, self._options)
        totals = weights.cumsum(dtype=np.float64)
        return int(tokens[totals.searchsorted(self._next_uniforms(1)[0] * totals[-1], side="right")])

    def _next_uniforms(self, count: int) -> NDArray[np.float64]:
        if len(self._uniforms) < count:
            more = self._random.random(count + _DRAWN_AHEAD) if self._random else np.zeros(count + _DRAWN_AHEAD)
            self._uniforms = np.concatenate([self._uniforms, more])
        return self._uniforms[:count]


def _all_forbidden() -> InferError:
    return InferError("no token can be chosen: all are forbidden. Take some out of logit_bias.")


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
