"""Reads a tokenizer from GGUF metadata."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from infer.checkpoints.base import Checkpoint
from infer.checkpoints.files import damaged
from infer.checkpoints.gguf import Strings
from infer.errors import InferError, NoTokenizer
from infer.text import encoder_models, merges
from infer.text.chat import ChatTemplates
from infer.text.definition import Definition, added_token, needs_bos
from infer.text.dialects import Dialect
from infer.text.encoder_models import CONTINUATION, SPACE
from infer.text.pairs import PairFrame
from infer.text.pretokenizers import SPLITS, Split
from infer.text.stored_vocabulary import cached_vocabulary
from infer.text.tokenizer import Tokenizer
from infer.text.vocabulary import Vocabulary

T = TypeVar("T")

ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator", "mask": "mask"}
"""transformers' name for each special token, and GGUF's, as GGUF spells it."""

USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<eos>", "<end_of_turn>")
"""Conversion keeps only one of a model's end tokens. The others are known by their names."""

MATCHING_FLAGS = ("lstrip", "rstrip", "single_word", "normalized")
"""How an added token is found in a text. GGUF has no keys for them, so our own files list the ids that have each."""

_INFILL_ROLES = {
    "prefix": ("prefix", "fim_pre"),
    "suffix": ("suffix", "fim_suf"),
    "middle": ("middle", "fim_mid"),
    "repository": ("fim_rep",),
    "separator": ("fsep", "fim_sep"),
    "padding": ("fim_pad",),
}
"""GGUF's names for each token of fill-in-the-middle. The last is the present one, and wins."""

_USUAL_IDS = {
    "bert": {"bos": 101, "unknown": 100, "seperator": 102, "padding": 0, "mask": 103},
    "t5": {"eos": 1, "unknown": 2, "padding": 0},
}
"""The special tokens that llama.cpp takes for these kinds of tokenizer, where a file does not name them."""
_TURN_MARKER = r"<\|\w+\|?>|<\w+\|>|<\w+_of_turn>"
_TYPE_NAMES = {
    str: "text",
    int: "an integer",
    bool: "a boolean",
    Strings: "a list of texts",
    np.ndarray: "a list of numbers",
}


class Kind(IntEnum):
    """The values of `tokenizer.ggml.token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class Fields:
    """The `tokenizer.ggml.*` keys of a file, checked as they are read."""

    checkpoint: Checkpoint

    def get(self, name: str, kind: type[T]) -> T | None:
        value = self.checkpoint.metadata.get(f"tokenizer.ggml.{name}")
        if value is not None and not isinstance(value, kind):
            raise damaged(
                self.checkpoint.path, f"tokenizer.ggml.{name} has the wrong type: it is not {_TYPE_NAMES[kind]}"
            )
        return value

    def require(self, name: str, kind: type[T]) -> T:
        value = self.get(name, kind)
        if value is None:
            raise damaged(self.checkpoint.path, f"tokenizer.ggml.{name} is missing")
        return value

    def flag(self, name: str, *, default: bool) -> bool:
        value = self.get(name, bool)
        return default if value is None else value

    def strings(self, name: str) -> list[str]:
        # The checkpoint's own array would keep the text that it has read, for as long as the model lives.
        return list(copy.copy(self.require(name, Strings)))

    def per_token(self, name: str, is_valid: Callable[[NDArray[Any]], NDArray[np.bool_]]) -> list[Any]:
        values = self.require(name, np.ndarray)
        if values.shape != (self.count,):
            raise damaged(self.checkpoint.path, f"it has {self.count} tokens, and {values.size} of {name}")
        wrong = values[~is_valid(values)]
        if wrong.size:
            raise damaged(self.checkpoint.path, f"tokenizer.ggml.{name} has the impossible value {wrong[0]}")
        return list(values.tolist())

    def token_id(self, role: str) -> int | None:
        """Converters write "none" as an id outside the vocabulary."""
        id = self.get(f"{role}_token_id", int)
        if id is None:
            id = _USUAL_IDS.get(self.get("model", str) or "", {}).get(role)
        return id if id is not None and 0 <= id < self.count else None

    @property
    def count(self) -> int:
        return len(self.require("tokens", Strings))


def read(checkpoint: Checkpoint, dialects: Sequence[Dialect]) -> Tokenizer:
    fields = Fields(checkpoint)
    path = checkpoint.path
    metadata = checkpoint.metadata
    model = fields.get("model", str)
    if model not in ("gpt2", "llama", "gemma4", "bert", "t5"):
        advice = "Use a file with byte-level BPE (gpt2), SentencePiece (llama, gemma4, t5) or WordPiece (bert)."
        if model in (None, "none", "no_vocab"):
            raise NoTokenizer(f"{path} has no tokenizer. {advice}")
        raise InferError(f"{path} has a tokenizer of the unknown kind {model!r:.80}. {advice}")
    prefix, suffix, pair_frame = _frames(fields)

    templates = {
        match[1] or "default": source
        for key, source in metadata.items()
        if (match := re.fullmatch(r"tokenizer\.chat_template(?:\.(.+))?", key)) and not _is_only_a_name(source)
    }
    markers = sorted(set(re.findall(_TURN_MARKER, str(templates))))
    inputs = (part for key in metadata if key.startswith("tokenizer.ggml.") for part in (key, _content(metadata[key])))
    stored = cached_vocabulary(path, (*inputs, *markers), lambda: _define(fields, markers))
    table = checkpoint.tensors.get("token_embd.weight")
    vocabulary = Vocabulary(stored, rows=max((fields.count, *(table.shape[:1] if table else ()))))

    ids = {role: id for role, name in ROLES.items() if (id := fields.token_id(name)) is not None}
    names = {f"{role}_token": vocabulary.piece(id).opening.decode(errors="replace") for role, id in ids.items()}
    ends = [fields.token_id(role) for role in ("eos", "eot", "eom")]
    listed = fields.get("eos_token_ids", np.ndarray)  # This is Ollama's key.
    ends += (id for id in vocabulary.special_ids if listed is not None and id in listed)
    ends += vocabulary.special_ids.intersection(map(vocabulary.id_of, USUAL_ENDS))
    infill_ids = {
        role: id for role, keys in _INFILL_ROLES.items() for id in map(fields.token_id, keys) if id is not None
    }
    return Tokenizer(
        vocabulary,
        ChatTemplates(path, templates, names, dialects),
        bos_id=ids.get("bos"),
        prefix=prefix,
        suffix=suffix,
        declared_ends=[id for id in ends if id is not None],
        pair_frame=pair_frame,
        infill_ids=infill_ids,
    )


def _is_only_a_name(template: object) -> bool:
    """llama.cpp's converter may name one of its built-in formats, such as `mistral-v3`, in place of a template."""
    return isinstance(template, str) and re.fullmatch(r"[\w.-]+", template) is not None


