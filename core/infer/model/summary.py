"""What a client may want to know of a model before it is loaded: its sizes, and what it can do."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

from infer.checkpoints.towers import towers_for
from infer.defaults import Defaults
from infer.errors import InferError
from infer.model.loading import closing_files, tokenizer_as_set, traced_as_set
from infer.plugins import Plugins
from infer.settings import Settings
from infer.text import Tokenizer
from infer.tracing import Source, TracedModel, trace_tower

_SETTINGS = ("context", "chat_template", "lora", "mmproj")
"""The others change nothing in a summary, and some would convert the weights."""


@dataclass(frozen=True)
class ModelSummary:
    """What a model's headers and its tokenizer say. It has no paths in it."""

    arch: str
    layers: int
    width: int
    """The length of its embeddings, or else of its residual stream. It is 0 if the architecture does not say."""
    vocab: int
    context: int
    takes_images: bool
    chat_template: str = ""
    calls_tools: bool = False
    """Whether its template knows of tools. Any other model is only told of them in plain text."""
    reasons: bool = False
    fills_in: bool = False


def summarize(plugins: Plugins, source: Source, arch: str | None, given: Mapping[str, object]) -> ModelSummary:
    """Describe a model as the `given` settings would load it. No weight is read, and no device is opened."""
    settings = Settings.check("setting", {name: given[name] for name in _SETTINGS if name in given})
    with ExitStack() as files:
        traced = traced_as_set(plugins, source, arch, settings)
        files.callback(closing_files(traced.tensors))
        config = traced.config
        summary = ModelSummary(
            arch=traced.architecture.name,
            layers=config.layers,
            width=traced.graph.result.width if traced.graph.has_pooling else getattr(config, "width", 0),
            vocab=config.vocab,
            context=settings.context or config.context,
            takes_images=_has_tower(plugins, traced.found_at or source, traced, settings.mmproj),
        )
        tokenizer = tokenizer_as_set(plugins, traced, settings, Defaults())
        return _with_text_abilities(summary, tokenizer) if isinstance(tokenizer, Tokenizer) else summary


def _has_tower(plugins: Plugins, source: Source, traced: TracedModel, mmproj: str | None) -> bool:
    """A tower that is still on the hub counts by its name, so that nothing is downloaded."""
    vision = traced.architecture.vision
    if vision is None:
        return False
    with suppress(InferError):
        tower = trace_tower(plugins, traced.checkpoint.path, traced, vision, mmproj)
        closing_files(tower.tensors)()
        return True
    with suppress(InferError):
        is_on_hub = traced.checkpoint.convention == "gguf" and not os.path.exists(source)
        return is_on_hub and bool(towers_for(source, traced.checkpoint))
    return False


def _with_text_abilities(summary: ModelSummary, tokenizer: Tokenizer) -> ModelSummary:
    summary = replace(summary, fills_in=tokenizer.can_infill)
    try:
        dialects = tokenizer.dialect()
    except InferError:  # It has no chat template.
        return summary
    return replace(
        summary,
        chat_template=tokenizer.chat_template,
        calls_tools=tokenizer.dialect(has_tools=True).is_recognised or "tools" in tokenizer.chat_template,
        reasons=bool(dialects.reasoning or dialects.channels),
    )
