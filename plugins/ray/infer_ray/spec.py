"""Describes a replica in terms that hold on any node."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from infer.serving import Defaults, ModelChoice, resolve_settings


@dataclass(frozen=True)
class ReplicaSpec:
    """All that a node needs to know to load a replica, and the CPUs and GPUs that each of its stages reserves."""

    source: str
    backend: str
    arch: str | None
    settings: Mapping[str, Any]
    """They include those of the preset, since its file is on the command's machine only."""
    stages: int
    cpus: int
    gpus: int
    defaults: Defaults = field(default_factory=Defaults)

    def describe_needs(self) -> str:
        counts = {"CPU": self.cpus, "GPU": self.gpus}
        needs = " and ".join(f"{count} {kind}{'s' * (count > 1)}" for kind, count in counts.items() if count)
        return needs if self.stages == 1 else f"{needs} for each of {self.stages} stages"


def portable_settings(choice: ModelChoice) -> dict[str, Any]:
    """The settings with the preset resolved, and with absolute paths."""
    settings = resolve_settings(choice.plugins, choice.preset, choice.settings).model_dump(exclude_unset=True)
    for name, keywords in (
        ("mmproj", (None,)),
        ("lora", (None,)),
        ("speculate", (None, "auto", "mtp", "off", "ngram")),
    ):  # These can name files.
        if settings.get(name) not in keywords:
            settings[name] = portable_source(settings[name])
    return settings


def portable_source(source: str) -> str:
    """Make a path absolute, since a node has another working folder. Anything else is a hub id, or a path there."""
    path = Path(source).expanduser()
    return str(path.absolute()) if path.exists() else source
