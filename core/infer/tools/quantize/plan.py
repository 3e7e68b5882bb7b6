"""Plans the files of a quantised model. Whatever can be refused without reading a weight is refused here."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from infer.checkpoints import Checkpoint, StoredTensor
from infer.checkpoints.generation import to_gguf
from infer.checkpoints.gguf import shard_name, shards_of
from infer.checkpoints.gguf_names import identity_of
from infer.checkpoints.gguf_writer import size_of_file
from infer.checkpoints.sources import parse_source
from infer.config import keys_under
from infer.engine.options import published_defaults
from infer.errors import InferError, UsageError, format_bytes
from infer.model.pooling_settings import pooling_keys
from infer.model.quantize.conversion import as_gguf
from infer.model.quantize.encoding import encoded
from infer.model.quantize.importance_estimate import ImportanceEstimate
from infer.model.quantize.recipe import Quantization, Recipe
from infer.plugins import Plugins
from infer.text.to_gguf import tokenizer_keys
from infer.tracing import NoTower, Source, TracedModel, find_head, trace, trace_tower
from infer.weights import TensorUse

log = logging.getLogger("infer")

_STALE = ("split.", "quantize.", "general.alignment", "general.file_type")
"""Keys that were true only of the source's own files."""
_GGML_LAYOUTS = 2
"""The version of ggml's block layouts."""


@dataclass(frozen=True)
class OutputFile:
    """A GGUF file that is yet to be written. Its tensors are encoded when they are read."""

    path: Path
    metadata: Mapping[str, Any]
    tensors: Sequence[StoredTensor]

    @property
    def size(self) -> int:
        return size_of_file(self.metadata, self.tensors)


@dataclass(frozen=True)
class Plan:
    """The files that `infer quantize` will write, and the models that they must load as."""

    model: TracedModel
    """The source under GGUF's names, with its matrices as they were."""
    shards: Sequence[OutputFile]
    tower: tuple[TracedModel, OutputFile] | None
    out: Path
    """The output as the user named it. A model that is split has no such file."""
    sources: Sequence[Path]
    """The model's own files, and those of its tower and its multi-token head."""
    head: OutputFile | None = None
    """The multi-token head, if it is published apart from the model."""

    @property
    def manifest(self) -> Path:
        return self.out.with_name(f"{self.out.name}.sha256")

    @property
    def files(self) -> list[OutputFile]:
        return [*self.shards, *(self.tower[1:] if self.tower else ()), *filter(None, [self.head])]

    @property
    def size(self) -> int:
        """The bytes of the model's own files."""
        return sum(shard.size for shard in self.shards)


class Planner:
    """Holds a source under GGUF's names and keys, and plans its files for any way of quantising it."""

    def __init__(
        self,
        plugins: Plugins,
        source: Source,
        out: Path,
        *,
        arch: str | None = None,
        split: int | None = None,
        mmproj: str | None = None,
        threads: int = 1,
    ) -> None:
        """`split` is the most bytes in a file."""
        self.plugins = plugins
        self.out = out
        self.threads = threads
        self._split = split
        self.original = trace(plugins, source, arch)
        self.model = self.original
        """The source under GGUF's names, with its matrices as they were."""
        head = _head_of(plugins, source, self.original)
        has_own_head = head is not None and head.checkpoint is self.original.checkpoint
        if self.original.checkpoint.convention == "hf":
            self.model = as_gguf(plugins, self.original)
            if head and has_own_head:
                head = as_gguf(plugins, head)
                self.model = _with_head(self.model, head)
            self._metadata = {**self.model.checkpoint.metadata, **_described(plugins, source, self.original)}
        else:
            self._metadata = _carried_over(self.model.checkpoint)
        self._metadata["general.quantization_version"] = _GGML_LAYOUTS
        self.uses = _uses_of(self.model)
        self._forwards = [self.uses, _uses_of(head)] if head and has_own_head else [self.uses]
        graphs = [self.model.graph, head.graph] if head and has_own_head else [self.model.graph]
        self.estimate = ImportanceEstimate(graphs, [use for uses in self._forwards for use in uses])
        self._head = _head_apart(plugins, self.model, head, self._metadata) if head and not has_own_head else None
        tower = _tower_of(plugins, source, self.original, mmproj)
        self._tower = _plan_tower(plugins, tower, out)
        self._sources = [
            path for each in (self.original, tower, head) if each for path in _files_of(each.checkpoint.path)
        ]

    def recipe(self, quantization: Quantization) -> Recipe:
        return Recipe(self.plugins, self._forwards, quantization)

    def plan(self, quantization: Quantization) -> Plan:
        base = quantization.base
        if base.ggml_id is None:
            raise UsageError(f"{base.name} has no ggml_id, so GGUF cannot hold it. Use it at load, with --quantize.")
        keys = _keys_of(quantization)
        tensors = self._encoded(self.model, self.recipe(quantization), self.estimate)
        shards = _shards(OutputFile(self.out, self._metadata | keys, tensors), self._split)
        head_file = None
        if self._head:
            head, head_keys = self._head
            # The importance matrix and the chosen formats are the model's, whose tensors may have the same names.
            alone = Quantization(quantization.mix, base)
            uses = _uses_of(head)
            tensors = self._encoded(head, Recipe(self.plugins, [uses], alone), ImportanceEstimate([head.graph], uses))
            head_file = OutputFile(self.out.with_name(f"mtp-{self.out.name}"), head_keys | _keys_of(alone), tensors)
        return Plan(self.model, shards, self._tower, self.out, self._sources, head_file)

    def _encoded(self, model: TracedModel, recipe: Recipe, estimate: ImportanceEstimate) -> list[StoredTensor]:
        return [recipe.encoded(tensor, self.threads, estimate) for tensor in model.checkpoint.tensors.values()]


