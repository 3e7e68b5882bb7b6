"""Spares the tokenizer the rest of a long text, of which only so many tokens are wanted."""

from __future__ import annotations

from typing import Literal

from infer.text.tokenizer import Tokenizer

_CHARACTERS_PER_TOKEN = 16
"""A first guess at how much of a text holds the tokens. It is generous."""
_TOKENS_OF_A_CUT = 128
"""A bound on the tokens that change when a text is cut inside a word."""


def shortened(tokenizer: Tokenizer, text: str, tokens: int, cut: Literal["left", "right"] = "right") -> str:
    """The text, or a part of it that has the same first `tokens` tokens and some more. A left cut keeps the last."""
    enough = tokens + _TOKENS_OF_A_CUT
    size = _CHARACTERS_PER_TOKEN * enough
    while size < len(text):
        part = text[-size:] if cut == "left" else text[:size]
        if tokenizer.count_roughly(part) > enough:
            return part
        size *= 2
    return text
