"""Writes a Hugging Face tokenizer as GGUF metadata, which is read back, and refused unless it gives the same tokens."""

from __future__ import annotations

import base64
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from infer.checkpoints.base import Checkpoint
from infer.checkpoints.gguf_header import Strings
from infer.errors import InferError, NoTokenizer
from infer.text import gguf, hf
from infer.text.definition import Definition
from infer.text.dialects import Dialect
from infer.text.encoder_models import CONTINUATION, SPACE
from infer.text.gguf import MATCHING_FLAGS, ROLES, USUAL_ENDS, Kind
from infer.text.pairs import pair_frame_of
from infer.text.pretokenizers import DIGIT, GPT2, SPLITS
from infer.text.tokenizer import Tokenizer

log = logging.getLogger("infer")

Keys = dict[str, Any]

_TRIAL = "It's 12345.67, I'LL say:  x=[a/b];\n\n\tdéjà vu, de\u0301ja\u0300 Привет 你好 नमस्ते 🙂\r\n    end  "
_CHAT = ({"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}, {"role": "user", "content": "?"})
_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_FIRST_SPACE = {"type": "Prepend", "prepend": "▁"}


class _Inexpressible(Exception):
    """GGUF cannot express the tokenizer. The message is a clause that says why."""


def tokenizer_keys(checkpoint: Checkpoint, rows: int, dialects: Sequence[Dialect] = ()) -> Keys:
    """The metadata of a tokenizer, with a token for each of the embedding table's `rows`."""
    count = checkpoint.metadata.get("type_vocab_size")
    token_types = {"token_type_count": count} if type(count) is int else {}
    try:
        original = hf.read(checkpoint, dialects)
    except NoTokenizer:
        log.warning("%s has no tokenizer.json, so the file will take token ids only.", checkpoint.path)
        return {"tokenizer.ggml.model": "none"}
    files = hf.Files.of(checkpoint)
    definition = files.definition()
    try:
        tokens, kinds = _tokens(definition, rows)
        shared = {"tokens": Strings.of(tokens), "token_type": kinds} | _special_ids(original, files.names, tokens)
        shared |= _matching_flags(definition, rows)
        shared |= {"add_sep_token": _has_two_separators(definition)} | token_types
        for own in _models(definition, tokens, kinds):
            keys = {f"tokenizer.ggml.{key}": value for key, value in (shared | own).items()} | _templates(files)
            copy = gguf.read(replace(checkpoint, convention="gguf", metadata=keys, tensors={}), dialects)
            fault = _disagreement(original, copy, definition, kinds)
            if fault is None:
                return keys
        raise _Inexpressible(fault)
    except _Inexpressible as problem:
        raise InferError(
            f"cannot write the tokenizer of {checkpoint.path} in GGUF: {problem}. "
            "Load the model as it is, with --quantize."
        ) from None


def _models(definition: Definition, tokens: list[str], kinds: Any) -> Iterator[Keys]:
    """The ways to write the tokenizer's model. Older files do not name its type, so its keys tell."""
    model = definition["model"]
    if isinstance(model["vocab"], list):
        return _unigram(definition, len(tokens))
    if "max_input_chars_per_word" in model:
        return _wordpiece(definition, tokens, kinds)
    if model.get("type", "BPE") != "BPE" or "merges" not in model:
        raise _Inexpressible(f"it is of the kind {model.get('type')}, and only BPE, WordPiece and Unigram are written")
    return _byte_level(definition) if "ByteLevel" in str(definition.get("decoder")) else _pieces(definition, tokens)


def _has_two_separators(definition: Definition) -> bool:
    frame = pair_frame_of(definition)
    return frame is not None and len(frame.between) == 2


def _tokens(definition: Definition, rows: int) -> tuple[list[str], Any]:
    """Added tokens beyond the table's last row are left out: the model could not be given them."""
    model = definition["model"]
    vocab = model["vocab"]
    if isinstance(vocab, list):
        vocab = {piece: id for id, (piece, _) in enumerate(vocab)}
    if max(vocab.values()) >= rows:
        raise _Inexpressible(f"it has more tokens than the model's {rows}")
    tokens = [f"[PAD{id}]" for id in range(rows)]
    kinds = np.full(rows, Kind.UNUSED, np.int32)
    for token, id in vocab.items():
        is_byte = model.get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", token)
        tokens[id] = token
        kinds[id] = Kind.BYTE if is_byte else Kind.NORMAL
    for added in definition["added_tokens"]:
        # A run of spaces is made by merges, and must be decoded as a piece is.
        is_piece = not added["special"] and "▁" in added["content"] and added["content"] in vocab
        if added["id"] < rows and not is_piece:
            tokens[added["id"]] = added["content"]
            kinds[added["id"]] = Kind.CONTROL if added["special"] else Kind.USER_DEFINED
    unknown = vocab.get(model.get("unk_token"), model.get("unk_id"))
    if unknown is not None:
        kinds[unknown] = Kind.UNKNOWN
    return tokens, kinds


def _matching_flags(definition: Definition, rows: int) -> Keys:
    keys = {}
    for flag in MATCHING_FLAGS:
        ids = [added["id"] for added in definition["added_tokens"] if added.get(flag) and added["id"] < rows]
        is_sentencepiece = bool(definition["model"].get("byte_fallback"))
        is_implied = gguf.implied_flags(flag, definition["added_tokens"], is_sentencepiece)
        if (ids or is_implied) and (flag != "normalized" or definition.get("normalizer")):
            keys[f"added_tokens.{flag}"] = np.array(ids, np.int32)
    return keys


def _special_ids(tokenizer: Tokenizer, names: Mapping[str, str], tokens: list[str]) -> Keys:
    ids = {role: tokens.index(names[f"{role}_token"]) for role in ROLES if names.get(f"{role}_token") in tokens}
    plain = tokenizer.encode("a")
    framed = tokenizer.encode("a", add_special_tokens=True)
    adds_bos = framed[:1] != plain[:1]
    adds_eos = framed[-1:] != plain[-1:]
    ends = sorted(id for id in tokenizer.end_ids if id < len(tokens))
    bos = framed[0] if adds_bos else tokenizer.bos_id
    if bos is not None:
        ids["bos"] = bos
    if adds_eos or ("eos" not in ids and ends):
        ids["eos"] = framed[-1] if adds_eos else ends[0]
    others = (id for id in ends if id != ids["eos"] and tokens[id] not in USUAL_ENDS)
    named = {ROLES[role]: id for role, id in ids.items()} | dict(zip(("eot", "eom"), others, strict=False))
    flags = {"add_bos_token": adds_bos, "add_eos_token": adds_eos, "clean_spaces": False}
    return {f"{role}_token_id": id for role, id in named.items()} | flags


def _templates(files: hf.Files) -> Keys:
    sources = {name: source for name, source in files.templates().items() if source and isinstance(source, str)}
    keys: Keys = {"tokenizer.chat_template" + f".{name}" * (name != "default"): text for name, text in sources.items()}
    others = [name for name in sources if name != "default"]
    return keys | ({"tokenizer.chat_templates": Strings.of(others)} if others else {})


def _byte_level(definition: Definition) -> Iterator[Keys]:
    normalizers = _stages(definition, "normalizer")
    if normalizers not in ([], [{"type": "NFC"}]):
        raise _Inexpressible(f"GGUF has nothing like its normalizer, {normalizers!r:.200}")
    patterns = tuple(pattern for stage in _stages(definition, "pre_tokenizer") for pattern in _patterns(stage))
    wanted = patterns, bool(definition["model"].get("ignore_merges"))
    splits = [split for split in SPLITS if (split.patterns, split.ignore_merges) == wanted]
    if not splits:
        raise _Inexpressible(f"GGUF has no name for its pre_tokenizer, which cuts by {list(patterns)!r:.300}")
    keys = {"model": "gpt2", "pre": splits[0].names[0], "merges": _listed_merges(definition)}
    yield keys | ({"normalizer.nfc": True} if normalizers else {})


def _patterns(stage: Definition) -> list[str]:
    match stage:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [GPT2] if stage.get("use_regex", True) else []
        case {"type": "Digits", "individual_digits": True}:
            return [DIGIT]
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": behavior, "invert": invert}:
            if (behavior, invert) in (("Isolated", False), ("Removed", True)):
                return [pattern.replace(r"[\p{L}]", r"\p{L}").replace("\r", r"\r").replace("\n", r"\n")]
    raise _Inexpressible(f"GGUF has nothing like its pre_tokenizer, {stage!r:.200}")


def _pieces(definition: Definition, tokens: list[str]) -> Iterator[Keys]:
    """The ways to write SentencePiece: by scores, which every reader knows, or failing that by the list of merges."""
    has_prefix = False
    scheme: Keys = {}
    for stage in (*_stages(definition, "normalizer"), *_stages(definition, "pre_tokenizer")):
        if stage["type"] == "Metaspace" and stage["replacement"] == "▁" and not stage.get("split", True):
            when = stage.get("prepend_scheme", "always")
            if when != "never":
                has_prefix = True
                scheme = {"metaspace.prepend_scheme": when}
        elif stage == _FIRST_SPACE:
            has_prefix = True
        elif stage != _SPACES and (stage["type"], stage.get("pattern")) != ("Split", {"String": " "}):
            raise _Inexpressible(f"GGUF has nothing like its stage {stage!r:.200}")
    if not definition["model"].get("byte_fallback"):
        raise _Inexpressible("it works neither on bytes nor with byte_fallback")
    merges = _merges(definition)
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    scores = -np.array([ranks.get(token, len(merges)) for token in tokens], np.float32)
    yield {"model": "llama", "scores": scores, "add_space_prefix": has_prefix} | scheme
    if not has_prefix:
        yield {"model": "gemma4", "scores": scores, "add_space_prefix": False, "merges": _listed_merges(definition)}


def _wordpiece(definition: Definition, tokens: list[str], kinds: Any) -> Iterator[Keys]:
    def marked(token: str, kind: int) -> str:
        if kind != Kind.NORMAL:
            return token
        return token.removeprefix(CONTINUATION) if token.startswith(CONTINUATION) else SPACE + token

    normalizer = definition.get("normalizer") or {}
    frame = pair_frame_of(definition)
    if normalizer.get("type") != "BertNormalizer" or not (frame and frame.after):
        raise _Inexpressible("it is WordPiece without BERT's normalizer or special tokens")
    lowercase = normalizer.get("lowercase", True)
    strip_accents = normalizer.get("strip_accents")
    yield {
        "model": "bert",
        "tokens": Strings.of(map(marked, tokens, kinds)),
        "unknown_token_id": tokens.index(definition["model"]["unk_token"]),
        "seperator_token_id": frame.after[0],
        "normalizer.lowercase": lowercase,
        "normalizer.strip_accents": lowercase if strip_accents is None else strip_accents,
    } | ({} if normalizer.get("handle_chinese_chars", True) else {"normalizer.handle_chinese_chars": False})


def _unigram(definition: Definition, rows: int) -> Iterator[Keys]:
    scores = [score for _, score in definition["model"]["vocab"]]
    keys = {"model": "t5", "scores": np.array(scores + [min(scores)] * (rows - len(scores)), np.float32)}
    for stage in _stages(definition, "normalizer"):
        if stage.get("precompiled_charsmap"):
            keys["precompiled_charsmap"] = np.frombuffer(base64.b64decode(stage["precompiled_charsmap"]), np.uint8)
    for adds_space in (True, False):
        yield keys | {"add_space_prefix": adds_space, "remove_extra_whitespaces": adds_space}


def _stages(definition: Definition, name: str) -> list[Definition]:
    stage = definition.get(name)
    if not stage:
        return []
    return list(stage.get("normalizers", stage.get("pretokenizers"))) if stage["type"] == "Sequence" else [stage]


def _merges(definition: Definition) -> list[list[str]]:
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in definition["model"]["merges"]]


def _listed_merges(definition: Definition) -> Strings:
    merges = _merges(definition)
    for merge in merges:
        if " " in "".join(merge):
            raise _Inexpressible(f"its merge {merge} has a space, which in GGUF parts the two tokens")
    return Strings.of(map(" ".join, merges))


def _disagreement(original: Tokenizer, copy: Tokenizer, definition: Definition, kinds: Any) -> str | None:
    """Tries awkward text, every special token alone and between words, and text made of the vocabulary's tokens."""
    sample = np.random.default_rng(0).permutation(np.flatnonzero(kinds == Kind.NORMAL))[:20_000].tolist()
    texts = [_TRIAL, *(f"a{original.decode(sample[at : at + 20])}" for at in range(0, len(sample), 20))]
    names = [added["content"] for added in definition["added_tokens"] if added["id"] < len(kinds) and added["special"]]
    texts += [" a", *names, *(f"a {name} a{name}a" for name in names)]
    for text in texts:
        ids = original.encode(text, add_special_tokens=True)
        if ids != copy.encode(text, add_special_tokens=True):
            return f"the text {text!r:.80} would get other tokens"
    lost = sorted(id for id in original.end_ids - copy.end_ids if id < len(kinds))
    if lost:
        return f"it has more end tokens than GGUF has room for, such as {original.decode(lost[:1])}"
    if _rendered(original) != _rendered(copy):
        return "its chat template uses special tokens that GGUF has no keys for"
    return None


def _rendered(tokenizer: Tokenizer) -> str | None:
    try:
        return tokenizer.render_chat(_CHAT)
    except InferError:  # It has no template, or one that is broken in the source too.
        return None