def plan_for(plugins: Plugins, source: Source, out: Path, format: str) -> Plan:
    """Plan one file in a format or a mix, with no other option."""
    return Planner(plugins, source, out).plan(Quantization.named(plugins, format))


def _uses_of(model: TracedModel) -> list[TensorUse]:
    return model.architecture.uses(model.checkpoint, model.config)


def _keys_of(quantization: Quantization) -> dict[str, Any]:
    """The keys that say how a file was quantised. They name files without their folders."""
    keys: dict[str, Any] = {"general.file_type": quantization.mix.file_type}
    imatrix = quantization.imatrix
    if imatrix:
        keys |= {
            "quantize.imatrix.file": imatrix.path and _plain_name(str(imatrix.path)),
            "quantize.imatrix.dataset": next(map(_plain_name, imatrix.datasets), None),
            "quantize.imatrix.entries_count": len(imatrix.entries),
            "quantize.imatrix.chunks_count": imatrix.chunk_count or None,
        }
    return {key: value for key, value in keys.items() if value is not None}


def _plain_name(path: str) -> str:
    """As in llama.cpp's files, it has at most 127 bytes."""
    return os.path.basename(path).encode(errors="replace")[:127].decode(errors="ignore")


def _head_of(plugins: Plugins, source: Source, model: TracedModel) -> TracedModel | None:
    try:
        return find_head(plugins, source, model, other_repos=False)
    except InferError as error:
        log.warning("the multi-token head is not converted: %s", error)
        return None


def _with_head(model: TracedModel, head: TracedModel) -> TracedModel:
    """A converted model whose checkpoint also holds its converted head."""
    checkpoint = model.checkpoint
    tensors = {**checkpoint.tensors, **head.checkpoint.tensors}
    metadata = {**checkpoint.metadata, **_keys_for_head(model, checkpoint)}
    whole = replace(checkpoint, metadata=metadata, tensors=tensors)
    return replace(model, checkpoint=whole, config=model.architecture.config.read(whole))


def _head_apart(
    plugins: Plugins, model: TracedModel, head: TracedModel, metadata: Mapping[str, Any]
) -> tuple[TracedModel, dict[str, Any]]:
    """A head under GGUF's names, and the keys of its file. llama.cpp wants the model's tokenizer there too."""
    shared = {key: value for key, value in metadata.items() if key.startswith(("general.", "tokenizer."))}
    if head.checkpoint.convention == "gguf":
        return head, shared | _carried_over(head.checkpoint)
    head = as_gguf(plugins, head)
    return head, {**shared, **head.checkpoint.metadata, **_keys_for_head(model, head.checkpoint)}


def _keys_for_head(model: TracedModel, holder: Checkpoint) -> dict[str, Any]:
    head = model.architecture.multi_token_head
    assert head
    prefix = f"{holder.architecture}."
    return {prefix + key: value for key, value in head.gguf_keys(keys_under(holder, prefix)).items()}


def _files_of(source: Path) -> list[Path]:
    """The files that a reader may open. For a folder, these lie in it or one level below, and are no earlier output."""
    if not source.is_dir():
        return shards_of(source)
    files = (*source.glob("*"), *source.glob("*/*"))
    return [file for file in files if file.suffix.lower() not in (".gguf", ".sha256")]


