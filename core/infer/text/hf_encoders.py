"""The tokenizers of BERT, RoBERTa and XLM-RoBERTa, which transformers builds from their settings and a vocabulary.

Their folders need have no `tokenizer.json`, and where they have one the settings take precedence over it.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from infer.checkpoints.files import read_bytes, read_json
from infer.text import encoder_models
from infer.text.definition import Definition, added_token
from infer.text.sentencepiece import parse_unigram

Settings = Mapping[str, Any]
"""The content of `tokenizer_config.json`."""


@dataclass(frozen=True)
class TokenizerClass:
    """One of transformers' classes of tokenizer."""

    files: tuple[str, ...]
    """The vocabulary's files, in a folder that has no `tokenizer.json`."""
    names: Mapping[str, str]
    """The usual text of `cls_token` and the like."""
    processor: str
    """The type of its post-processor."""
    read: Callable[[list[Path], Settings, Mapping[str, str]], Definition]
    """Takes (the files, the settings, the names), and gives the model and the stages around it."""
    amend: Callable[[Definition, Settings], Definition] = lambda definition, settings: definition
    """Applies the settings to the folder's `tokenizer.json`."""

    def definition(self, folder: Path, settings: Settings, names: Mapping[str, str]) -> Definition:
        """What the folder's `tokenizer.json` would hold."""
        definition = self.read([folder / name for name in self.files], settings, names)
        vocab = definition["model"]["vocab"]
        ids = vocab if isinstance(vocab, dict) else {piece: id for id, (piece, _) in enumerate(vocab)}
        added = [added_token(ids[name], name, special=True) for name in set(names.values()) if name in ids]
        for token in added:  # RoBERTa's mask stands for a word with the space before it.
            token["lstrip"] = token["content"] == "<mask>"
        more = folder / "added_tokens.json"
        for name, id in read_json(more).items() if more.is_file() else ():
            if name not in ids:
                added.append(added_token(id, name, special=False) | {"normalized": True})
        for name in {names["cls_token"], names["sep_token"]} - ids.keys():
            raise ValueError(f"its vocabulary lacks {name}")
        frame = {role: [names[f"{role}_token"], ids[names[f"{role}_token"]]] for role in ("cls", "sep")}
        processor = {"type": self.processor, **frame, "trim_offsets": False, "add_prefix_space": False}
        return {"version": "1.0", "added_tokens": added, "post_processor": processor, **definition}


def tokenizer_class(settings: Settings, model_type: str) -> TokenizerClass | None:
    """The class that the settings name, or else that of the model's type. It is None for any other family's."""
    name = settings.get("tokenizer_class") or model_type
    return _CLASSES.get(re.sub("tokenizer(fast)?$|-", "", str(name).lower()))


def _lines(file: Path) -> list[str]:
    """Only a line feed ends a line, since a token may be one of Unicode's other line separators."""
    data = read_bytes(file)
    text = data.decode(json.detect_encoding(data))
    return text.replace("\r\n", "\n").removesuffix("\n").split("\n")


def _read_bert(files: list[Path], settings: Settings, names: Mapping[str, str]) -> Definition:
    vocab = {token.rstrip(" \t"): id for id, token in enumerate(_lines(files[0]))}
    usual = encoder_models.wordpiece(vocab, names["unk_token"], lowercase=True, strip_accents=None)
    return _amend_bert(usual, settings)


def _amend_bert(definition: Definition, settings: Settings) -> Definition:
    normalizer = definition.get("normalizer") or {}
    if normalizer.get("type") != "BertNormalizer":
        return definition
    stated = {own: settings[name] for name, own in _BERT_SETTINGS.items() if settings.get(name) is not None}
    return definition | {"normalizer": normalizer | stated}


def _read_roberta(files: list[Path], settings: Settings, names: Mapping[str, str]) -> Definition:
    vocab, merges = files
    pairs = [line for line in _lines(merges) if line and not line.startswith("#version")]
    adds_space = settings.get("add_prefix_space") is True
    to_bytes = {"type": "ByteLevel", "add_prefix_space": adds_space, "trim_offsets": False, "use_regex": True}
    model = {"type": "BPE", "vocab": read_json(vocab), "merges": pairs}
    return {"normalizer": None, "pre_tokenizer": to_bytes, "decoder": to_bytes, "model": model}


def _read_xlm_roberta(files: list[Path], settings: Settings, names: Mapping[str, str]) -> Definition:
    """The model was trained with fairseq's ids: four special tokens in place of SentencePiece's three, and a mask."""
    model = parse_unigram(read_bytes(files[0]))
    first = [(names[f"{role}_token"], 0.0) for role in ("bos", "pad", "eos", "unk")]
    pieces = [*first, *model.pieces[3:], (names["mask_token"], 0.0)]
    return encoder_models.unigram(pieces, 3, model.charsmap, adds_space=model.adds_space)


def _amend_xlm_roberta(definition: Definition, settings: Settings) -> Definition:
    """Some files leave a space at the end of a text, which SentencePiece and transformers drop."""
    if not isinstance(definition["model"]["vocab"], list):
        return definition
    return definition | encoder_models.marked_words(adds_space=settings.get("add_prefix_space") is not False)


_BERT_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_BERT_NAMES = {f"{role}_token": f"[{role.upper()}]" for role in ("cls", "sep", "unk", "pad", "mask")}
_ROBERTA_NAMES = {
    **dict.fromkeys(("bos_token", "cls_token"), "<s>"),
    **dict.fromkeys(("eos_token", "sep_token"), "</s>"),
    **{f"{role}_token": f"<{role}>" for role in ("unk", "pad", "mask")},
}
_CLASSES = {
    "bert": TokenizerClass(("vocab.txt",), _BERT_NAMES, "BertProcessing", _read_bert, _amend_bert),
    "roberta": TokenizerClass(("vocab.json", "merges.txt"), _ROBERTA_NAMES, "RobertaProcessing", _read_roberta),
    "xlmroberta": TokenizerClass(
        ("sentencepiece.bpe.model",), _ROBERTA_NAMES, "RobertaProcessing", _read_xlm_roberta, _amend_xlm_roberta
    ),
}
