"""Named sets of settings: the built-in ones, and how one is read from a file."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from infer.errors import UsageError, unknown
from infer.hookspecs import hookimpl
from infer.user_files import BACKSLASHES, once_each, parse_json, read_file

__all__ = ["Preset"]

log = logging.getLogger("infer")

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
            settings = _fields([*values.items(), *(nested or {}).items()])
            if stray := sorted(settings.keys() - Settings.model_fields.keys()):
                raise unknown("key", stray[0], [*_OWN_KEYS, *Settings.model_fields])
            Settings.check("setting", settings)
            for key, words in _PATHS.items():
                if isinstance(value := settings.get(key), str) and value not in words:
                    beside = folder / _path(key, value)
                    settings[key] = str(beside) if os.path.exists(beside) else value
            bases = [str(folder / _path("extends", n)) if is_file(n) else n for n in _names("extends", extends)]
            return Preset(path.stem, description or "", settings, bases, _names("aliases", aliases))
        except UsageError as error:
            raise UsageError(f"in the preset {path}: {error}") from None


def is_file(name: str) -> bool:
    """Notepad adds `.txt` to a name."""
    return name.lower().removesuffix(".txt").endswith(SUFFIXES) or "/" in name or os.sep in name


def _parse(path: Path) -> dict[str, Any]:
    import tomllib

    if not (text := read_file(path)).strip():
        log.warning("the preset %s is empty, so it sets nothing.", path)
        return {}
    try:
        is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
        values = parse_json(text) if is_json else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        hint = f" {BACKSLASHES}" if re.search("Unescaped|hex value|Unicode scalar", str(error)) else ""
        raise UsageError(f"it is not valid TOML: {error}.{hint}") from None
    if not isinstance(values, dict):
        raise UsageError('it should be an object, such as {"kv_dtype": "q8"}.')
    return _fields(values.items())


def _fields(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Keys may be spelled as flags are."""
    return once_each((key.replace("-", "_"), value) for key, value in pairs)


def _path(key: str, text: str) -> str:
    """Both formats read `C:\\temp\\new` as a tab and a line end."""
    if re.search(r"[\b\t\n\f\r]", text):
        raise UsageError(f"{key} cannot be {text!r:.200}: a backslash was read as an escape. {BACKSLASHES}")
    return os.path.expanduser(text)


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
