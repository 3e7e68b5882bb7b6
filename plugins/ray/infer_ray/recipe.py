"""All that a node needs to know to load a replica."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from infer.cli.choice import ModelChoice
from infer.preset_search import resolve_settings


@dataclass(frozen=True)
class Recipe:
    source: str
    backend: str
    arch: str | None
    settings: Mapping[str, Any]
    """With the preset's, since its file is on this machine only."""
    stages: int
    cpus: int
    gpus: int
    """Both are for each stage."""

    @property
    def needs(self) -> str:
        each = " and ".join(f"{n} {kind}{'s' * (n > 1)}" for kind, n in (("CPU", self.cpus), ("GPU", self.gpus)) if n)
        return each if self.stages == 1 else f"{each} for each of {self.stages} stages"


def settings_of(choice: ModelChoice) -> dict[str, Any]:
    settings = resolve_settings(choice.plugins, choice.preset, choice.settings).model_dump(exclude_unset=True)
    for name, words in (("mmproj", (None,)), ("speculate", (None, "off", "ngram"))):
        if settings.get(name) not in words:
            settings[name] = anchored(settings[name])
    return settings


def anchored(source: str) -> str:
    """A node has another working folder. What is no path here is a hub id, or a path there."""
    path = Path(source).expanduser()
    return str(path.absolute()) if path.exists() else source