def _frames(fields: Fields) -> tuple[list[int], list[int], PairFrame]:
    """The ids that go before a text, those that go after it, and those around a pair of texts."""

    def first_of(*roles: str) -> list[int]:
        return [id for id in map(fields.token_id, roles) if id is not None][:1]

    model = fields.get("model", str)
    if model == "bert":  # It gets [CLS] and [SEP] whatever the flags say, as in llama.cpp.
        prefix = first_of("cls", "bos")
        suffix = first_of("seperator")
        return prefix, suffix, PairFrame(prefix, suffix, suffix, has_types=True)
    split = _split(fields) if model == "gpt2" else Split((), (), adds_bos=model != "t5", adds_eos=model == "t5")
    adds_bos = fields.flag("add_bos_token", default=split.adds_bos) or needs_bos(fields.checkpoint.architecture)
    prefix = first_of("bos") if adds_bos else []
    suffix = first_of("eos") if fields.flag("add_eos_token", default=split.adds_eos) else []
    # RoBERTa has two separators between the texts. Files from before there was a key for that are meant to have them.
    separator = first_of("seperator", "eos") if fields.flag("add_sep_token", default=bool(prefix and suffix)) else []
    return prefix, suffix, PairFrame(prefix, suffix + separator, suffix)


def _content(value: object) -> str | bytes | memoryview:
    if isinstance(value, Strings):
        return value.raw
    return value.dtype.str.encode() + value.tobytes() if isinstance(value, np.ndarray) else ascii(value)


def _split(fields: Fields) -> Split:
    name = fields.get("pre", str)
    for split in SPLITS:
        if name in split.names:
            return split
    found = f"names the unknown pre-tokenizer {name!r:.80}" if name else "does not name its pre-tokenizer"
    raise InferError(
        f"{fields.checkpoint.path} {found} (tokenizer.ggml.pre). Load the model's Hugging Face folder, or a file with "
        f"one of: {', '.join(sorted(name for split in SPLITS for name in split.names))}."
    )


def _define(fields: Fields, markers: list[str]) -> Definition:
    """The `tokenizer.json` that the metadata amounts to. `markers` are the turn markers in its chat templates."""
    tokens = fields.strings("tokens")
    has_kinds = fields.get("token_type", np.ndarray) is not None
    kinds = fields.per_token("token_type", _is_kind) if has_kinds else [Kind.NORMAL] * len(tokens)
    # Some converters give filler rows a usable kind, and leave control tokens as normal ones that no merge can make.
    vocab = {
        token: id for id, token in enumerate(tokens) if kinds[id] != Kind.UNUSED and token not in ("", f"[PAD{id}]")
    }
    for id in (*map(vocab.get, markers), fields.token_id("bos"), fields.token_id("eos")):
        if id is not None and kinds[id] == Kind.NORMAL:
            kinds[id] = Kind.CONTROL

    model = fields.get("model", str)
    if model == "bert":
        definition = _wordpiece(fields, vocab, kinds)
        vocab = definition["model"]["vocab"]
    elif model == "t5":
        definition = _unigram(fields, tokens[: max(vocab.values()) + 1], kinds)
    else:
        definition = _byte_level(fields) if model == "gpt2" else _sentencepiece(fields, vocab, kinds)
        definition["model"] |= {"type": "BPE", "vocab": vocab}
    added = [
        added_token(id, token, special=kinds[id] != Kind.USER_DEFINED)
        for token, id in vocab.items()
        if kinds[id] in (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED)
    ]
    for flag in MATCHING_FLAGS:
        listed = fields.get(f"added_tokens.{flag}", np.ndarray)
        flagged = implied_flags(flag, added, model == "llama") if listed is None else set(listed.tolist())
        for token in added:
            token[flag] = token["id"] in flagged
    for token in added if model == "bert" else ():  # A word that was added to an uncased model is found in any case.
        token["normalized"] |= not token["special"]
    return {"version": "1.0", "added_tokens": added, **definition}


