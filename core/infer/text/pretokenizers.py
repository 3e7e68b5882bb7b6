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


def _cased_word(ending: str = "", restriction: str = "") -> str:
    upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}" + restriction + "]"
    lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}" + restriction + "]"
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WORD = _CONTRACTION + "|" + _LEAD + r"\p{L}+"
_MARKED_WORD = _CONTRACTION + "|" + _LEAD + r"[\p{L}\p{M}]+"
DIGIT = r"\p{N}"
_DIGITS = r"\p{N}{1,3}"
_SYMBOLS_AND_SLASHES = r"[^\s\p{L}\p{N}]+[\r\n/]*"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_KIMI_WORD = r"[\p{Han}]+|" + _cased_word(_CONTRACTION + "?", r"&&[^\p{Han}]")

# A tokenizer.json is recognised by the text of its patterns, and DeepSeek's have these characters unescaped.
_CASED_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376"
    "\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f"
    "\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77"
    "\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d"
    "\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4"
    "\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    "\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d"
    "\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a"
    "\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK_V2 = (
    r"[\r\n]",
    rf"\s?[{_CASED_LETTERS}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
    DIGIT,
)
_DEEPSEEK_V3 = (
    _DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
)

SPLITS = (
    Split(("gpt-2", "phi-2", "olmo", "mpt", "exaone4", "granite-docling"), (GPT2,)),
    Split(("roberta-bpe",), (GPT2,), adds_bos=True, adds_eos=True),
    Split(("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"), (DIGIT, GPT2)),
    Split(("qwen2", "deepseek-r1-qwen", "stablelm2", "megrez", "hunyuan"), (_words(_WORD, DIGIT),)),
    Split(("qwen35",), (_words(_MARKED_WORD, DIGIT, r"[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),)),
    Split(("dbrx", "smaug-bpe", "chatglm-bpe"), (_words(_WORD, _DIGITS),)),
    Split(("deepseek-llm",), _DEEPSEEK_V2),
    Split(("deepseek-v3",), _DEEPSEEK_V3),
    Split(("kimi-k2",), (_words(_KIMI_WORD, _DIGITS),)),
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
