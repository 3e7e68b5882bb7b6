"""What to load and how, once a model's name has been replaced by what it stands for."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from infer.defaults import Defaults
from infer.library.library import Library
from infer.model_stores import LibraryModel

if TYPE_CHECKING:
    from infer.checkpoints.sources import Source
    from infer.plugins import Plugins

log = logging.getLogger("infer")

_SPECULATION_WORDS = ("auto", "mtp", "off", "ngram")


@dataclass(frozen=True)
class LoadSpec:
    """A source, with the choices of whoever loads it. Those take precedence over the ones that come with a name."""

    source: Source
    backend: str = "auto"
    preset: Source = "default"
    settings: Mapping[str, object] = field(default_factory=dict)
    defaults: Defaults = field(default_factory=Defaults)

    def resolved(self, plugins: Plugins) -> LoadSpec:
        """The same, with no names left: neither the model's nor a draft model's."""
        model = model_named(plugins, self.source)
        spec = self.for_model(plugins, model) if model else self
        draft = spec.settings.get("speculate")
        if isinstance(draft, str) and draft not in _SPECULATION_WORDS:
            return replace(spec, settings={**spec.settings, "speculate": source_of(plugins, draft)})
        return spec

    def for_model(self, plugins: Plugins, model: LibraryModel) -> LoadSpec:
        """The same choices, for a model of the library."""
        from infer.preset_search import resolve_settings

        chosen = resolve_settings(plugins, self.preset, self.settings).model_dump(exclude_unset=True)
        tower = {"mmproj": model.projector} if model.projector and _takes_images(plugins, model) else {}
        for warning in model.warnings:
            log.warning("%s", warning)
        return replace(
            self,
            source=model.source,
            backend=model.backend if model.backend and self.backend == "auto" else self.backend,
            settings={**tower, **model.settings, **chosen},
            defaults=self.defaults.over(model.defaults),
        )


def _takes_images(plugins: Plugins, model: LibraryModel) -> bool:
    from infer.model.loading import closing_files
    from infer.tracing import trace

    traced = trace(plugins, model.source, None)
    closing_files(traced.tensors)()
    return traced.architecture.vision is not None


def model_named(plugins: Plugins, source: object) -> LibraryModel | None:
    """The model that a source names, unless it is an existing path or a hub id. Those always keep their meaning."""
    if not isinstance(source, str) or os.path.isabs(source) or os.path.exists(os.path.expanduser(source)):
        return None
    from infer.checkpoints.sources import parse_hub_id

    return None if parse_hub_id(source) else Library(plugins).named(source)


def source_of(plugins: Plugins, source: str) -> str:
    """The path or the hub id that a name stands for, for work on the files alone. Any other source stays as it is."""
    model = model_named(plugins, source)
    return model.source if model else source
