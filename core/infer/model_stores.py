"""A model of the library as plain data, and what a store of models must do."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from infer.defaults import Defaults
from infer.errors import InferError

_NEVER = datetime.fromtimestamp(0, UTC)


@dataclass(frozen=True)
class LibraryModel:
    """A model on this machine, under one name. A store sets the fields up to `problem`, and the library the rest."""

    name: str
    source: str
    """The absolute path that `infer.load` opens. A store may instead give a hub id, or another model's name."""
    store: str
    nbytes: int = 0
    modified: datetime = _NEVER
    digest: str = ""
    """64 hexadecimal digits, which change when the model's files or its defaults do."""
    aliases: tuple[str, ...] = ()
    backend: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    defaults: Defaults = field(default_factory=Defaults)
    projector: str | None = None
    """The path of a vision tower that goes with it. It is used if the model's architecture takes images."""
    warnings: tuple[str, ...] = ()
    """What to tell whoever loads it."""
    problem: str | None = None
    """Why it cannot run as it is, worded as an error."""

    arch: str = ""
    kind: Literal["text", "embedding", "reranker"] = "text"
    parameters: int = 0
    quantization: str = ""
    format: str = ""
    """`gguf` or `safetensors`."""


class ModelStore(Protocol):
    """A place where models lie, such as the folder of another program."""

    @property
    def name(self) -> str: ...

    def models(self) -> Iterable[LibraryModel]:
        """What is there now. This is asked often, so it should read no weights and use no network."""

    def remove(self, model: LibraryModel) -> int:
        """Delete one of its models and return the bytes freed, or raise an `InferError` that says how else to."""


class PullProgress(NamedTuple):
    """How many bytes of one file have been downloaded, with those that an earlier attempt left."""

    file: str
    digest: str
    completed: int
    total: int


class UnknownModel(InferError):
    """No model of the library has some name."""

    @classmethod
    def of(cls, name: str, models: Iterable[LibraryModel]) -> UnknownModel:
        close = difflib.get_close_matches(name[:200], [model.name for model in models], n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        return cls(f"no model on this machine is named {name!r:.200}.{hint} See `infer list`.")


M = TypeVar("M", bound=LibraryModel)


def find_among(models: Iterable[M], name: str) -> M | None:
    """The model with a name. Failing that, letter case and a final `:latest` are ignored, and then aliases count."""
    listed = list(models)
    plain = _plain(name)
    matches = (
        [model for model in listed if model.name == name]
        or [model for model in listed if _plain(model.name) == plain]
        or [model for model in listed if plain in map(_plain, model.aliases)]
    )
    return next(iter(matches), None)


def _plain(name: str) -> str:
    return name.lower().removesuffix(":latest")
