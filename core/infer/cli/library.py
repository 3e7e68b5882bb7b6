"""`infer pull`, `list`, `rm` and `alias`: the models on this machine."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from infer.cli.download_progress import download_progress
from infer.cli.flags import default_flags, json_flag, setting_flags
from infer.cli.help import Command
from infer.cli.output import note, show, show_json, show_table
from infer.defaults import Defaults
from infer.errors import format_bytes
from infer.library import Library, LibraryModel

if TYPE_CHECKING:
    from infer.plugins import Plugins


@click.command(cls=Command)
@click.argument("source", metavar="MODEL")
@click.option("--name", metavar="NAME", help="Also give it a short name.")
@click.pass_obj
def pull(plugins: Plugins, /, *, source: str, name: str | None) -> None:
    """Download or update a model, with its vision tower.

    MODEL is a hub id, such as org/repo or org/repo:Q4_K_M, or a short name. An interrupted download goes on.
    """
    from infer.library.short_names import ShortNames, check_name

    if name is not None:
        check_name(name)
    with download_progress() as progress:
        model = Library(plugins).pull(source, progress)
    if name is not None and name != model.name:
        ShortNames().save(name, {"model": model.name})
    if model.problem:
        note(f"warning: {model.problem}")
    show(f"{name or model.name} is on this machine: {format_bytes(model.nbytes)}.")


@click.command("list", cls=Command)
@click.option("--all", "with_unusable", is_flag=True, help="Also list what cannot run, with the reason.")
@json_flag
@click.pass_obj
def list_models(plugins: Plugins, /, *, with_unusable: bool, as_json: bool) -> None:
    """List the models on this machine."""
    models = Library(plugins).models(unusable=True)
    listed = [model for model in models if with_unusable or not model.problem]
    if as_json:
        show_json(list(map(_record, listed)))
    elif listed:
        show_table([("NAME", "SIZE", "ARCHITECTURE", "WEIGHTS", "KIND", "STORE", "MODIFIED"), *map(_row, listed)])
        for model in listed:
            if model.problem:
                show(f"\n{model.name}: {model.problem}")
    else:
        note("there are no models on this machine. Download one with `infer pull org/repo`.")
    if len(listed) < len(models):
        note(f"{len(models) - len(listed)} more cannot run. `infer list --all` says why.")


@click.command(cls=Command)
@click.argument("names", metavar="MODEL...", nargs=-1, required=True)
@click.pass_obj
def rm(plugins: Plugins, /, *, names: tuple[str, ...]) -> None:
    """Delete downloaded models, or short names.

    Other quantisations of a repository stay. So does the model that a short name stands for.
    """
    from infer.library.library import NAMES

    library = Library(plugins)
    found = {model.name: model for model in map(library.removable, names)}  # A wrong name stops all before any goes.
    for name, model in found.items():
        freed = library.remove(name)
        outcome = "The model that it stood for stays" if model.store == NAMES else f"That freed {format_bytes(freed)}"
        show(f"Removed {name}. {outcome}.")


@click.command(cls=Command)
@click.argument("name", metavar="NAME")
@click.argument("source", metavar="[MODEL]", required=False)
@click.option("--backend", metavar="NAME", help="The backend that it runs on.")
@default_flags
@setting_flags
@click.pass_obj
def alias(
    plugins: Plugins,
    /,
    *,
    name: str,
    source: str | None,
    backend: str | None,
    settings: Mapping[str, Any],
    defaults: Defaults,
) -> None:
    """Give a model a short name, with its own settings and defaults.

    MODEL is a file, a folder, a hub id or another name. If NAME exists, only what you give here changes.

    \b
      infer alias coder Qwen/Qwen3-4B-GGUF:Q4_K_M --context 16384 --no-think
    """
    from infer.library.short_names import ShortNames, check_name
    from infer.presets import with_paths_from

    check_name(name)
    if backend not in (None, "auto"):
        plugins.backends[backend]
    values: dict[str, object] = {"model": source and _checked_source(plugins, source), "backend": backend}
    values |= {"system": defaults.system, "think": defaults.think}
    given = {key: value for key, value in values.items() if value is not None}
    store = ShortNames()
    store.save(name, {**given, **defaults.options, **with_paths_from(Path.cwd(), settings)})
    if os.path.exists(name):
        note(f"warning: in this folder, `-m {name}` means the file or folder of that name.")
    show(f"Saved {name} in {store.file}.")


def _checked_source(plugins: Plugins, source: str) -> str:
    """A source that means the same in any folder. One that means nothing is refused."""
    from infer.checkpoints.sources import parse_source
    from infer.library.load_spec import model_named

    if model_named(plugins, source) is None and isinstance(parse_source(source), Path):
        return os.path.abspath(os.path.expanduser(source))
    return source


def _row(model: LibraryModel) -> tuple[str, ...]:
    facts = ("-", "-", "-") if model.problem else (model.arch, model.quantization, model.kind)
    modified = f"{model.modified.astimezone():%Y-%m-%d}" if model.nbytes else "-"
    return model.name, format_bytes(model.nbytes), *facts, model.store, modified


def _record(model: LibraryModel) -> dict[str, object]:
    return {
        "name": model.name,
        "source": model.source,
        "store": model.store,
        "size": model.nbytes,
        "modified": model.modified.isoformat(timespec="seconds"),
        "digest": model.digest,
        "arch": model.arch or None,
        "kind": None if model.problem else model.kind,
        "parameters": model.parameters or None,
        "quantization": model.quantization or None,
        "backend": model.backend,
        "settings": dict(model.settings),
        "system": model.defaults.system,
        "think": model.defaults.think,
        "options": dict(model.defaults.options),
        "problem": model.problem,
    }
