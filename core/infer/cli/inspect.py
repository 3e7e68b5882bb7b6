"""`infer inspect`: a model's sizes and memory needs, or with `--plan` its kernels."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import asdict, replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

import click

from infer.cli.choice import ModelChoice, model_flags
from infer.cli.flags import json_flag
from infer.cli.help import Command
from infer.cli.output import note, show, show_json, show_table
from infer.errors import UsageError, format_bytes, unknown

if TYPE_CHECKING:
    from infer.checkpoints import StoredTensor
    from infer.checkpoints.lora import Adapter
    from infer.tools.kernel_plan import PlanEntry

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
    choice = choice if source is None else replace(choice, model=source).resolved()
    if plan or stage is not None:
        _show_plan(choice, stage, as_json=as_json)
    else:
        (show_json if as_json else _show_facts)(_survey(choice))


def _survey(choice: ModelChoice) -> dict[str, Any]:
    from infer.buffers import OutOfMemory
    from infer.model.loading import draft_of
    from infer.placement.budget import MemoryBudget, MemoryEstimate, layer_bytes
    from infer.placement.fitting import ModelFitter
    from infer.placement.one_device import compile_on
    from infer.placement.request import settings_on

    plugins = choice.plugins
    traced, info, settings = choice.trace()
    longest = settings.context or traced.config.context
    with closing(plugins.backends[info.backend].open(info, settings_on([info], 0, settings))) as device:
        lowered = compile_on(plugins, device, traced.graph, settings, vetted=False)
        budget = MemoryBudget.on(device)
    with closing(ModelFitter(plugins, traced, info, settings, draft_of(plugins, traced, settings))) as fitting:
        try:
            _, fit = fitting.choose()
            placement = {"context": fit.context, "devices": list(map(asdict, fit.portions))}
        except OutOfMemory as error:
            placement = {"error": str(error)}
    tensors = traced.checkpoint.tensors.values()
    contexts = [*(shorter for shorter in _CONTEXTS if shorter < longest), longest]
    return {
        "path": str(traced.checkpoint.path),
        "arch": traced.architecture.name,
        **({"adapter": _adapter_facts(traced.adapter)} if traced.adapter else {}),
        "parameters": sum(math.prod(tensor.shape) for tensor in tensors),
        "sizes": {name: getattr(traced.config, name) for name in _SIZES if getattr(traced.config, name, 0)},
        "formats": dict(sorted(count_formats(tensors).items(), key=lambda item: -item[1]["bytes"])),
        "backend": info.backend,
        "device": info.name,
        "kv_dtype": settings.kv_dtype,
        "available_bytes": budget.nbytes,
        "memory": [
            {
                "context": context,
                "kv_bytes": sum(layer_bytes(lowered, context)),
                "total_bytes": need.total + need.mapped,
                "mapped_bytes": need.mapped,
            }
            for context in contexts
            for need in [MemoryEstimate.of(lowered, context)]
        ],
        "placement": placement,
    }


def _adapter_facts(adapter: Adapter) -> dict[str, Any]:
    return {
        "path": str(adapter.path),
        "updated_matrices": len(adapter.updates),
        "highest_rank": max((update.rank for update in adapter.updates.values()), default=0),
        "replaced_tensors": len(adapter.saved),
        "parameters": sum(math.prod(tensor.shape) for tensor in adapter.tensors),
    }


def count_formats(tensors: Iterable[StoredTensor]) -> dict[str, dict[str, int]]:
    """Count the tensors and the bytes of each format."""
    formats: dict[str, dict[str, int]] = {}
    for tensor in tensors:
        counts = formats.setdefault(tensor.format.name, {"tensors": 0, "bytes": 0})
        counts["tensors"] += 1
        counts["bytes"] += tensor.nbytes
    return formats


def show_formats(formats: Mapping[str, Mapping[str, int]]) -> None:
    rows = [(name, counts["tensors"], format_bytes(counts["bytes"])) for name, counts in formats.items()]
    show_table([("format", "tensors", "size"), *rows], indent=2, numbers=True)


def _show_facts(facts: Mapping[str, Any]) -> None:
    counts = {"parameters": facts["parameters"], **facts["sizes"]}
    show(facts["path"])
    show_table([("architecture", facts["arch"]), *((name, f"{count:,}") for name, count in counts.items())], indent=2)

    show("\nWeights")
    show_formats(facts["formats"])

    if "adapter" in facts:
        adapter = dict(facts["adapter"])
        show(f"\nAdapter {adapter.pop('path')}")
        show_table([(name.replace("_", " "), f"{count:,}") for name, count in adapter.items()], indent=2)

    show(f"\nMemory on {facts['backend']}, {facts['device']}")
    available = facts["available_bytes"]
    rows = [("context", f"KV cache ({facts['kv_dtype']})", "total", "")]
    for need in facts["memory"]:
        total = need["total_bytes"]
        allocated = total - need["mapped_bytes"]  # Weights that are read in place take no memory of the device.
        verdict = f"more than {format_bytes(available)}" if available and allocated > available else ""
        rows.append((f"{need['context']:,}", format_bytes(need["kv_bytes"]), format_bytes(total), verdict))
    show_table(rows, indent=2, numbers=True)

    placement = facts["placement"]
    if "error" in placement:
        return show(f"\nIt does not fit: {placement['error']}")
    show(f"\nPlacement, with a context of {placement['context']:,}")
    sizes = "weight_bytes", "cache_bytes", "scratch_bytes"
    portions = [
        (each["backend"], each["holds"], *(format_bytes(each[n]) for n in sizes)) for each in placement["devices"]
    ]
    show_table([("backend", "has", "weights", "cache", "scratch"), *portions], indent=2, numbers=True, labels=2)


def _show_plan(choice: ModelChoice, stage: str | None, *, as_json: bool) -> None:
    """Show the kernel of each op. With a `stage`, show only that stage's kernels, with their code."""
    from infer.placement.one_device import compile_on
    from infer.tools.kernel_plan import plan_of, source_of

    plugins = choice.plugins
    traced, info, settings = choice.trace()
    with closing(plugins.backends[info.backend].open(info, settings)) as device:
        lowered = compile_on(plugins, device, traced.graph, settings, vetted=True)
        entries = plan_of(lowered, device, plugins.kernels(info))
        if stage is None:
            records = list(map(_plan_record, entries))
        else:
            matching = _entries_of_stage(stage, entries, {each.role for each in lowered.partitioned.stages.values()})
            records = [_plan_record(entry) | {"source": source_of(entry, device)} for entry in matching]
    if as_json:
        return show_json(records)
    note(f"{traced.architecture.name} on {info.backend}, {info.name}")
    columns = "stages", "op", "formats", "count", "rows", "launches", "kernel", "reason"
    if stage is None:
        return show_table([columns, *([record[column] for column in columns] for record in records)])
    for record in records:
        for number, text in enumerate(record["source"], 1):
            show("// {stages}, up to {rows} rows: {kernel}, launch {0} of {launches}".format(number, **record))
            show(text)


def _entries_of_stage(pattern: str, entries: list[PlanEntry], roles: set[str]) -> list[PlanEntry]:
    def names(entry: PlanEntry) -> set[str]:
        return {*entry.stages, *(role for stage in entry.stages for role in stage.split("+"))}

    pattern = re.sub(r"^layers\.[^.]+\.", "", pattern)  # Layers share their kernels.
    found = [entry for entry in entries if any(fnmatchcase(name, pattern) for name in names(entry))]
    if found:
        return found
    if pattern in roles:
        raise UsageError(f"{pattern} is inside a fused kernel. Name the stage that --plan shows, or use --no-fuse.")
    raise unknown("stage", pattern, {name for entry in entries for name in names(entry) if "+" not in name})


def _plan_record(entry: PlanEntry) -> dict[str, Any]:
    from infer.tools.kernel_plan import formats_of

    return {
        "stages": ", ".join(entry.stages),
        "op": type(entry.site.op).__name__,
        "formats": formats_of(entry.site),
        "count": entry.count,
        "rows": entry.site.max_rows,
        "launches": len(entry.choice.launches),
        "kernel": entry.choice.candidate.name,
        "reason": entry.reason,
    }
