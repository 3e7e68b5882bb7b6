"""What the head's step table says about sampling, and the arithmetic that is the same on the host and on a device.

A record of the head points to three lists of int32 words, which follow the records:

    params          the words of a `SamplingParams`
    uniforms        the bits of a random number for each queued step
    adjustments     for each token whose logit is adjusted: its id, the bits of its bias, and its count

A token's count is how often it is in the reply. It is 0 for one that is only in the prompt, and `ONLY_BIASED` for
one that no penalty applies to.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from infer.lang import Float, Int, float_from_bits, where
from infer.step import HEADER, RECORD

PARAMS_AT, UNIFORM_AT, ADJUSTMENTS_AT, ADJUSTMENTS, IS_MASKED, STEP_INDEX = range(2, 8)  # After `SOURCE` and `EXTENT`.
TOKEN_ID, BIAS, COUNT = range(3)  # An adjustment.
ADJUSTMENT_WORDS = 3
ONLY_BIASED = -1

FORBIDDEN = -1e38  # Stands for minus infinity, which kernels cannot count on.
NOT_FINITE = 1e38  # Stands for plus infinity or NaN.
LARGEST_SCORE = NOT_FINITE / 4
"""No model comes near it. A score of a larger magnitude is one of those two, perhaps with a bias added."""
LOWEST_EXPONENT = -80.0
"""A token whose probability is below e to this power, as a share of the best token's, is never drawn."""


@dataclass(frozen=True)
class SamplingParams:
    """The options of a request that decide how its tokens are drawn. A temperature of 0 is greedy."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    @cached_property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    @cached_property
    def words(self) -> NDArray[np.int32]:
        """The form that `SamplingRow` reads. Min-p becomes a difference of scores, which needs no exponential."""
        temperature = min(max(self.temperature, 1e-30), 1e30) if self.temperature else 0.0
        min_p_gap = temperature * max(math.log(self.min_p or 1e-300), LOWEST_EXPONENT)
        penalties = self.repetition_penalty, self.presence_penalty, self.frequency_penalty
        floats = np.array([temperature, self.top_p, min_p_gap, *penalties], np.float32)
        return np.array([*floats.view(np.int32), min(self.top_k, 2**30), self.has_penalties], np.int32)


class SamplingRequest(NamedTuple):
    """Asks a device to draw a token from one row of logits, in each of one or more queued steps."""

    params: SamplingParams
    uniforms: NDArray[np.float32]
    """A random number from 0 to 1 for each step."""
    adjustments: NDArray[np.int32]
    """[token, (id, bits of the bias, count)]"""
    allowed: NDArray[np.bool_] | None = None
    """For each token id, whether it may be drawn; or None if all may."""


def with_sampling(head: NDArray[np.int32], requests: Sequence[SamplingRequest | None]) -> NDArray[np.int32]:
    """The head's table with a request, or with none, for each of its rows."""
    lists = [head]
    fields: list[int] = []
    end = len(head)
    for request in requests:
        if request is None:
            fields += 0, 0, 0, 0, 0
            continue
        params, uniforms, adjustments, allowed = request
        uniform_at = end + len(params.words)
        adjustments_at = uniform_at + len(uniforms)
        fields += end, uniform_at, adjustments_at, len(adjustments), allowed is not None
        lists += params.words, uniforms.view(np.int32), adjustments.reshape(-1)
        end = adjustments_at + adjustments.size
        if params.has_penalties:  # Each queued step may add its token to the list.
            lists.append(np.zeros(ADJUSTMENT_WORDS * len(uniforms), np.int32))
            end += len(lists[-1])
    table = np.concatenate(lists)
    records = table[HEADER : len(head)].reshape(-1, RECORD)
    records[:, PARAMS_AT:STEP_INDEX] = np.array(fields, np.int32).reshape(len(requests), -1)
    return table


def mask_words(vocab: int) -> int:
    """The width of a row of masks, which has a bit for each token."""
    return -(-vocab // 32)


def packed_masks(requests: Sequence[SamplingRequest | None], vocab: int) -> NDArray[np.float32] | None:
    """The masks of the rows up to the last that has one, as the bits of floats; or None if no row has one."""
    masks = {row: each.allowed for row, each in enumerate(requests) if each and each.allowed is not None}
    if not masks:
        return None
    packed = np.zeros((max(masks) + 1, 4 * mask_words(vocab)), np.uint8)
    for row, allowed in masks.items():
        packed[row, : -(-vocab // 8)] = np.packbits(allowed, bitorder="little")
    return packed.view(np.float32)


def penalised(score: Float, count: Int, repetition: Float, presence: Float, frequency: Float) -> Float:
    """A biased logit after the penalties, for a token with this count."""
    scale = where(count == ONLY_BIASED, 1.0, repetition)
    return where(score > 0.0, score / scale, score * scale) - where(count > 0, presence + frequency * count, 0.0)


class SamplingRow:
    """Reads one row's request, alike in a definition and in a kernel: `words` is a NumPy array or a buffer."""

    def __init__(self, words: Any, row: Int, vocab: int) -> None:
        """A row without a request has no values that mean anything, but they are safe to read."""
        self._words = words
        self.record = HEADER + row * RECORD
        self.is_wanted = self.field(PARAMS_AT) != 0
        self.is_masked = self.field(IS_MASKED) != 0
        self.adjustments = self.field(ADJUSTMENTS)

        params_at = self.field(PARAMS_AT)
        self.temperature = float_from_bits(words[params_at])
        self.top_p = float_from_bits(words[params_at + 1])
        self.min_p_gap = float_from_bits(words[params_at + 2])
        """Min-p keeps the tokens whose score, less the best one, is at least this."""
        self._penalties = [float_from_bits(words[params_at + n]) for n in (3, 4, 5)]
        self.top_k = words[params_at + 6]
        self.has_penalties = words[params_at + 7] != 0

        self.is_drawn = self.is_wanted & (self.temperature > 0.0)
        self.has_top_k = (self.top_k > 0) & (self.top_k < vocab)
        self.is_ranked = self.has_top_k | (self.top_p < 1.0)
        """Whether a filter needs the tokens from best to worst. They are drawn in that order, or else by their ids."""

    @property
    def uniform(self) -> Float:
        return float_from_bits(self._words[self.field(UNIFORM_AT)])

    def field(self, field: int) -> Int:
        return self._words[self.record + field]

    def adjustment_at(self, n: Int) -> Int:
        return self.field(ADJUSTMENTS_AT) + ADJUSTMENT_WORDS * n

    def adjusted_token(self, n: Int) -> Int:
        return self._words[self.adjustment_at(n) + TOKEN_ID]

    def adjusted(self, n: Int, score: Float) -> Float:
        """The score of the `n`th adjusted token after its bias and penalties. One that stands for infinity stays."""
        at = self.adjustment_at(n)
        biased = score + float_from_bits(self._words[at + BIAS])
        result = penalised(biased, self._words[at + COUNT], *self._penalties)
        return where(score > LARGEST_SCORE, score, where(biased < -LARGEST_SCORE, FORBIDDEN, result))
