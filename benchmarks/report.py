"""Results as a Markdown table for people, and as JSON for programs."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import click


def markdown(rows: Sequence[Mapping[str, str]]) -> str:
    """Each row maps a column's heading to its cell."""
    widths = {heading: max(len(heading), *(len(row[heading]) for row in rows)) for heading in rows[0]}
    lines = [{heading: heading for heading in widths}, {heading: "-" * n for heading, n in widths.items()}, *rows]
    return "\n".join(f"| {' | '.join(line[heading].ljust(n) for heading, n in widths.items())} |" for line in lines)


def report(caption: str, rows: Sequence[Mapping[str, str]], json_path: Path | None, **data: object) -> None:
    """`data` may hold dataclasses."""
    click.echo(f"{caption}\n\n{markdown(rows)}")
    if json_path:
        json_path.write_text(json.dumps(data, indent=2, default=asdict) + "\n")
