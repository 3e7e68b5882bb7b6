"""Reads a tokenizer from the files of a Hugging Face folder."""

from __future__ import annotations

import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from infer.checkpoints.base import Checkpoint
from infer.checkpoints.files import damaged, map_file, read_bytes, read_json
from infer.checkpoints.huggingface import GENERATION_CONFIG
from infer.checkpoints.mapped import FileChanged
from infer.errors import InferError, NoTokenizer
from infer.text import merges
from infer.text.chat import ChatTemplates
from infer.text.definition import Definition, added_token, needs_bos
from infer.text.dialects import Dialect
from infer.text.hf_encoders import TokenizerClass, tokenizer_class
from infer.text.stored_vocabulary import StoredVocabulary, cached_vocabulary
from infer.text.tokenizer import Tokenizer
from infer.text.vocabulary import Vocabulary

log = logging.getLogger("infer")

_MAX_NAMES = 1 << 12


@dataclass(frozen=True)
class Files:
    """The tokenizer's files in a model's folder, and the settings in them."""

    folder: Path
    settings: Mapping[str, Any]
    names: Mapping[str, str]
    """The text of `bos_token` and the like."""
    known_class: TokenizerClass | None
    """Its class in transformers, if that builds a tokenizer from more than `tokenizer.json`."""

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Files:
        folder = checkpoint.path
        settings = _json(folder / "tokenizer_config.json")
        known_class = tokenizer_class(settings, checkpoint.architecture)
        names = dict(known_class.names) if known_class else {}
        names |= _special_tokens(_json(folder / "special_tokens_map.json")) | _special_tokens(settings)
        if len(names) > _MAX_NAMES or re.search("[\ud800-\udfff]", "".join(names.values())):
            raise damaged(folder, f"its tokenizer names over {_MAX_NAMES:,} special tokens, or one that is not Unicode")
        return cls(folder, settings, names, known_class)

    def vocabulary_files(self) -> list[Path]:
        """`tokenizer.json`, or else the files that stand in for it."""
        for names in (("tokenizer.json",), self.known_class.files if self.known_class else ()):
            if names and all((self.folder / name).is_file() for name in names):
                return [self.folder / name for name in names]
        raise NoTokenizer(
            f"{self.folder} has no tokenizer.json. Add the model's own, or load a GGUF file of the model."
        )

    def definition(self) -> Definition:
        """The settings may add tokens, and whatever they name as BOS, EOS and so on is special."""
        file = self.folder / "tokenizer.json"
        if self.known_class is None:
            definition: Definition = read_json(file)
        elif file.is_file():
            definition = self.known_class.amend(read_json(file), self.settings)
        else:
            definition = self.known_class.definition(self.folder, self.settings, self.names)
        definition |= {"truncation": None, "padding": None}
        vocab = definition["model"]["vocab"]
        added = {token["content"]: token for token in definition.get("added_tokens") or ()}
        for id, token in (self.settings.get("added_tokens_decoder") or {}).items():
            added.setdefault(token["content"], added_token(int(id), token["content"], special=False) | token)
        for name in self.names.values():
            if name not in added and isinstance(vocab, dict) and name in vocab:
                added[name] = added_token(vocab[name], name, special=True)
        return definition | {"added_tokens": sorted(added.values(), key=lambda token: token["id"])}

    def templates(self) -> dict[str, object]:
        files = {file.stem: file for file in self.folder.glob("additional_chat_templates/*.jinja")}
        default = self.folder / "chat_template.jinja"
        if os.path.lexists(default):
            files["default"] = default
        if files:
            return {name: _template_in(file) for name, file in files.items()}
        stored = self.settings.get("chat_template") or _template_in(self.folder / "chat_template.json")
        if isinstance(stored, list):
            return {str(entry.get("name")): entry.get("template") for entry in stored if isinstance(entry, dict)}
        return stored if isinstance(stored, dict) else {"default": stored}