def _carried_over(checkpoint: Checkpoint) -> dict[str, Any]:
    """Copy the metadata with its types, since llama.cpp refuses a number of another type than it expects."""
    kept = {key: value for key, value in checkpoint.metadata.items() if not key.startswith(_STALE)}
    return kept | {key: np.array(kept[key], kind)[()] for key, kind in checkpoint.number_types.items() if key in kept}


def _described(plugins: Plugins, source: Source, model: TracedModel) -> dict[str, Any]:
    """What a Hugging Face folder says beside its config."""
    checkpoint = model.checkpoint
    origin = parse_source(source)
    name = checkpoint.path.resolve().name if isinstance(origin, Path) else os.path.basename(origin.repo)
    sampling = to_gguf(checkpoint.generation, published_defaults(checkpoint.generation))
    tokenizer = tokenizer_keys(checkpoint, model.config.vocab, plugins.dialects.all)
    return {"general.type": "model", "general.name": name, **sampling, **tokenizer, **pooling_keys(model)}


def _plan_tower(plugins: Plugins, tower: TracedModel | None, out: Path) -> tuple[TracedModel, OutputFile] | None:
    """The vision tower keeps its precision. One that is beside the output already, under a fitting name, stays."""
    if tower is None:
        return None
    path = tower.checkpoint.path
    if tower.checkpoint.convention == "hf":
        tower = as_gguf(plugins, tower)
        metadata = {**tower.checkpoint.metadata, "general.type": "mmproj"}
    elif path.parent.resolve() == out.parent.resolve() and identity_of(path.stem) in ("", identity_of(out.stem)):
        return None
    else:
        metadata = _carried_over(tower.checkpoint)
    tensors = [encoded(tensor, tensor.format) for tensor in tower.checkpoint.tensors.values()]
    return tower, OutputFile(out.with_name(f"mmproj-{out.name}"), metadata, tensors)


def _tower_of(plugins: Plugins, source: Source, model: TracedModel, mmproj: str | None) -> TracedModel | None:
    """Find the model's vision tower. One that the user named, or that is part of the model, must be usable."""
    name = model.architecture.name
    vision = model.architecture.vision
    if vision is None:
        if mmproj is not None:
            raise UsageError(f"a {name} model takes no images here. Leave out --mmproj.")
        if model.checkpoint.metadata.get("vision_config"):
            log.warning("no vision tower is written, since a %s model takes no images here.", name)
        return None
    try:
        return trace_tower(plugins, source, model, vision, mmproj)
    except InferError as error:
        if mmproj is not None or vision.has_tower(model.checkpoint):
            raise
        is_text_only = isinstance(error, NoTower) and vision.is_optional
        if not is_text_only or model.checkpoint.metadata.get("vision_config"):
            log.warning("no vision tower is written: %s", error)
        return None


def _shards(file: OutputFile, limit: int | None) -> list[OutputFile]:
    """Split a file into shards. Only the first has the model's metadata, and so it may have no tensor."""
    if limit is None or file.size <= limit:
        return [file]

    def keys(number: int, count: int) -> dict[str, Any]:
        place = {"no": np.uint16(number), "count": np.uint16(count), "tensors.count": np.int32(len(file.tensors))}
        return {**({} if number else file.metadata), **{f"split.{key}": value for key, value in place.items()}}

    groups = _grouped(file.tensors, size_of_file(keys(0, 1), []), size_of_file(keys(1, 1), []), limit)
    return [
        OutputFile(
            file.path.with_name(shard_name(file.path.name, number + 1, len(groups))), keys(number, len(groups)), group
        )
        for number, group in enumerate(groups)
    ]


def _grouped(tensors: Iterable[StoredTensor], first: int, later: int, limit: int) -> list[list[StoredTensor]]:
    """`first` and `later` are the sizes of shards that have no tensors."""
    sizes = {tensor: size_of_file({}, [tensor]) for tensor in tensors}  # A little more than each adds.
    least = max(first, later + max(sizes.values()))
    if least > limit:
        raise UsageError(
            f"files of {format_bytes(limit)} are too small, since neither a tensor nor the metadata can be cut. "
            f"Give --split at least {least} bytes ({format_bytes(least)})."
        )
    groups: list[list[StoredTensor]] = [[]]
    used = first
    for tensor, size in sizes.items():
        if used + size > limit:
            groups.append([])
            used = later
        groups[-1].append(tensor)
        used += size
    return groups
