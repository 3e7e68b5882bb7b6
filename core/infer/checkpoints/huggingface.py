"""Hugging Face folders: `config.json`, and weights in one safetensors file or in shards with an index."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from infer.checkpoints import adapters
from infer.checkpoints.base import Checkpoint, StoredTensor
from infer.checkpoints.files import damaged, parse_json, read_bytes, read_json
from infer.checkpoints.fp8 import with_fp8_scaled
from infer.checkpoints.generation import from_model_config
from infer.checkpoints.paired import with_pairs_joined
from infer.checkpoints.safetensors import read_safetensors
from infer.errors import InferError
from infer.formats import Format

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
MODULES = "modules.json"
EMBEDDING_FILES = ("config_sentence_transformers.json", "sentence_bert_config.json")
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
VOCABULARY_FILES = ("vocab.txt", "vocab.json", "merges.txt", "sentencepiece.bpe.model", "added_tokens.json")
"""What an encoder's folder may have in place of `tokenizer.json`."""

MAX_SETTINGS = 1 << 18
MAX_MODULES = 32


class HuggingFaceReader:
    """Opens a Hugging Face folder, with the modules of sentence-transformers if it has them."""

    name = "huggingface"

    def accepts(self, path: Path) -> bool:
        if not path.is_dir():
            return False
        has_model_file = any((path / name).exists() for name in (CONFIG, WEIGHTS, INDEX, *TOKENIZER_FILES))
        return has_model_file or bool(adapters.adapter_files(os.listdir(path)))

    def describe(self, path: Path) -> Checkpoint:
        """Read only the settings. A folder that holds just a tokenizer has none."""
        config = _settings(path / CONFIG)
        has_own_file = os.path.lexists(path / GENERATION_CONFIG)
        generation = _settings(path / GENERATION_CONFIG) if has_own_file else from_model_config(config)
        model_type = config.get("model_type")
        return Checkpoint(path, "hf", model_type if isinstance(model_type, str) else "", config, {}, generation)

    def read(self, path: Path, formats: Sequence[Format]) -> Checkpoint:
        adapters.refuse_adapter_files(path, os.listdir(path))
        if not (path / CONFIG).exists():
            raise InferError(f"{path} has no {CONFIG}. Download it from the model's repository into that folder.")
        checkpoint = self.describe(path)
        if not checkpoint.architecture:
            raise InferError(f"{path / CONFIG} names no model_type. Use the {CONFIG} that came with the model.")
        _refuse_other_weights(path, checkpoint.metadata)
        modules = read_modules(path)
        tensors = with_pairs_joined(path, checkpoint.metadata, _read_tensors(path, formats), formats)
        tensors = with_fp8_scaled(path, checkpoint.metadata, tensors)
        adapters.refuse_adapter_tensors(path, tensors)
        _refuse_spare_adapters(path)
        tensors |= read_dense_layers(path, modules, formats)
        processor, image_processor = (_settings(path / name) for name in PROCESSOR_FILES)
        extras = {"modules": modules, "image_processor": processor.get("image_processor", image_processor)}
        return replace(checkpoint, tensors=tensors, metadata={**checkpoint.metadata, **extras})


def list_modules(folder: Path) -> list[dict[str, Any]]:
    """The modules of a sentence-transformers model, each with its class as `type` and its folder as `path`.

    A class that is not one of the library's own keeps its module's name in front.
    """
    if not os.path.lexists(folder / MODULES):
        return []
    listed = parse_json(folder / MODULES, read_bytes(folder / MODULES), MAX_SETTINGS)
    if not isinstance(listed, list) or len(listed) > MAX_MODULES:
        raise damaged(folder / MODULES, f"it is not a list of at most {MAX_MODULES} modules")
    modules = []
    for module in listed:
        match module:
            case {"type": str(kind), "path": str(path)} if re.fullmatch(r"(\w[\w.-]*)?", path):
                is_standard = kind.startswith("sentence_transformers.")
                modules.append({"type": kind.rpartition(".")[2] if is_standard else kind, "path": path})
            case _:
                raise damaged(folder / MODULES, f"{module!r:.200} is not a module with a type and a folder of its own")
    return modules


def read_modules(folder: Path) -> list[dict[str, Any]]:
    """The modules of `list_modules`, each with its own settings added."""
    modules = list_modules(folder)
    for module in modules:
        if module["type"] in ("Pooling", "Dense", "LogitScore"):
            module.update(read_json(folder / module["path"] / CONFIG, MAX_SETTINGS) | module)
    return modules


