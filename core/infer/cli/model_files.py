"""The files that a model is read from, found without loading it."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from infer.checkpoints import Checkpoint, huggingface
from infer.checkpoints.adapters import PEFT_CONFIG, PEFT_WEIGHTS
from infer.checkpoints.mapped import files_of
from infer.cli.choice import ModelChoice
from infer.engine.options import layered, published_defaults
from infer.errors import InferError
from infer.model.loading import draft_of, traced_as_set
from infer.placement.devices import first_device
from infer.preset_search import resolve_settings
from infer.settings import Settings
from infer.tracing import TracedModel, trace_tower
from infer.user_files import file_id, refuse_overwriting

_FOLDER_PATTERNS = (
    huggingface.CONFIG,
    huggingface.GENERATION_CONFIG,
    huggingface.INDEX,
    huggingface.MODULES,
    *huggingface.EMBEDDING_FILES,
    *huggingface.PROCESSOR_FILES,
    *huggingface.TOKENIZER_FILES,
    "additional_chat_templates/*.jinja",
)


@dataclass(frozen=True)
class ModelFiles:
    """A chosen model, opened only as far as its headers. A hub id has been downloaded."""

    choice: ModelChoice
    settings: Settings
    traced: TracedModel

    @staticmethod
    def find(choice: ModelChoice, *, runs_here: bool = True) -> ModelFiles:
        """If the model `runs_here`, a backend that is missing is reported before anything is downloaded."""
        with _without_warnings(), choice.opening() as source:
            settings = resolve_settings(choice.plugins, choice.preset, choice.settings)
            if runs_here:
                first_device(choice.plugins, choice.backend, settings)
            as_stored = Settings.check("setting", {"lora": settings.lora})
            return ModelFiles(choice, settings, traced_as_set(choice.plugins, source, choice.arch, as_stored))

    def again(self) -> ModelFiles:
        """Return the same model, with its preset read and its files listed anew."""
        with _without_warnings():
            settings = resolve_settings(self.choice.plugins, self.choice.preset, self.choice.settings)
        return replace(self, settings=settings)

    @cached_property
    def defaults(self) -> dict[str, object]:
        """The generation options of the model's name, over the publisher's."""
        with _without_warnings():
            return layered(self.choice.defaults.options, published_defaults(self.traced.checkpoint.generation))

    @cached_property
    def own(self) -> dict[str, Path]:
        """The weights, config, tokenizer, templates and generation defaults, and any adapter's files, by role."""
        adapter = self.traced.adapter
        return files_by_role(self.traced.checkpoint) | (_adapter_files(adapter.path) if adapter else {})

    @cached_property
    def tower(self) -> dict[str, Path]:
        """The files of the vision tower that images would go through. There are none if images would be refused."""
        vision = self.traced.architecture.vision
        if vision is None:
            return {}
        with _without_warnings(), suppress(InferError):
            source = self.traced.found_at or self.choice.source()
            found = trace_tower(self.choice.plugins, source, self.traced, vision, self.settings.mmproj)
            return files_by_role(found.checkpoint)
        return {}

    def refuse_overwriting(self, outputs: Iterable[str | Path], images: Sequence[str]) -> None:
        """Raise if an output is a file of the model, its tower or its draft, an image, or a text that was read."""
        inputs: list[str | Path] = [*self.own.values(), *images]
        inputs += [path for path in self.traced.checkpoint.path.parent.glob("*.gguf") if "mmproj" in path.name.lower()]
        if self.settings.mmproj:
            inputs.append(self.settings.mmproj)
        if images or self.settings.mmproj:
            inputs += self.tower.values()
        with _without_warnings():
            draft = draft_of(self.choice.plugins, self.traced, self.settings)
        if draft:
            inputs += files_by_role(draft.checkpoint).values()
        for output in outputs:
            refuse_overwriting(output, inputs)


def protect_inputs(choice: ModelChoice, outputs: Sequence[str | Path], images: Sequence[str] = ()) -> None:
    """Raise if an output is one of the command's inputs. Call it once the command has read its texts."""
    if any(map(file_id, outputs)):
        ModelFiles.find(choice, runs_here=False).refuse_overwriting(outputs, images)


def files_by_role(checkpoint: Checkpoint) -> dict[str, Path]:
    """A checkpoint's files, under keys that stay the same when the model is renamed or moved."""
    root = checkpoint.path
    weights = [file.path for file in files_of(checkpoint.tensors.values())]
    files = {f"weights {number}": path for number, path in enumerate(weights)}
    if not root.is_dir():
        return {"header": root, **files}
    if (root / huggingface.CONFIG).exists() and weights:
        modules = [module["path"] for module in checkpoint.metadata.get("modules", ()) if module["path"]]
        patterns = [*_FOLDER_PATTERNS, *(f"{module}/*.json" for module in modules)]
        if not (root / "tokenizer.json").exists():
            patterns += huggingface.VOCABULARY_FILES
    else:  # Only the plugin that reads this folder knows which of its files count.
        patterns = ["[!.]*"]
    others = [path for pattern in patterns for path in root.glob(pattern) if os.path.isfile(path)]
    return files | {path.relative_to(root).as_posix(): path for path in others}


def _adapter_files(root: Path) -> dict[str, Path]:
    if not root.is_dir():
        return {"adapter": root}
    names = PEFT_CONFIG, PEFT_WEIGHTS, *huggingface.TOKENIZER_FILES, huggingface.MODULES, *huggingface.EMBEDDING_FILES
    return {f"adapter {name}": root / name for name in names if os.path.isfile(root / name)}


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Loading the model gives the same warnings, and users need each only once."""
    log = logging.getLogger("infer")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
