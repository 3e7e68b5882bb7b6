"""The user's own names for models, in `models.toml`. People edit it too, so a change keeps all else as it was typed."""

from __future__ import annotations

import hashlib
import io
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
from infer.model_stores import LibraryModel, find_among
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

        with self._locked():
            text = self._text()
            entries = dict(_entries(self._parsed(text)))
            path = next((path for path in entries if ".".join(path).lower() == name.lower()), (name,))
            if path in entries and "model" in values:
                self._refuse_circle(".".join(path), values["model"])
            document = tomlkit.parse(text + "\n" if text else "")
            if path not in entries:
                if "model" not in values:
                    raise UsageError(f"{name} is a new name. Give the model that it stands for too.")
                document.setdefault(name, tomlkit.table())
            table = _table_at(document, path)
            for key, value in values.items():
                holder, spelling = _place_of(key, table)
                holder[spelling] = _as_toml(value)
            changed = document.as_string()
            _model_of(name, dict(_entries(self._parsed(changed))).get(path), folder_of(self.file))
            self._write(changed, entries, path)

    def remove(self, model: LibraryModel) -> int:
        with self._locked():
            text = self._text()
            entries = dict(_entries(self._parsed(text)))
            for path in [path for path in entries if ".".join(path) == model.name][:1]:
                self._write(_without(text + "\n", path), entries, path)
        return 0

    def _refuse_circle(self, name: str, source: str) -> None:
        """A name that came to stand for itself would have lost its model."""
        unvisited = list(self.models())
        while model := find_among(unvisited, source):
            if model.name == name and not find_among([model], model.source):  # It may hide another store's name.
                raise UsageError(f"{name} would stand for itself. Give another model, or none to keep its present one.")
            unvisited.remove(model)
            source = model.source

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Two processes take turns, so that neither undoes the other's change."""
        from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

        with writing(self.file):
            self.file.parent.mkdir(parents=True, exist_ok=True)
            with WeakFileLock(self.file.with_name(f".{self.file.name}.lock")):
                yield

    def _write(self, text: str, before: Mapping[_KeyPath, Any], changed: _KeyPath) -> None:
        """Replace the file, unless more would differ in it than the one entry."""
        after = dict(_entries(self._parsed(text)))
        if any(ascii(after.get(path)) != ascii(entry) for path, entry in before.items() if path != changed):
            raise InferError(f"{'.'.join(changed)} cannot be changed without changing other names. Edit {self.file}.")
        with replacing(self.file) as file:
            file.write(text.replace("\n", os.linesep).encode())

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


def check_name(name: str) -> None:
    """A name has no slash, so it is never taken for a hub id."""
    if not _NAME.fullmatch(name):
        raise UsageError(
            f"{name!r:.120} cannot be a name. Use letters, digits and . _ - +, as in coder or coder:small."
        )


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
    check_name(name)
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


def _table_at(document: Any, path: _KeyPath) -> Any:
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


def _as_toml(value: object) -> object:
    """A value in TOML's types. Text of several lines is written so, unless TOML would then read it otherwise."""
    import tomlkit

    if isinstance(value, str) and "\n" in value and "\r" not in value and not value.startswith("\n"):
        return tomlkit.string(value, multiline=True)
    if isinstance(value, Mapping):
        table = tomlkit.inline_table()
        table.update({str(key): each for key, each in value.items() if each is not None})
        return table
    return list(value) if isinstance(value, tuple) else value


def _without(text: str, path: _KeyPath) -> str:
    """The text without the statements that make up one entry. Every line of comment stays, wherever it is."""
    kept = read = statement = ""
    entry = ascii(None)
    for line in io.StringIO(text):
        statement += line
        try:
            now = ascii(dict(_entries(tomllib.loads(read + statement))).get(path))
        except ValueError:  # The statement has more lines.
            continue
        if now == entry:
            kept += statement
        read += statement
        statement = ""
        entry = now
    return kept.lstrip("\n")
