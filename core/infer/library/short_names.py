"""The user's own names for models, in `models.toml`. People edit it too, so a change keeps all else as it was typed."""

from __future__ import annotations

import hashlib
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from infer.defaults import DEFAULT_OPTIONS, Defaults
from infer.engine.options import Options
from infer.errors import InferError, UsageError, unknown
from infer.library.library import NAMES
from infer.model_stores import LibraryModel
from infer.preset_search import config_folder
from infer.presets import folder_of, with_paths_from
from infer.settings import Settings
from infer.text.chat import EFFORTS
from infer.user_files import read_file, replacing, unique_keys, writing

_NAME = re.compile(r"\w[\w.+-]{0,99}(:\w[\w.+-]{0,99})?")
_OWN_KEYS = ("model", "description", "backend", "system", "think")
_KEYS = (*_OWN_KEYS, *Settings.model_fields, *DEFAULT_OPTIONS)
_GROUPS = ("settings", "options")
"""Tables within an entry, for those who like their keys sorted. A key means the same anywhere."""

_KeyPath = tuple[str, ...]


class ShortNames:
    """A table for each name, which says what model it stands for, and with which settings and defaults."""

    name = NAMES

    @property
    def file(self) -> Path:
        return config_folder().absolute() / "models.toml"

    def models(self) -> Iterator[LibraryModel]:
        """A faulty entry is a model with a problem, and harms no other."""
        for path, entry in _entries(self._parsed(self._text())):
            name = ".".join(path)
            try:
                yield _model_of(name, entry, folder_of(self.file))
            except UsageError as error:
                yield LibraryModel(name, "", NAMES, problem=f"in [{name}] of {self.file}: {error}")

    def save(self, name: str, values: Mapping[str, Any]) -> None:
        """Make a name, or change some of its keys. The entry is checked before anything is written."""
        import tomlkit

        with self._editing() as (document, entries):
            path = next((path for path in entries if ".".join(path).lower() == name.lower()), (name,))
            if path not in entries:
                document[name] = tomlkit.table()
            table = _at(document, path)
            for key, value in values.items():
                holder, spelling = _place_of(key, table)
                is_long = isinstance(value, str) and "\n" in value and "\r" not in value and value[0] != "\n"
                holder[spelling] = tomlkit.string(value, multiline=True) if is_long else _plain(value)
            _model_of(name, dict(_entries(tomllib.loads(document.as_string())))[path], folder_of(self.file))

    def remove(self, model: LibraryModel) -> int:
        with self._editing() as (document, entries):
            for path in entries:
                if ".".join(path) == model.name:
                    _remove_entry(document, path, entries)
        return 0

    @contextmanager
    def _editing(self) -> Iterator[tuple[Any, dict[_KeyPath, Any]]]:
        """Yield the document and its entries, and then write it. Two processes take turns."""
        import tomlkit
        from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

        with writing(self.file):
            self.file.parent.mkdir(parents=True, exist_ok=True)
        with writing(self.file), WeakFileLock(self.file.with_name(f".{self.file.name}.lock")):
            text = self._text()
            entries = dict(_entries(self._parsed(text)))
            document = tomlkit.parse(text + "\n" if text else "")
            yield document, entries
            changed = document.as_string()
            self._parsed(changed)
            with replacing(self.file) as file:
                file.write(changed.replace("\n", os.linesep).encode())

    def _text(self) -> str:
        return read_file(self.file) if self.file.exists() else ""

    def _parsed(self, text: str) -> dict[str, Any]:
        try:
            return tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            raise InferError(
                f"{self.file} is not valid TOML: {error}. Correct it. Text needs quotes, and a path with backslashes "
                "single ones."
            ) from None


def _entries(table: Mapping[str, Any], above: _KeyPath = ()) -> Iterator[tuple[_KeyPath, Any]]:
    """Each name's keys and its entry. To TOML, `[qwen2.5]` is a table in a table, and that is read as one name."""
    for key, value in table.items():
        path = (*above, key)
        if not isinstance(value, dict):
            yield path, value
            continue
        inner = {name: each for name, each in value.items() if _is_name(name, each)}
        if not inner or len(inner) < len(value):
            yield path, {name: each for name, each in value.items() if name not in inner}
        yield from _entries(inner, path)


