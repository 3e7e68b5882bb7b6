from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

import click

from infer.cli.flags import json_flag, setting_flags
from infer.cli.help import Command
from infer.cli.output import note, show, show_json, show_table
from infer.errors import UsageError, unknown
from infer.plugins import Plugins

if TYPE_CHECKING:
    from infer.conformance.suite import Cell


@click.command(cls=Command)
@click.option("--backend", "backends", multiple=True, metavar="NAME", help="A backend to check. Default: all.")
@click.option("--arch", "archs", multiple=True, metavar="NAME", help="Check only this architecture.")
@click.option("--subject", "patterns", multiple=True, metavar="PATTERN", help="Check only these, as in 'matmul/*'.")
@click.option("--markdown", is_flag=True, help="Print the result as Markdown.")
@json_flag
@setting_flags
@click.pass_obj
def matrix(
    plugins: Plugins,
    *,
    backends: Sequence[str],
    archs: Sequence[str],
    patterns: Sequence[str],
    markdown: bool,
    as_json: bool,
    settings: dict[str, object],
) -> None:
    """Check every kernel and architecture on every backend.

    Each cell is run now, on generated inputs. The exit status is 1 if one fails. The filters may be repeated.
    """
    from infer.conformance.suite import ARCHITECTURE, Suite

    if markdown and as_json:
        raise UsageError("--markdown and --json are two forms of one result. Give one of them.")
    suite = Suite(plugins, settings)
    named = [plugins.backends[name].name for name in dict.fromkeys(backends)]
    backends = named or plugins.backends.names
    patterns = [*patterns, *(ARCHITECTURE + plugins.architectures[name].name for name in archs)] or ["*"]
    for pattern in patterns:
        if not any(fnmatchcase(subject, pattern) for subject in suite.subjects):
            raise unknown("subject", pattern, suite.subjects)
    subjects = [subject for subject in suite.subjects if any(fnmatchcase(subject, each) for each in patterns)]

    cells = []
    for backend in backends:
        note(f"checking {backend}: {suite.describe(backend)}")
        cells += [suite.cell(backend, subject) for subject in subjects]
    if as_json:
        show_json([asdict(cell) for cell in cells])
    else:
        _show(cells, {backend: suite.describe(backend) for backend in backends}, markdown=markdown)
    for backend in named:
        suite.device(backend)  # One that was asked for by name must be there, or nothing of it has been checked.
    if any(cell.status == "fail" for cell in cells):
        click.get_current_context().exit(1)


def _show(cells: Sequence[Cell], devices: dict[str, str], *, markdown: bool) -> None:
    rows: dict[str, list[str]] = {}
    for cell in cells:
        rows.setdefault(cell.subject, [cell.subject]).append(cell.status)
    table = [["subject", *devices], *rows.values()]
    if markdown:
        table.insert(1, ["---"] * len(table[0]))
        show("\n".join(f"| {' | '.join(row)} |" for row in table))
    else:
        show_table(table)
    show()
    notes = [f"{backend}: {device}" for backend, device in devices.items()]
    troubled = (
        cell for cell in cells if cell.status in ("fail", "unsupported") and cell.detail != devices[cell.backend]
    )
    for line in (*notes, *(f"{cell.backend}, {cell.subject}: {cell.detail}" for cell in troubled)):
        show(f"- {line}" if markdown else line)
