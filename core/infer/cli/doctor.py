from __future__ import annotations

import platform
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click

from infer.cli.help import Command
from infer.cli.output import show, show_table
from infer.errors import InferError, format_bytes
from infer.plugins import Catalog, Plugins

if TYPE_CHECKING:
    from infer.backend import Backend


@click.command(cls=Command)
@click.option("--clear-cache", is_flag=True, help="Empty the cache instead. Tuning results stay.")
@click.pass_obj
def doctor(plugins: Plugins, clear_cache: bool) -> None:
    """List plugins, backends and devices, and why any is missing."""
    from importlib.metadata import version

    from infer.cache import cache_dir
    from infer.cache_size import clear
    from infer.hookspecs import API_VERSION
    from infer.preset_search import user_folder, user_presets

    if clear_cache:
        show(f"Removed {format_bytes(clear())} from {cache_dir()}.")
        return
    ours = f"infer {version('infer-framework')} (plugin API {API_VERSION})"
    show(f"{ours}, Python {platform.python_version()}, {platform.platform()}")
    show("\nBackends")
    for backend in plugins.backends.all:
        _show_backend(plugins, backend)
    architectures = [(each.name, each.default_model or "-") for each in plugins.architectures.all]
    _section("Architectures, and their default models", architectures)
    _section("Formats", [(" ".join(plugins.formats.names),)])
    _section("Weight transforms", [(" ".join(plugins.transforms.names) or "none",)])
    _section("Checkpoint readers", [(" ".join(plugins.readers.names),)])
    _section("Dialects", [(" ".join(plugins.dialects.names) or "none",)])
    _section("Logits processors", [(" ".join(plugins.logits_processors.names) or "none",)])
    _section("Graph passes", [(" ".join(plugins.graph_passes.names) or "none",)])
    _section("Presets", [(each.name, each.description) for each in plugins.presets.all])
    own = [(path.name, each if isinstance(each, InferError) else each.description) for path, each in user_presets()]
    _section(f"Your presets, in {user_folder()}", own or [("none",)])
    _section("Commands", [(" ".join(plugins.commands.names),)])
    _section("Clusters", [(each.name, each.lack() or "ready") for each in plugins.clusters.all] or [("none",)])
    _section("Cache", [(cache_dir(),), (_cache_usage(),)])

    # Last, because a hook's failure is known only once it has been called.
    states = {name: f"failed: {why}" for name, why in plugins.failures.items()}
    _section("Plugins", [(name, source, states.get(name, "ok")) for name, source in plugins.sources.items()])
    catalogs = [each for each in vars(plugins).values() if isinstance(each, Catalog)]  # Those that were used above.
    disputes = [(dispute,) for catalog in catalogs for dispute in _disputes(catalog)]
    if disputes:
        _section("Names claimed twice", disputes)


def _show_backend(plugins: Plugins, backend: Backend) -> None:
    try:
        devices = backend.devices()
    except Exception as error:
        reason = str(error) if isinstance(error, InferError) else f"{type(error).__name__}: {error}"
        show(f"  {backend.name}: no device: {reason}")
        return
    rows = [("device", "name", "kind", "memory", "kernels", "features")]
    for device in devices:
        memory = "-" if device.memory is None else format_bytes(device.memory)
        features = " ".join(sorted(device.features)) or "-"
        rows.append((device.id, device.name, device.kind, memory, str(len(plugins.kernels(device))), features))
    show(f"  {backend.name}")
    show_table(rows, indent=4)
    for name, reason in getattr(backend, "unusable_devices", dict)().items():
        show(f"    {name} cannot be used: {reason}")


def _cache_usage() -> str:
    from infer.cache_size import LIMITED_SECTIONS, entries, size_limit

    held = entries()
    limited = sum(entry.nbytes for entry in held if entry.folder.parent.name in LIMITED_SECTIONS)
    others = sum(entry.nbytes for entry in held) - limited
    try:
        limit = f"at most {format_bytes(size_limit())}"
    except InferError as error:
        limit = str(error)
    return f"{format_bytes(limited)} of weights, tokenizers and plans ({limit}), and {format_bytes(others)} of kernels"


def _disputes(catalog: Catalog[Any]) -> Iterator[InferError]:
    for name in catalog.names:
        try:
            catalog[name]
        except InferError as error:
            yield error


def _section(heading: str, rows: Sequence[Sequence[object]]) -> None:
    show(f"\n{heading}")
    show_table(rows, indent=2)
