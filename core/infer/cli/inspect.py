"""`infer inspect`."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from contextlib import closing
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import click

from infer.cli.choice import ModelChoice, model_flags
from infer.cli.flags import json_flag
from infer.cli.help import Command
from infer.cli.output import show, show_json, show_table
from infer.cli.plan import show_plan
from infer.errors import UsageError, format_bytes

if TYPE_CHECKING:
    from infer.checkpoints import StoredTensor

_SIZES = ("layers", "width", "mlp_width", "heads", "kv_heads", "head_dim", "experts", "vocab", "context")
_CONTEXTS = (512, 2048, 8192, 32768, 131072)


@click.command(cls=Command)
@click.argument("source", metavar="MODEL", required=False)
@model_flags
@click.option("--plan", is_flag=True, help="Show the kernel for each op instead, and why it was chosen.")
@click.option("--source", "stage", metavar="STAGE", help="With the plan of a stage, such as down, its kernels' code.")
@json_flag
def inspect(*, source: str | None, choice: ModelChoice, plan: bool, stage: str | None, as_json: bool) -> None:
    """Show a model's architecture, formats and memory needs.

    No weights are loaded. Memory is worked out for the device and the settings that would run the model.
    """
    if source is not None and choice.model is not None:
        raise UsageError(f"two models were given, {source} and {choice.model}. Leave out one of them.")
    choice = choice if source is None else replace(choice, model=source)
    if plan or stage is not None:
        show_plan(choice, stage, as_json=as_json)
    else:
        (show_json if as_json else _show_facts)(_survey(choice))


def _survey(choice: ModelChoice) -> dict[str, Any]:
    from infer.buffers import OutOfMemory
    from infer.model.loading import draft_of
    from infer.placement.budget import MemoryBudget, Need, layer_bytes
    from infer.placement.fitting import Fitting
    from infer.placement.one_device import compile_on
    from infer.placement.request import settings_on

    plugins, (traced, info, settings) = choice.plugins, choice.trace()
    longest = settings.context or traced.config.context
    with closing(plugins.backends[info.backend].open(info, settings_on([info], 0, settings))) as device:
        lowered, room = compile_on(plugins, device, traced.graph, settings, vetted=False), MemoryBudget.on(device)
    with closing(Fitting(plugins, traced, info, settings, draft_of(plugins, traced, settings))) as fitting:
        try:
            _, fit = fitting.choose()
            placement = {"context": fit.context, "devices": list(map(asdict, fit.portions))}
        except OutOfMemory as error:
            placement = {"error": str(error)}
    tensors = traced.checkpoint.tensors.values()
    return {
        "path": str(traced.checkpoint.path),
        "arch": traced.architecture.name,
        "parameters": sum(math.prod(tensor.shape) for tensor in tensors),
        "sizes": {name: getattr(traced.config, name) for name in _SIZES if getattr(traced.config, name, 0)},
        "formats": _formats(tensors),
        "backend": info.backend,
        "device": info.name,
        "kv_dtype": settings.kv_dtype,
        "available_bytes": room.nbytes,
        "memory": [
            {
                "context": context,
                "kv_bytes": sum(layer_bytes(lowered, context)),
                "total_bytes": need.total + need.mapped,
                "mapped_bytes": need.mapped,
            }
            for context in (*(shorter for shorter in _CONTEXTS if shorter < longest), longest)
            for need in [Need.of(lowered, context)]
        ],
        "placement": placement,
    }


def _formats(tensors: Collection[StoredTensor]) -> dict[str, dict[str, int]]:
    """The tensors and bytes of each format, from the most bytes."""
    sizes: dict[str, list[int]] = {}
    for tensor in tensors:
        sizes.setdefault(tensor.format.name, []).append(tensor.nbytes)
    ranked = sorted(sizes, key=lambda name: -sum(sizes[name]))
    return {name: {"tensors": len(sizes[name]), "bytes": sum(sizes[name])} for name in ranked}


def _show_facts(facts: Mapping[str, Any]) -> None:
    counts = {"parameters": facts["parameters"], **facts["sizes"]}
    show(facts["path"])
    show_table([("architecture", facts["arch"]), *((name, f"{count:,}") for name, count in counts.items())], indent=2)

    show("\nWeights")
    formats = [(name, use["tensors"], format_bytes(use["bytes"])) for name, use in facts["formats"].items()]
    show_table([("format", "tensors", "size"), *formats], indent=2, numbers=True)

    show(f"\nMemory on {facts['backend']}, {facts['device']}")
    rows, available = [("context", f"KV cache ({facts['kv_dtype']})", "total", "")], facts["available_bytes"]
    for need in facts["memory"]:
        held = need["total_bytes"] - need["mapped_bytes"]  # What is read in place needs no room.
        verdict = f"more than {format_bytes(available)}" if available and held > available else ""
        rows.append(
            (f"{need['context']:,}", format_bytes(need["kv_bytes"]), format_bytes(need["total_bytes"]), verdict)
        )
    show_table(rows, indent=2, numbers=True)

    if "error" in (placement := facts["placement"]):
        return show(f"\nIt does not fit: {placement['error']}")
    show(f"\nPlacement, with a context of {placement['context']:,}")
    sizes = "weight_bytes", "cache_bytes", "scratch_bytes"
    portions = [
        (each["backend"], each["holds"], *(format_bytes(each[n]) for n in sizes)) for each in placement["devices"]
    ]
    show_table([("backend", "has", "weights", "cache", "scratch"), *portions], indent=2, numbers=True, labels=2)
