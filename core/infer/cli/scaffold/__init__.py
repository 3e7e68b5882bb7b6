"""A new plugin package: whether its names are free, and its files, which are written from templates."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import itertools
import re
import shutil
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from string import Template

from infer.architecture import Architecture
from infer.errors import InferError, UsageError
from infer.plugins import Plugins

_TEMPLATES = Path(__file__).parent / "templates"
_LONGEST = 40
_PRIVATE_TYPES = 1000
"""GGUF types from here up are far beyond those of ggml and its forks."""


@dataclass(frozen=True)
class Names:
    """The names of a new plugin. `name` is that of its folder, its entry point, and the thing that it registers."""

    name: str

    def __post_init__(self) -> None:
        if len(self.name) > _LONGEST or not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*", self.name):
            raise UsageError(
                f"a plugin cannot be called {self.name!r:.100}. Give a name, not a path: up to {_LONGEST} letters and "
                "digits, starting with a letter, and perhaps with single hyphens or underscores between them."
            )

    @property
    def module(self) -> str:
        """With its prefix, it is neither a keyword nor a module of the standard library."""
        return f"infer_{_folded(self.name)}"

    @property
    def distribution(self) -> str:
        return self.module.replace("_", "-")

    def check_free(self, kind: str, plugins: Plugins) -> None:
        for what, name in _claims(kind, plugins):
            if _folded(name) == _folded(self.name):
                raise self._taken_by(what, name)
        if any(importlib.metadata.distributions(name=self.distribution)):
            raise self._taken_by("installed package", self.distribution)
        if importlib.util.find_spec(self.module):
            raise self._taken_by("module", self.module)

    def _taken_by(self, what: str, name: str) -> UsageError:
        return UsageError(f"the name {self.name!r} is taken by the {what} {name!r}. Choose another.")


def free_ggml_id(name: str, wanted: int | None, plugins: Plugins) -> int:
    """A new format's GGUF type. By default it follows from the name, so that two authors seldom get the same."""
    taken = {format.ggml_id: format.name for format in plugins.formats.all}
    if wanted is None:
        return next(n for n in itertools.count(_PRIVATE_TYPES + zlib.crc32(name.encode()) % 2**16) if n not in taken)
    if wanted in taken:
        raise UsageError(f"the GGUF type {wanted} is taken by the format {taken[wanted]!r}. Leave --ggml-id out.")
    return wanted


def render(kind: str, names: Names, **extra: object) -> dict[Path, str]:
    """Each file of the package, by its path within it."""
    values = {"kind": kind, "name": names.name, "module": names.module, "distribution": names.distribution, **extra}
    files = {}
    for template in (*(_TEMPLATES / "common").glob("*.template"), *(_TEMPLATES / kind).glob("*.template")):
        files[_place(template.stem, names)] = Template(template.read_text(encoding="utf-8")).substitute(values)
    return dict(sorted(files.items()))


def write(folder: Path, files: Mapping[Path, str]) -> None:
    """Writes all the files or none, and never into a folder that is there already."""
    try:
        folder.mkdir()
        try:
            for path, text in files.items():
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_text(text, encoding="utf-8")
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
    except FileExistsError:
        raise InferError(f"./{folder} exists already. Move it away, or choose another name.") from None
    except OSError as error:
        raise InferError(f"cannot write ./{folder}: {error.strerror}. Run this in another folder.") from None


def _place(file: str, names: Names) -> Path:
    if file.startswith("test_"):
        return Path("tests", file)
    return Path("src", names.module, file) if file.endswith(".py") else Path(file)


def _claims(kind: str, plugins: Plugins) -> Iterator[tuple[str, str]]:
    if kind == "backend":
        yield "choice of backend", "auto"
        yield from ((kind, name) for name in plugins.backends.names)
    elif kind == "format":
        yield from ((kind, name) for name in plugins.formats.names)
    elif kind == "dialect":
        yield from ((kind, name) for name in plugins.dialects.names)
    else:
        yield from ((kind, name) for name in plugins.architectures.names)
        for architecture in plugins.architectures.all:
            if isinstance(architecture, Architecture):
                yield from (("model type", name) for name in architecture.model_types)
    yield from (("plugin", name) for name in plugins.sources)


def _folded(name: str) -> str:
    return name.lower().replace("-", "_")
