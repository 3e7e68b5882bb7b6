"""Named sets of settings: the built-in ones, and how one is read from a file."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from infer.errors import UsageError, unknown
from infer.hookspecs import hookimpl
from infer.user_files import parse_json, read_file, unique_keys

__all__ = ["Preset"]

SUFFIXES = (".toml", ".json")
_OWN_KEYS = ("description", "extends", "aliases", "settings")
_PATH_SETTINGS = {"mmproj": (), "lora": (), "chat_template": (), "speculate": ("auto", "mtp", "off", "ngram")}
"""The settings that may name a file, with the words that never do."""


@dataclass(frozen=True)
class Preset:
    """A named set of settings, which comes from a plugin or from a user's TOML or JSON file."""

    name: str
    description: str = ""
    settings: Mapping[str, object] = field(default_factory=dict)
    extends: Sequence[str] = ()
    """Presets to start from, by name or by file. A later one takes precedence, and `settings` over them all."""
    aliases: Sequence[str] = ()
    """Other names for it."""

    @staticmethod
    def read(path: str | os.PathLike[str]) -> Preset:
        """Read a preset that is named after its file. Relative paths in it start from the file's folder."""
        path = Path(os.path.expanduser(path))
        try:
            return _preset_from(_parse(path), path)
        except UsageError as error:
            raise UsageError(f"in the preset {path}: {error}") from None


def is_file(name: str) -> bool:
    """Whether a preset is given by its path rather than by its name."""
    return name.lower().endswith(SUFFIXES) or "/" in name or os.sep in name


def folder_of(file: Path) -> Path:
    """The folder from which the relative paths in a user's file start."""
    return Path(os.path.realpath(file)).parent if os.path.islink(file) else file.parent


def with_paths_from(folder: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, in which each one that names a file in the folder has that file's path."""
    located = dict(settings)
    for key, keywords in _PATH_SETTINGS.items():
        value = settings.get(key)
        if isinstance(value, str) and value not in keywords:
            beside = folder / os.path.expanduser(value)
            located[key] = str(beside) if os.path.exists(beside) else value
    return located


def _parse(path: Path) -> dict[str, Any]:
    import tomllib

    text = read_file(path)
    try:
        values = parse_json(text or "{}") if path.suffix.lower() == ".json" else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"it is not valid TOML: {error}.") from None
    if not isinstance(values, dict):
        raise UsageError('it should be an object, such as {"kv_dtype": "q8"}.')
    return values


def _preset_from(values: dict[str, Any], path: Path) -> Preset:
    from infer.settings import Settings

    description, extends, aliases, table = (values.pop(key, None) for key in _OWN_KEYS)
    if not isinstance(table, dict | None) or not isinstance(description, str | None):
        raise UsageError("settings should be a table, and description a text.")
    pairs = [*values.items(), *(table or {}).items()]
    settings = unique_keys((key.replace("-", "_"), value) for key, value in pairs)
    for key in settings:
        if key in _OWN_KEYS:
            raise UsageError(f"{key} is among the settings. Move it above them.")
        if key not in Settings.model_fields:
            raise unknown("key", key, [*_OWN_KEYS, *Settings.model_fields])
    folder = folder_of(path)
    settings = with_paths_from(folder, settings)
    Settings.check("setting", settings)
    bases = [str(folder / os.path.expanduser(name)) if is_file(name) else name for name in _names("extends", extends)]
    return Preset(path.stem, description or "", settings, bases, _names("aliases", aliases))


def _names(key: str, value: object) -> list[str]:
    names = [] if value is None else [value] if isinstance(value, str) else value
    if not isinstance(names, list) or not all(isinstance(name, str) and name for name in names):
        raise UsageError(f"{key} cannot be {value!r:.200}: it should be a name, or a list of names.")
    return names


@hookimpl
def infer_presets() -> list[Preset]:
    return [
        Preset("default", "int8 activations for quantised weights, and an f16 KV cache"),
        Preset("exact", "float32 throughout", {"activations": "f32", "kv_dtype": "f32"}),
        Preset("deterministic", "as default, with logits that never depend on the batch", {"deterministic": True}),
        Preset("strict", "as default, but a missing device feature is an error", {"missing_feature": "fail"}),
    ]
