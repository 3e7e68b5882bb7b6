"""`infer inspect --plan`."""

from __future__ import annotations

import re
from contextlib import closing
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from infer.cli.choice import ModelChoice
from infer.cli.output import note, show, show_json, show_table
from infer.errors import UsageError, unknown

if TYPE_CHECKING:
    from infer.tools.kernel_plan import Entry


def show_plan(choice: ModelChoice, stage: str | None, *, as_json: bool) -> None:
    """With a `stage`, only its part of the plan, and its kernels' code."""
    from infer.placement.one_device import compile_on
    from infer.tools.kernel_plan import plan_of, source_of

    plugins, (traced, info, settings) = choice.plugins, choice.trace()
    with closing(plugins.backends[info.backend].open(info, settings)) as device:
        lowered = compile_on(plugins, device, traced.graph, settings, vetted=True)
        entries = plan_of(lowered, device, plugins.kernels(info))
        if stage is None:
            records = list(map(_record, entries))
        else:
            making = _making(stage, entries, {each.role for each in lowered.partitioned.stages.values()})
            records = [_record(entry) | {"source": source_of(entry, device)} for entry in making]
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


def _making(pattern: str, entries: list[Entry], roles: set[str]) -> list[Entry]:
    def names(entry: Entry) -> set[str]:
        return {*entry.stages, *(role for stage in entry.stages for role in stage.split("+"))}

    pattern = re.sub(r"^layers\.[^.]+\.", "", pattern)  # Layers share their kernels.
    if found := [entry for entry in entries if any(fnmatchcase(name, pattern) for name in names(entry))]:
        return found
    if pattern in roles:
        raise UsageError(f"{pattern} is inside a fused kernel. Name the stage that --plan shows, or use --no-fuse.")
    raise unknown("stage", pattern, {name for entry in entries for name in names(entry) if "+" not in name})


def _record(entry: Entry) -> dict[str, Any]:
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