def implied_flags(flag: str, added: Sequence[Definition], is_sentencepiece: bool) -> set[int]:
    """The added tokens that have one of the `MATCHING_FLAGS` in a file that does not list them.

    Phi-3's vocabulary is known by its turn markers. They swallow the white space after them, as in llama.cpp.
    """
    ids = {token["content"]: token["id"] for token in added}
    if flag != "rstrip" or not is_sentencepiece or not {"<|endoftext|>", "<|assistant|>", "<|end|>"} <= ids.keys():
        return set()
    return {id for name, id in ids.items() if name not in ("<unk>", "<s>", "<|endoftext|>")}


def _is_kind(values: NDArray[Any]) -> NDArray[np.bool_]:
    """0 is llama.cpp's number for a kind that is not known."""
    return np.isin(values, [0, *Kind])


def _byte_level(fields: Fields) -> Definition:
    split = _split(fields)
    cuts = [{"type": "Split", "pattern": {"Regex": p}, "behavior": "Isolated", "invert": False} for p in split.patterns]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "normalizer": {"type": "NFC"} if fields.flag("normalizer.nfc", default=False) else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*cuts, to_bytes]},
        "decoder": to_bytes,
        "model": {"merges": _listed_merges(fields), "ignore_merges": split.ignore_merges},
    }


def _sentencepiece(fields: Fields, vocab: dict[str, int], kinds: list[int]) -> Definition:
    is_scored = fields.get("model", str) == "llama"
    pairs = _scored_merges(fields, vocab, kinds) if is_scored else _listed_merges(fields)
    normalizers: list[Definition] = [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    decoders: list[Definition] = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    metaspace = None
    if fields.flag("add_space_prefix", default=is_scored):
        scheme = fields.get("metaspace.prepend_scheme", str)  # Our own key, which says what texts get the space.
        if scheme:
            metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
        else:
            normalizers.insert(0, {"type": "Prepend", "prepend": "▁"})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    unknown = next((token for token, id in vocab.items() if kinds[id] == Kind.UNKNOWN or token == "<unk>"), None)
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": metaspace,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"merges": pairs, "byte_fallback": Kind.BYTE in kinds, "unk_token": unknown, "fuse_unk": True},
    }


def _wordpiece(fields: Fields, vocab: dict[str, int], kinds: list[int]) -> Definition:
    """The converter marks the pieces that start a word, where WordPiece marks those that do not."""

    def unmarked(token: str, id: int) -> str:
        if token.startswith(SPACE) and token != SPACE:
            return token.removeprefix(SPACE)
        return CONTINUATION + token if kinds[id] == Kind.NORMAL else token

    names = {id: unmarked(token, id) for token, id in vocab.items()}
    unknown = fields.token_id("unknown")
    if unknown not in names:
        raise ValueError("it names no unknown token")
    return encoder_models.wordpiece(
        {name: id for id, name in names.items()},
        names[unknown],
        lowercase=fields.flag("normalizer.lowercase", default=True),
        strip_accents=fields.get("normalizer.strip_accents", bool),
        splits_chinese=fields.flag("normalizer.handle_chinese_chars", default=True),  # This key is our own.
    )


def _unigram(fields: Fields, tokens: list[str], kinds: list[int]) -> Definition:
    """It passes over `remove_extra_whitespaces`, which the converter may fill from a setting that is about decoding."""
    scores = fields.per_token("scores", np.isfinite)
    unknown = kinds.index(Kind.UNKNOWN) if Kind.UNKNOWN in kinds else fields.token_id("unknown")
    if unknown is None:
        raise ValueError("it names no unknown token")
    charsmap = fields.get("precompiled_charsmap", np.ndarray)
    definition = encoder_models.unigram(
        list(zip(tokens, scores, strict=False)),
        unknown,
        b"" if charsmap is None else charsmap.astype(np.uint8).tobytes(),
        adds_space=fields.flag("add_space_prefix", default=False),
    )
    definition["model"]["byte_fallback"] = Kind.BYTE in kinds
    return definition


def _scored_merges(fields: Fields, vocab: dict[str, int], kinds: list[int]) -> Sequence[merges.Merge]:
    scores = fields.per_token("scores", lambda scores: ~np.isnan(scores))
    return merges.from_scores({token: scores[id] for token, id in vocab.items() if kinds[id] == Kind.NORMAL})


def _listed_merges(fields: Fields) -> Sequence[merges.Merge]:
    return merges.pruned(fields.strings("merges"), fields.count)