def _is_name(key: str, value: object) -> bool:
    """Whether something within an entry is the entry of a longer name."""
    return isinstance(value, dict) and key.replace("-", "_") not in (*_KEYS, *_GROUPS)


def _model_of(name: str, entry: object, folder: Path) -> LibraryModel:
    if not _NAME.fullmatch(name):
        raise UsageError(
            f"{name!r:.120} cannot be a name. Use letters, digits and . _ - +, as in coder or coder:small."
        )
    values = _checked_keys({"model": entry} if isinstance(entry, str) else entry)
    source = values["model"].strip()
    beside = folder / os.path.expanduser(source)
    settings = with_paths_from(folder, {key: values[key] for key in Settings.model_fields if key in values})
    options = {key: values[key] for key in DEFAULT_OPTIONS if key in values}
    think = values.get("think")
    defaults = Defaults(
        values.get("system"),
        Options.check("option", options).model_dump(exclude_unset=True),
        False if think == "none" else think,
    )
    settings = Settings.check("setting", settings).model_dump(exclude_unset=True)
    return LibraryModel(
        name=name,
        source=str(beside) if os.path.exists(beside) or os.path.isabs(os.path.expanduser(source)) else source,
        store=NAMES,
        digest=hashlib.sha256(ascii((source, settings, defaults)).encode()).hexdigest(),
        backend=values.get("backend"),
        settings=settings,
        defaults=defaults,
    )


def _checked_keys(entry: object) -> dict[str, Any]:
    """An entry's keys in one table, with underscores for dashes. Those that pydantic does not check are checked."""
    if not isinstance(entry, dict) or not all(isinstance(entry.get(group, {}), dict) for group in _GROUPS):
        raise UsageError('it should be a table, with a line such as model = "org/repo:Q4_K_M".')
    tables = [entry, *(entry.get(group, {}) for group in _GROUPS)]
    pairs = (pair for table in tables for pair in table.items() if pair[0] not in _GROUPS)
    values = unique_keys((key.replace("-", "_"), value) for key, value in pairs)
    for key, value in values.items():
        if key not in _KEYS:
            raise unknown("key", key, _KEYS)
        if key == "think" and not isinstance(value, bool) and value not in EFFORTS:
            raise UsageError(
                f"think cannot be {value!r:.80}: it should be true, false, or one of {', '.join(EFFORTS)}."
            )
        if key in _OWN_KEYS and key != "think" and not isinstance(value, str):
            raise UsageError(f"{key} cannot be {value!r:.80}: it should be text in quotes.")
    if not values.get("model", "").strip():
        raise UsageError('it names no model. Add a line such as model = "org/repo:Q4_K_M".')
    return values


def _at(document: Any, path: _KeyPath) -> Any:
    """The table of an entry. One that is only `name = "model"` becomes a table where it stands."""
    import tomlkit

    parent = document
    for key in path[:-1]:
        parent = parent[key]
    if not isinstance(parent[path[-1]], Mapping):
        table = tomlkit.inline_table()
        table["model"] = parent[path[-1]].unwrap()
        parent[path[-1]] = table
    return parent[path[-1]]


def _place_of(key: str, entry: Any) -> tuple[Any, str]:
    """The table that has a key already, and how it is spelt there."""
    for table in (entry, *(entry[group] for group in _GROUPS if isinstance(entry.get(group), Mapping))):
        if key in table or key.replace("_", "-") in table:
            return table, key if key in table else key.replace("_", "-")
    return entry, key


def _plain(value: object) -> object:
    """A value in TOML's types."""
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def _remove_entry(document: Any, path: _KeyPath, entries: Mapping[_KeyPath, Any]) -> None:
    parent = document
    for key in path[:-1]:
        parent = parent[key]
    if any(len(other) > len(path) and other[: len(path)] == path for other in entries):
        for key in entries[path]:
            del parent[path[-1]][key]
    else:
        del parent[path[-1]]
