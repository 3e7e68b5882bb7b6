"""The rules on single tokens that a publisher's `generation_config.json` sets, as transformers applies them."""

from __future__ import annotations

import logging
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from infer.engine.logits_processor import LogitsProcessor
from infer.errors import UsageError
from infer.settings import UserModel

log = logging.getLogger("infer")

_Id = Annotated[int, Field(ge=0)]
_Ids = Annotated[tuple[_Id, ...], Field(min_length=1)]
_NOT_APPLIED = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("penalty_alpha", "epsilon_cutoff", "eta_cutoff", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("token_healing", "mirostat", "xtc_probability"), 0),
    **dict.fromkeys(("top_h", "exponential_decay_length_penalty", "watermarking_config"), None),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id"), None),
}
"""Ways to search or to sample that there are none of here, each with the value that turns it off."""


class TokenRules(UserModel):
    """They hold for every reply of a model, beside its options."""

    suppress_tokens: tuple[_Id, ...] = ()
    begin_suppress_tokens: tuple[_Id, ...] = ()
    bad_words_ids: tuple[_Ids, ...] = ()
    sequence_bias: tuple[tuple[_Ids, float], ...] = ()
    no_repeat_ngram_size: int = Field(0, ge=0)
    min_length: int = Field(0, ge=0)
    min_new_tokens: int | None = Field(None, ge=0)

    @classmethod
    def published(cls, generation: Mapping[str, object]) -> TokenRules:
        """A setting that is malformed, or that cannot be applied, is reported."""
        sound = {}
        for name in cls.model_fields.keys() & generation.keys():
            try:
                cls.check("setting", {name: generation[name]})
                sound[name] = generation[name]
            except UsageError as error:
                log.warning("one of the model's generation settings is passed over: %s", error)
        for name, off in _NOT_APPLIED.items():
            if generation.get(name) is not None and generation[name] != off:
                log.warning("the model's generation settings have %s, which infer does not apply.", name)
        return cls.check("setting", sound)


class ReplyRules:
    """The rules at work on one reply. Those that are the same at every step are a bias, which a device can apply."""

    def __init__(self, rules: TokenRules, prompt_tokens: int, ends: Collection[int], vocab: int) -> None:
        self._ends = [token for token in ends if token < vocab]
        self._at_first = [token for token in rules.begin_suppress_tokens if token < vocab]
        self._first = prompt_tokens
        self._shortest = rules.min_length if rules.min_new_tokens is None else prompt_tokens + rules.min_new_tokens
        self._ngram = rules.no_repeat_ngram_size
        bad_words = [ids for ids in rules.bad_words_ids if len(ids) > 1 or ids[0] not in ends]
        forbidden = [(ids, -math.inf) for ids in (*bad_words, *((token,) for token in rules.suppress_tokens))]
        sequences = [(ids, bias) for ids, bias in (*rules.sequence_bias, *forbidden) if max(ids) < vocab]
        self._sequences = [(list(ids), bias) for ids, bias in sequences if len(ids) > 1]
        self.bias = {ids[0]: bias for ids, bias in sequences if len(ids) == 1}

    def need_logits(self, length: int) -> bool:
        """Whether `applied` has work for a sequence of this length. Once it has none, it has none later either."""
        is_early = length < self._shortest or (length == self._first and bool(self._at_first))
        return is_early or bool(self._sequences or self._ngram)

    def applied(self, logits: NDArray[np.float32], tokens: Sequence[int]) -> NDArray[np.float32]:
        """A copy of the logits for the token after `tokens`, under the rules that depend on those."""
        result = logits.copy()
        for ids, bias in self._sequences:
            if tokens[1 - len(ids) :] == ids[:-1]:
                result[ids[-1]] += bias
        if self._ngram and len(tokens) >= self._ngram:
            grams = np.lib.stride_tricks.sliding_window_view(tokens, self._ngram)
            result[grams[(grams[:, :-1] == grams[-1, 1:]).all(axis=1), -1]] = -np.inf
        if len(tokens) < self._shortest:
            result[self._ends] = -np.inf
        if len(tokens) == self._first:
            result[self._at_first] = -np.inf
        return result


PROCESSORS: tuple[LogitsProcessor, ...] = ()
