"""Named sets of settings: the built-in ones, and how one is read from a file."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from infer.errors import UsageError, unknown
from infer.hookspecs import hookimpl

__all__ = ["Preset"]

SUFFIXES = (".toml", ".json")
_OWN_KEYS = ("description", "extends", "aliases", "settings")
_PATHS = {"mmproj": (), "speculate": ("off", "ngram")}
"""The settings that may name a file, with the words that never do."""


@dataclass(frozen=True)
class Preset:
    name: str
    description: str = ""
    settings: Mapping[str, object] = field(default_factory=dict)
    extends: Sequence[str] = ()
    """Presets to start from, by name or by file. A later one takes precedence, and `settings` over them all."""
    aliases: Sequence[str] = ()
    """Names that it once had. They still work, with a warning."""

    @staticmethod
    def read(path: str | os.PathLike[str]) -> Preset:
        """From a TOML or JSON file, whose stem is its name. Paths in it start from its folder."""
        from infer.settings import Settings

        path = Path(os.path.expanduser(path))
        folder = Path(os.path.realpath(path)).parent if os.path.islink(path) else path.parent
        try:
            values = _parse(path)
            description, extends, aliases, nested = (values.pop(key, None) for key in _OWN_KEYS)
            if not isinstance(nested, dict | None) or not isinstance(description, str | None):
                raise UsageError("settings should be a table, and description a text.")
            if misplaced := sorted((nested or {}).keys() & _OWN_KEYS):
                raise UsageError(f"{misplaced[0]} is among the settings. Move it above them.")
            settings = _once_each([*values.items(), *(nested or {}).items()])
            if stray := sorted(settings.keys() - Settings.model_fields.keys()):
                raise unknown("key", stray[0], [*_OWN_KEYS, *Settings.model_fields])
            Settings.check("setting", settings)
            for key, words in _PATHS.items():
                if isinstance(value := settings.get(key), str) and value not in words:
                    settings[key] = str(folder / value) if os.path.exists(folder / value) else value
            bases = [str(folder / os.path.expanduser(n)) if is_file(n) else n for n in _names("extends", extends)]
            return Preset(path.stem, description or "", settings, bases, _names("aliases", aliases))
        except UsageError as error:
            raise UsageError(f"in the preset {path}: {error}") from None


def is_file(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) or "/" in name or os.sep in name


def _parse(path: Path) -> dict[str, Any]:
    import json
    import tomllib

    from infer.user_files import read_file

    text = read_file(path)
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
    try:
        values = json.loads(text, object_pairs_hook=_once_each) if is_json else _once_each(tomllib.loads(text).items())
    except (ValueError, RecursionError) as error:
        raise UsageError(f"it is not valid {'JSON' if is_json else 'TOML'}: {error}.") from None
    if not isinstance(values, dict):
        raise UsageError('it should be an object, such as {"kv_dtype": "q8"}.')
    return values


def _once_each(pairs: Any) -> dict[str, Any]:
    """Keys may be spelled as flags are."""
    values: dict[str, Any] = {}
    for key, value in pairs:
        if (name := key.replace("-", "_")) in values:
            raise UsageError(f"{name} is set twice. Leave out one of them.")
        values[name] = value
    return values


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
