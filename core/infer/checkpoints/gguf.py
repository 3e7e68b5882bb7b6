"""GGUF models: one file, or several shards of which the first holds the metadata."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from infer.checkpoints.adapters import IsAdapter, is_gguf_adapter
from infer.checkpoints.base import OPAQUE_TYPES, Checkpoint, StoredTensor
from infer.checkpoints.files import check_extents, damaged
from infer.checkpoints.generation import from_gguf
from infer.checkpoints.gguf_header import DEFAULT_ALIGNMENT, MAGIC, Header, Strings, TensorEntry, read_header
from infer.errors import InferError
from infer.formats import Format

__all__ = ["GGUFReader", "Strings", "group_models", "shard_name", "shards_of"]

_SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)

# Only for telling the user which format is missing; what is supported is up to the plugins.
_GGML_NAMES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 9: "Q8_1", 10: "Q2_K", 11: "Q3_K",
    12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S",
    20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64",
    29: "IQ1_M", 30: "BF16", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0", 42: "Q2_0", 43: "F8_E4M3",
}  # fmt: skip


class GGUFReader:
    """Opens a GGUF model, given its one file or any of its shards."""

    name = "gguf"

    def accepts(self, path: Path) -> bool:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return path.suffix.lower() == ".gguf" or file.read(len(MAGIC)) == MAGIC

    def describe(self, path: Path) -> Checkpoint:
        return _describe(_first_shard(path))

    def read(self, path: Path, formats: Sequence[Format]) -> Checkpoint:
        first = _first_shard(path)
        paths = _shard_paths(first) if _split_key(first, "count") > 1 else []
        headers = [first, *(_read_shard(paths, index) for index in range(1, len(paths)))]
        by_id = formats_by_type(headers, formats)
        tensors: dict[str, StoredTensor] = {}
        for header in headers:
            stored = [stored_tensor(header, entry, by_id) for entry in header.entries]
            for tensor in stored:
                if tensors.setdefault(tensor.name, tensor) is not tensor:
                    raise damaged(header.path, f"tensor {tensor.name!r} appears twice")
            check_extents(header.path, len(header.data), stored)
        expected = _split_key(first, "tensors.count")
        if paths and expected not in (0, len(tensors)):
            raise damaged(first.path, f"it promises {expected} tensors, and its shards hold {len(tensors)}")
        return replace(_describe(first), tensors=tensors)


def group_models(files: Iterable[str]) -> dict[str, list[str]]:
    """The GGUF models among some file names: each one's name, with all the shards that it should have.

    Vision projectors and importance matrices are GGUF files too, but are not models.
    """
    models: dict[str, list[str]] = {}
    for file in sorted(files):
        base = file.rpartition("/")[2].lower()
        if base.endswith(".gguf") and not re.search(r"^\.|mmproj|(^|[-._])imatrix\.gguf$", base):
            shard = _SHARD.fullmatch(file)
            name = shard["stem"] if shard else file[: -len(".gguf")]
            if name not in models:
                models[name] = _shard_names(shard) if shard else [file]
    return models


def shard_name(name: str, number: int, count: int) -> str:
    """The name of one shard of the file `name`. Shards are numbered from 1."""
    stem, _, suffix = name.rpartition(".")
    return f"{stem}-{number:05d}-of-{count:05d}.{suffix}"


def shards_of(file: Path) -> list[Path]:
    """All the files of the model that a GGUF file is part of, going by its name."""
    shard = _SHARD.fullmatch(file.name)
    return [file.with_name(name) for name in _shard_names(shard)] if shard else [file]


def _shard_names(shard: re.Match[str]) -> list[str]:
    count = int(shard["count"])
    return [shard_name(shard["stem"] + shard["suffix"], number, count) for number in range(1, max(count, 1) + 1)]


def _first_shard(path: Path) -> Header:
    header = read_header(path)
    return _read_shard(_shard_paths(header), 0) if _split_key(header, "no") else header


def _shard_paths(header: Header) -> list[Path]:
    number = _split_key(header, "no") + 1
    count = _split_key(header, "count")
    shard = _SHARD.fullmatch(header.path.name)
    if not shard or (int(shard["number"]), int(shard["count"])) != (number, count):
        raise InferError(
            f"{header.path} is shard {number} of {count}, and the others cannot be found from its name. "
            f"Give the shards their original names: this one's ends in -{number:05d}-of-{count:05d}.gguf."
        )
    return shards_of(header.path)


def _read_shard(paths: Sequence[Path], index: int) -> Header:
    header = read_header(paths[index])
    if (_split_key(header, "no"), _split_key(header, "count")) != (index, len(paths)):
        raise damaged(header.path, f"it is not shard {index + 1} of {len(paths)}, as its name says")
    return header


def _split_key(header: Header, name: str) -> int:
    value = header.metadata.get(f"split.{name}", 0)
    if type(value) is not int or value < 0:
        raise damaged(header.path, f"split.{name} is {value!r}, which is not a count")
    return value


def _describe(header: Header) -> Checkpoint:
    metadata = header.metadata
    if is_gguf_adapter(metadata):
        raise IsAdapter.of(header.path)
    architecture = metadata.get("general.architecture")
    if not isinstance(architecture, str):
        raise InferError(f"{header.path} is not a model: it names no general.architecture. Give a model's GGUF file.")
    generation = from_gguf(header.path, metadata)
    return Checkpoint(header.path, "gguf", architecture, metadata, {}, generation, header.number_types)


def stored_tensor(header: Header, entry: TensorEntry, formats: Mapping[int, Format]) -> StoredTensor:
    kind = _GGML_NAMES.get(entry.ggml_id, "an unknown format")
    format = formats.get(entry.ggml_id) or OPAQUE_TYPES.get(kind)
    if format is None:
        raise InferError(
            f"{header.path} stores tensor {entry.name!r:.200} in {kind} (ggml type {entry.ggml_id}), which no "
            "installed plugin reads. Use another quantisation of the model, or install a plugin for this one."
        )
    row = entry.shape[-1] if entry.shape else 1
    if row % format.weights:
        fault = f"tensor {entry.name!r} has rows of {row}, which {format.name} blocks of {format.weights} do not divide"
        raise damaged(header.path, fault)
    return StoredTensor(entry.name, entry.shape, format, header.data, header.data_start + entry.offset)


def formats_by_type(headers: Sequence[Header], formats: Sequence[Format]) -> dict[int, Format]:
    """The format of each ggml type that a model uses. A type may have several layouts, which only sizes tell apart."""
    found = {}
    for type_id in {entry.ggml_id for header in headers for entry in header.entries}:
        candidates = [format for format in formats if format.ggml_id == type_id]
        if candidates:
            found[type_id] = candidates[0] if len(candidates) == 1 else _by_size(headers, type_id, candidates)
    return found


def _by_size(headers: Sequence[Header], type_id: int, candidates: Sequence[Format]) -> Format:
    # A file that was cut short gives its last tensor a false span, so that one only breaks a tie.
    fitting = [format for format in candidates if all(_fits(each, format, with_last=False) for each in headers)]
    if len(fitting) > 1:
        fitting = [format for format in fitting if all(_fits(each, format, with_last=True) for each in headers)]
    if not fitting:
        names = " nor ".join(format.name for format in candidates)
        raise damaged(headers[0].path, f"the sizes of its tensors of type {type_id} fit neither {names}")
    if len(fitting) > 1:
        raise InferError(
            f"the formats {' and '.join(format.name for format in fitting)} each claim the type {type_id} in "
            f"{headers[0].path}, and its sizes fit both. Uninstall one of their plugins, or use another file."
        )
    return fitting[0]


def _fits(header: Header, format: Format, *, with_last: bool) -> bool:
    """Whether each tensor of the format's type spans the bytes up to the next. The last one need not be padded."""
    alignment = header.metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    entries = sorted(header.entries, key=lambda entry: entry.offset)
    ends = [entry.offset for entry in entries[1:]]
    if with_last:
        ends.append(len(header.data) - header.data_start)
    for entry, end in zip(entries, ends, strict=False):
        if entry.ggml_id == format.ggml_id:
            size = format.size_of(entry.shape)
            padded = size + -size % alignment
            least = size if entry is entries[-1] else padded
            if (entry.shape or (1,))[-1] % format.weights or not least <= end - entry.offset <= padded:
                return False
    return True
