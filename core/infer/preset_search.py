"""Finds a preset by its name or file, and merges its settings with those of the presets that it extends."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import platformdirs

from infer.errors import InferError, UsageError
from infer.plugins import Catalog, Plugins
from infer.presets import SUFFIXES, Preset, is_file
from infer.settings import Settings


def resolve_settings(plugins: Plugins, preset: str | os.PathLike[str], given: Mapping[str, object]) -> Settings:
    """The settings of a preset, overridden by the `given` ones."""
    chosen = Settings.check("setting", given).model_dump(exclude_unset=True)
    name = str(Path(preset).absolute()) if isinstance(preset, os.PathLike) else preset
    return Settings.check("setting", {**_settings_of(plugins, name, ()), **chosen})


def config_folder() -> Path:
    return Path(os.environ.get("INFER_CONFIG_DIR") or platformdirs.user_config_dir("infer")).expanduser()


def user_folder() -> Path:
    return config_folder() / "presets"


def user_presets() -> Iterator[tuple[Path, Preset | InferError]]:
    for path in _user_files():
        try:
            yield path, Preset.read(path)
        except InferError as error:
            yield path, error


def _user_files() -> list[Path]:
    try:
        return sorted(path for path in user_folder().iterdir() if path.suffix.lower() in SUFFIXES)
    except OSError:
        return []


def _settings_of(plugins: Plugins, name: str, chain: Sequence[str]) -> dict[str, object]:
    """`chain` holds the presets that extend this one, directly or through others."""
    if not isinstance(name, str):
        raise UsageError(f"preset cannot be {name!r:.80}: it should be a name, or the path of a file.")
    in_file = is_file(name)
    try:
        preset = Preset.read(name) if in_file else _named(plugins, name)
    except UsageError as error:
        raise UsageError(f"{chain[-1]} extends {name}: {error}" if chain else str(error)) from None
    identity = os.path.realpath(os.path.expanduser(name)) if in_file else preset.name
    if identity in chain:
        cycle = " → ".join([*chain[chain.index(identity) :], identity])
        raise UsageError(f"presets extend each other in a cycle: {cycle}. Remove one of these links.")
    settings: dict[str, object] = {}
    for base in [preset.extends] if isinstance(preset.extends, str) else preset.extends:
        settings |= _settings_of(plugins, base, (*chain, identity))
    try:
        Settings.check("setting", preset.settings)
    except UsageError as error:
        raise UsageError(f"in the preset {preset.name}: {error}") from None
    return settings | dict(preset.settings)


def _named(plugins: Plugins, name: str) -> Preset:
    """A broken file in the user's folder is an error only when its own name is asked for."""
    files = [path for path in _user_files() if path.stem == name]
    if len(files) + (bool(files) and name in plugins.presets.names) > 1:
        other = files[1] if len(files) > 1 else "a plugin"
        raise InferError(f"the preset {name!r} is claimed by {files[0]} and by {other}. Rename the file.")
    if files:
        return Preset.read(files[0])
    if name in plugins.presets.names:
        return plugins.presets[name]
    known = [*plugins.presets.all, *(preset for _, preset in user_presets() if isinstance(preset, Preset))]
    aliased = sorted({preset.name for preset in known if name in preset.aliases})
    if len(aliased) > 1:
        raise InferError(f"{name!r} is an alias of both {' and '.join(aliased)}. Use one of those.")
    if aliased:
        return _named(plugins, aliased[0])
    return Catalog("preset", [("", preset) for preset in known], plugins.failures)[name]