def read(checkpoint: Checkpoint, dialects: Sequence[Dialect]) -> Tokenizer:
    folder = checkpoint.path
    files = Files.of(checkpoint)
    inner = checkpoint.metadata.get("text_config")
    configs = (checkpoint.generation, checkpoint.metadata, inner if isinstance(inner, Mapping) else {})

    def stated(key: str, sources: Sequence[Mapping[str, Any]] = configs) -> list[int]:
        """Configurations give a number, a list of them, or null."""
        values = [config[key] for config in sources if config.get(key) is not None]
        numbers = [item for value in values for item in (value if isinstance(value, list) else [value])]
        for number in numbers:
            if number is not None and type(number) is not int:
                raise damaged(folder, f"its config sets {key} to {number!r}, which is not an integer")
        return [number for number in numbers if number is not None]

    rows = max(stated("vocab_size"), default=0)
    vocabulary = Vocabulary(_stored_vocabulary(files), rows)

    def ids(role: str) -> list[int]:
        named = vocabulary.id_of(files.names[role]) if role in files.names else None
        return [id for id in (named, *stated(f"{role}_id")) if id is not None and 0 <= id < vocabulary.size]

    bos = ids("bos_token")[:1]
    eos = ids("eos_token")
    # transformers stops at no other token than those of generation_config.json. Without any, nothing would stop it.
    own_settings = [checkpoint.generation] if (folder / GENERATION_CONFIG).exists() else []
    ends = [id for id in stated("eos_token_id", own_settings) if 0 <= id < vocabulary.size]
    prefix, suffix = vocabulary.frame
    adds_bos = files.settings.get("add_bos_token")
    if isinstance(adds_bos, bool):
        prefix = (prefix or bos) if adds_bos else []
    if needs_bos(checkpoint.architecture):
        prefix = prefix or bos
    adds_eos = files.settings.get("add_eos_token")
    if isinstance(adds_eos, bool):
        suffix = (suffix or eos[:1]) if adds_eos else []
    pair_frame = vocabulary.pair_frame
    inputs = files.settings.get("model_input_names")
    if pair_frame and isinstance(inputs, list) and "token_type_ids" not in inputs:
        pair_frame = pair_frame._replace(has_types=False)
    return Tokenizer(
        vocabulary,
        ChatTemplates(folder, files.templates(), files.names, dialects),
        bos_id=next(iter(bos + prefix), None),
        prefix=prefix,
        suffix=suffix,
        declared_ends=ends or eos,
        pair_frame=pair_frame,
    )


def _stored_vocabulary(files: Files) -> StoredVocabulary:
    sources = files.vocabulary_files()
    settings = [files.settings.get("added_tokens_decoder"), files.names]
    if files.known_class:
        settings += files.known_class.files, files.settings, _json(files.folder / "added_tokens.json")

    def define() -> Definition:
        definition = files.definition()
        model = definition["model"]
        if "merges" in model and not (model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")):
            model["merges"] = merges.pruned(model["merges"], len(model["vocab"]))
        for file, content in zip(sources, contents, strict=True):
            if read_bytes(file) != content.tobytes():  # It would be cached under the old content's name.
                raise FileChanged(file)
        return definition

    with ExitStack() as mapped:
        contents = [mapped.enter_context(memoryview(mapped.enter_context(map_file(file)))) for file in sources]
        return cached_vocabulary(sources[0], (*contents, json.dumps(settings)), define)


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """The text of `bos_token` and the like. Older files wrap it in an object."""
    extra = settings.get("extra_special_tokens")
    entries = {**settings, **extra} if isinstance(extra, dict) else settings
    texts = {role: entry.get("content") if isinstance(entry, dict) else entry for role, entry in entries.items()}
    return {role: text for role, text in texts.items() if role.endswith("_token") and isinstance(text, str)}


def _json(file: Path) -> dict[str, Any]:
    return read_json(file) if os.path.lexists(file) else {}


def _template_in(file: Path) -> object:
    """A template that cannot be read counts as absent, so that raw completion still works."""
    try:
        if file.suffix == ".json":
            return _json(file).get("chat_template")
        data = read_bytes(file)
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")  # As the JSON files beside it are read.
    except UnicodeError:
        log.warning("cannot read the chat template %s: it is not UTF-8. Download it again.", file)
    except InferError as error:
        log.warning("cannot read the chat template: %s", error)
    return None