def read_dense_layers(
    folder: Path, modules: Sequence[Mapping[str, Any]], formats: Sequence[Format]
) -> dict[str, StoredTensor]:
    """The tensors of the `Dense` modules, each with its module's number before its name."""
    return {
        f"{number}_Dense.{name}": tensor
        for number, module in enumerate(modules)
        if module["type"] == "Dense"
        for name, tensor in _read_tensors(folder / module["path"], formats).items()
    }


def code_files(folder: Path) -> list[str]:
    """The files in which a config's `auto_map` places model classes. They are read, and never run."""
    with suppress(InferError):  # A damaged config is reported when the model is opened.
        classes = _settings(folder / CONFIG).get("auto_map")
        if isinstance(classes, dict):
            references = {str(reference) for role, reference in classes.items() if role.startswith("AutoModel")}
            return sorted({f"{reference.partition('.')[0]}.py" for reference in references})
    return []


def _refuse_spare_adapters(folder: Path) -> None:
    files = os.listdir(folder)
    weights = read_index(folder / INDEX).values() if INDEX in files and WEIGHTS not in files else [WEIGHTS]
    for name in adapters.spare_safetensors(files, weights):
        if (folder / name).is_file():
            with (folder / name).open("rb") as file:
                adapters.refuse_adapter_header(folder, name, file.read(adapters.HEADER_SAMPLE))


def _settings(file: Path) -> dict[str, Any]:
    """A link that leads nowhere is a missing file, not a model without those settings."""
    return read_json(file, MAX_SETTINGS) if os.path.lexists(file) else {}


def _refuse_other_weights(folder: Path, config: Mapping[str, Any]) -> None:
    """A config may name the file that transformers takes in place of the usual one."""
    usual = WEIGHTS if (folder / WEIGHTS).exists() else INDEX
    named = config.get("transformers_weights")
    if named not in (None, usual):
        raise InferError(
            f"{folder / CONFIG} names other weights, {named!r:.100} (transformers_weights). "
            f"Name that file {WEIGHTS}, or {INDEX} if it is an index, and take the key out."
        )


def read_index(path: Path) -> dict[str, str]:
    """Which shard holds each tensor."""
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
        raise damaged(path, "it has no weight_map from tensors to files")
    for shard in set(shards.values()):
        # Names are checked, not where they resolve to: in the hub's cache every file is a link out of its folder.
        # Windows has the most ways to write a path, so its rules cover the other systems'.
        if PureWindowsPath(shard).name != shard or not shard.endswith(".safetensors") or not shard.isprintable():
            raise damaged(path, f"it names {shard!r}, which is not a safetensors file in its own folder")
    return shards


def refuse_pickles(model: object, files: Collection[str]) -> None:
    """Refuse a model that has no safetensors if its weights are a pickle."""
    for file in sorted(files):
        if file.endswith((".pt", ".pth", ".ckpt")) or (file.startswith("pytorch_model") and file.endswith(".bin")):
            raise InferError(
                f"{model} has its weights only as a pickle ({file}), which can run code and is never loaded. "
                "Use a safetensors or GGUF version of the model."
            )


def _read_tensors(folder: Path, formats: Sequence[Format]) -> dict[str, StoredTensor]:
    files = sorted(file.name for file in folder.iterdir())
    if WEIGHTS in files:
        return read_safetensors(folder / WEIGHTS, formats)
    if INDEX in files:
        return _read_shards(folder, formats)
    for file in files:
        if file.endswith(".safetensors"):
            raise InferError(
                f"{folder} has {file}, but neither {WEIGHTS} nor {INDEX}. "
                f"Download the index if the weights are in shards, or name the one file {WEIGHTS}."
            )
    refuse_pickles(folder, files)
    return {}


def _read_shards(folder: Path, formats: Sequence[Format]) -> dict[str, StoredTensor]:
    index = read_index(folder / INDEX)
    tensors: dict[str, StoredTensor] = {}
    for shard in sorted(set(index.values())):
        for name, tensor in read_safetensors(folder / shard, formats).items():
            if tensors.setdefault(name, tensor) is not tensor:
                raise damaged(folder / shard, f"tensor {name!r} is in another shard too")
    for name, shard in index.items():
        if name not in tensors:
            raise damaged(folder / shard, f"it lacks tensor {name!r}, which the index places there")
    return tensors
