"""WordPiece and Unigram, the tokenizers of BERT and XLM-RoBERTa, defined from the parts that some files have."""

from __future__ import annotations

import base64
from collections.abc import Mapping, Sequence

from infer.text.definition import Definition

CONTINUATION = "##"
"""What WordPiece puts before a piece that does not start a word."""
SPACE = "▁"

_METASPACE = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "always", "split": True}


def wordpiece(
    vocab: Mapping[str, int], unknown: str, *, lowercase: bool, strip_accents: bool | None, splits_chinese: bool = True
) -> Definition:
    """If `strip_accents` is None, accents are stripped from a text that is made lower case."""
    normalizer = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": splits_chinese}
    model = {"type": "WordPiece", "vocab": vocab, "unk_token": unknown}
    return {
        "normalizer": normalizer | {"lowercase": lowercase, "strip_accents": strip_accents},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": CONTINUATION, "cleanup": True},
        "model": model | {"continuing_subword_prefix": CONTINUATION, "max_input_chars_per_word": 100},
    }


def unigram(pieces: Sequence[tuple[str, float]], unknown: int, charsmap: bytes, *, adds_space: bool) -> Definition:
    """`pieces` have their log-probabilities, and `charsmap` is SentencePiece's compiled table for normalising."""
    normalizer = {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(charsmap).decode()}
    return {
        "normalizer": normalizer if charsmap else None,
        **marked_words(adds_space=adds_space),
        "model": {"type": "Unigram", "vocab": pieces, "unk_id": unknown, "byte_fallback": False},
    }


def marked_words(*, adds_space: bool) -> Definition:
    """The stages with which XLM-RoBERTa cuts a text at runs of white space, and marks the start of each word."""
    metaspace = _METASPACE | {"prepend_scheme": "always" if adds_space else "never"}
    stages = [{"type": "WhitespaceSplit"}, metaspace] if adds_space else [metaspace]
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": stages}, "decoder": metaspace}


def without_special_pieces(definition: Definition) -> Definition:
    """Keeps Unigram from finding a special token in text that only spells it, by a cut before its last character.

    Its vocabulary lists the special tokens as pieces with the best score. SentencePiece itself never matches them.
    """
    names = [token["content"] for token in definition["added_tokens"] if token["special"] and token["content"][1:]]
    if not (names and isinstance(definition["model"]["vocab"], list)):
        return definition
    pattern = "|".join(f"{_literal(name[:-1])}(?={_literal(name[-1])})" for name in names)
    cut = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "MergedWithPrevious", "invert": False}
    own = definition.get("pre_tokenizer")
    stages = own.get("pretokenizers", [own]) if own else []
    return definition | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [*stages, cut]}}


def _literal(text: str) -> str:
    """A pattern for a text. Some engines take an escaped angle bracket for the edge of a word, so it stays plain."""
    return "".join(f"\\{letter}" if letter in "\\.+*?()|[]{}^$" else letter for letter in text)
