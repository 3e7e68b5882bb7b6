"""Our own logits processors, which apply a publisher's `generation_config.json` as transformers does."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import ConfigDict, Field

from infer.engine.logits_processor import Logits, LogitsEdit, LogitsProcessor, ReplyInfo
from infer.errors import UsageError
from infer.settings import UserModel

log = logging.getLogger("infer")

_Id = Annotated[int, Field(ge=0)]
_Ids = Annotated[tuple[_Id, ...], Field(min_length=1)]
_NOT_BUILT_IN = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("penalty_alpha", "epsilon_cutoff", "eta_cutoff", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("token_healing", "mirostat", "xtc_probability"), 0),
    **dict.fromkeys(("top_h", "exponential_decay_length_penalty", "watermarking_config"), None),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id"), None),
}
"""Settings that only a plugin could apply, each with the value that turns it off."""


class _Settings(UserModel):
    """The settings that the processors below read."""

    model_config = ConfigDict(defer_build=True)  # Few models have any.

    suppress_tokens: tuple[_Id, ...] = ()
    begin_suppress_tokens: tuple[_Id, ...] = ()
    bad_words_ids: tuple[_Ids, ...] = ()
    sequence_bias: tuple[tuple[_Ids, float], ...] = ()
    no_repeat_ngram_size: _Id = 0
    min_length: _Id = 0
    min_new_tokens: _Id = 0


def checked_settings(generation: Mapping[str, Any], processors: Iterable[LogitsProcessor]) -> dict[str, Any]:
    """The publisher's settings, without those that are malformed. Those, and any that nothing applies, are reported."""
    settings = {name: value for name, value in generation.items() if value is not None}
    for name in sorted(_Settings.model_fields.keys() & settings.keys()):
        try:
            settings[name] = getattr(_Settings.check("setting", {name: settings[name]}), name)
        except UsageError as error:
            del settings[name]
            log.warning("one of the model's generation settings is passed over: %s", error)
    applied = {name for processor in processors for name in processor.settings}
    for name, off in _NOT_BUILT_IN.items():
        if settings.get(name, off) != off and name not in applied:
            log.warning("the model's generation settings have %s, which infer does not apply.", name)
    return settings


def _sequence_bias(reply: ReplyInfo) -> LogitsEdit:
    """The last token of each sequence gets its bias wherever the others have just been written."""
    settings = reply.generation
    bad_words = [ids for ids in settings.get("bad_words_ids", ()) if len(ids) > 1 or ids[0] not in reply.end_ids]
    forbidden = [*bad_words, *((token,) for token in settings.get("suppress_tokens", ()))]
    given = [*settings.get("sequence_bias", ()), *((ids, -math.inf) for ids in forbidden)]
    biases = [(list(ids), bias) for ids, bias in given if max(ids) < reply.vocab_size]
    longer = [(ids, bias) for ids, bias in biases if len(ids) > 1]

    def apply(logits: Logits, tokens: Sequence[int]) -> None:
        for ids, bias in longer:
            if tokens[1 - len(ids) :] == ids[:-1]:
                logits[ids[-1]] += bias

    single = {ids[0]: bias for ids, bias in biases if len(ids) == 1}
    return LogitsEdit(single, apply if longer and not reply.has_grammar else None)


def _no_repeat_ngram(reply: ReplyInfo) -> LogitsEdit | None:
    size = reply.generation.get("no_repeat_ngram_size", 0)

    def apply(logits: Logits, tokens: Sequence[int]) -> None:
        if len(tokens) >= size:
            ngrams = np.lib.stride_tricks.sliding_window_view(tokens, size)
            logits[ngrams[(ngrams[:, :-1] == ngrams[-1, 1:]).all(axis=1), -1]] = -np.inf

    return LogitsEdit(apply=apply) if size and not reply.has_grammar else None


def _min_length(reply: ReplyInfo) -> LogitsEdit | None:
    settings = reply.generation
    if "min_new_tokens" in settings:
        return _forbidden_until(len(reply.prompt) + settings["min_new_tokens"], reply.end_ids, reply)
    return _forbidden_until(settings.get("min_length", 0), reply.end_ids, reply)


def _begin_suppress(reply: ReplyInfo) -> LogitsEdit | None:
    return _forbidden_until(len(reply.prompt) + 1, reply.generation.get("begin_suppress_tokens", ()), reply)


def _forbidden_until(length: int, ids: Iterable[int], reply: ReplyInfo) -> LogitsEdit | None:
    """Not under a grammar, which might allow nothing else."""
    known = [token for token in ids if token < reply.vocab_size]
    if not known or reply.has_grammar:
        return None
    return LogitsEdit(apply=lambda logits, _: logits.put(known, -np.inf), until=length)


PROCESSORS = (
    LogitsProcessor("sequence_bias", _sequence_bias, -40),
    LogitsProcessor("no_repeat_ngram", _no_repeat_ngram, -30),
    LogitsProcessor("min_length", _min_length, -20),
    LogitsProcessor("begin_suppress", _begin_suppress, -10),
)
