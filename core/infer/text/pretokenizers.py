"""How each family of byte-level BPE tokenizers cuts text into words, under the names of `tokenizer.ggml.pre`."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Split:
    """One family's pre-tokenizer: the regular expressions that cut a text into words."""

    names: tuple[str, ...]
    patterns: tuple[str, ...]
    """Each cuts the pieces that the one before it left."""
    ignore_merges: bool = False
    """Whether a word that is a token is taken as it is, without merging."""
    adds_bos: bool = False
    """Whether a text gets BOS, in files that do not say."""
    adds_eos: bool = False


def _words(word: str, number: str, symbols: str = r"[^\s\p{L}\p{N}]+[\r\n]*") -> str:
    return rf"{word}|{number}| ?{symbols}|\s*[\r\n]+|\s+(?!\S)|\s+"


def _cased_word(ending: str = "") -> str:
    upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
    lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WORD = _CONTRACTION + "|" + _LEAD + r"\p{L}+"
_MARKED_WORD = _CONTRACTION + "|" + _LEAD + r"[\p{L}\p{M}]+"
DIGIT = r"\p{N}"
_DIGITS = r"\p{N}{1,3}"
_SYMBOLS_AND_SLASHES = r"[^\s\p{L}\p{N}]+[\r\n/]*"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

SPLITS = (
    Split(("gpt-2", "phi-2", "olmo", "mpt", "exaone4", "granite-docling"), (GPT2,)),
    Split(("roberta-bpe",), (GPT2,), adds_bos=True, adds_eos=True),
    Split(("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"), (DIGIT, GPT2)),
    Split(("qwen2", "deepseek-r1-qwen", "stablelm2", "megrez", "hunyuan"), (_words(_WORD, DIGIT),)),
    Split(("qwen35",), (_words(_MARKED_WORD, DIGIT, r"[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),)),
    Split(("dbrx", "smaug-bpe", "chatglm-bpe"), (_words(_WORD, _DIGITS),)),
    Split(("glm4", "glm5"), (_words(_WORD, _DIGITS),), ignore_merges=True),
    Split(
        ("llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0", "lfm2"),
        (_words(_WORD, _DIGITS),),
        ignore_merges=True,
        adds_bos=True,
    ),
    Split(
        ("tekken", "pixtral"), (_words(_cased_word(), DIGIT, _SYMBOLS_AND_SLASHES),), ignore_merges=True, adds_bos=True
    ),
    Split(("gpt-4o", "llama4"), (_words(_cased_word(_CONTRACTION + "?"), _DIGITS, _SYMBOLS_AND_SLASHES),)),
)
IMPLIED = {"gptoss": "gpt-4o"}
"""The pre-tokenizer of each architecture whose files name none, or `default`. Ollama writes such files."""
