"""Runs a grammar on single bytes, to ask llguidance about text where no model's vocabulary is wanted."""

from __future__ import annotations

import re

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

PROBE = 255
"""A token that matches no text. UTF-8 has no such byte."""
FIRST_CONTROL = 257
"""The tokens from this one on stand for a model's control tokens."""
NO_FORCING = '%llguidance {"no_forcing": true}\n'
"""Starts a grammar in which llguidance does not run ahead through text that leaves no choice, however long it is."""

_END = 256
_TOKENS = 320


def new_matcher(tokenizer: LLTokenizer, lark: str) -> LLMatcher:
    """llguidance's own limits are raised to what an object of 10,000 optional properties needs."""
    limits = LLParserLimits(
        max_items_in_row=40_000,
        step_max_items=200_000,
        initial_lexer_fuel=2_000_000,
        step_lexer_fuel=1_000_000,
        precompute_large_lexemes=False,
        verbose_errors=False,
    )
    return LLMatcher(tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)


def byte_tokenizer() -> LLTokenizer:
    """A token's id is its byte."""
    return LLTokenizer(TokenizerWrapper(_Bytes()), slices=[])


def next_bytes(matcher: LLMatcher) -> bytes:
    """The bytes that may come next, for a matcher with the byte tokenizer."""
    bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), count=PROBE, bitorder="little")
    return np.flatnonzero(bits).astype(np.uint8).tobytes()


def reason_for(error: str) -> str:
    """llguidance's message on one line, without its pointers into our grammar."""
    if error.startswith("NoExtension"):
        return "no text that this model can write fits it"
    if error.startswith("fuel exhausted"):
        return "its patterns, with their lengths and formats, are too complex"
    found = re.search(r"^error: (.*)", error, re.MULTILINE)
    if found:
        return found[1]
    return re.sub(r"^at \d+\(\d+\): |\. Enable .*", "", error.partition("\n")[0])[:300].rstrip(".")


class _Bytes:
    """A vocabulary as llguidance asks for it."""

    def __init__(self) -> None:
        self.tokens = [bytes([id]) if id < PROBE else b"<%d>" % id for id in range(_TOKENS)]
        self.special_token_ids = list(range(PROBE, _TOKENS))
        self.eos_token_id = _END
        self.bos_token_id = None

    def __call__(self, data: bytes) -> list[int]:
        return list(data)
