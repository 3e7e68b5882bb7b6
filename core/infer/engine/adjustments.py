"""The tokens of one sequence whose logits are changed by a bias or a penalty."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from infer.ops.sampling_table import (
    ADJUSTMENT_WORDS,
    BIAS,
    COUNT,
    FORBIDDEN,
    ONLY_BIASED,
    TOKEN_ID,
    SamplingParams,
    penalised,
)


class Adjustments:
    """Holds each such token with its bias and its count, in the form that a device reads, so a step builds nothing."""

    def __init__(self, params: SamplingParams, logit_bias: Mapping[int, float], prompt: Sequence[int]) -> None:
        self._params = params
        in_prompt = dict.fromkeys(prompt if params.repetition_penalty != 1 else ())
        self._index = {token: index for index, token in enumerate({**logit_bias, **in_prompt})}
        self._biases = np.fromiter(logit_bias.values(), np.float64)
        """Those of the first entries, before they are rounded for a device."""
        self._entries = np.zeros((len(self._index), ADJUSTMENT_WORDS), np.int32)
        self._entries[:, TOKEN_ID] = list(self._index)
        self._entries[: len(logit_bias), BIAS] = np.maximum(self._biases, FORBIDDEN).astype(np.float32).view(np.int32)
        self._entries[: len(logit_bias), COUNT] = [0 if token in in_prompt else ONLY_BIASED for token in logit_bias]

    @property
    def entries(self) -> NDArray[np.int32]:
        """[token, (id, bits of the bias, count)]"""
        return self._entries[: len(self._index)]

    def count(self, tokens: Sequence[int]) -> None:
        """These tokens have been added to the reply."""
        for token in tokens if self._params.has_penalties else ():
            index = self._index.setdefault(token, len(self._index))
            if index == len(self._entries):
                self._entries = np.pad(self._entries, ((0, index + 16), (0, 0)))
            self._entries[index, TOKEN_ID] = token
            self._entries[index, COUNT] = max(self._entries[index, COUNT], 0) + 1

    def after(self, token: int) -> Self:
        """What they would be if this token came next."""
        if not self._params.has_penalties:
            return self
        later = copy.copy(self)
        later._index = self._index.copy()
        later._entries = self._entries.copy()
        later.count([token])
        return later

    def applied(self, logits: NDArray[np.float32]) -> NDArray[Any]:
        """The adjusted logits. Those that are given stay as they are."""
        if not self._index:
            return logits
        params = self._params
        tokens = self.entries[:, TOKEN_ID]
        result = logits.astype(np.float64)
        result[tokens[: len(self._biases)]] += self._biases
        penalties = params.repetition_penalty, params.presence_penalty, params.frequency_penalty
        result[tokens] = penalised(result[tokens], self.entries[:, COUNT], *penalties)
        return result
