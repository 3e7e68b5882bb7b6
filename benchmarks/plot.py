"""Draws the first table of PAGE, which is docs/performance.md, as an SVG file beside it. This needs matplotlib."""

from __future__ import annotations

import re
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks import command
from benchmarks.speed import PHASES

_RATIO = re.compile(r"\*\*([\d.]+)\*\* \(([\d.]+)–([\d.]+)\)")


class Bar(NamedTuple):
    model: str
    processor: str
    phase: str
    median: float
    low: float
    high: float


def bars_in(page: str) -> list[Bar]:
    """A column's heading is a processor and a phase, as in `Zen 3, decode`."""
    lines = takewhile(bool, dropwhile(lambda line: not line.startswith("|"), page.splitlines()))
    (_, *headings), _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    bars = []
    for model, *cells in rows:
        for heading, cell in zip(headings, cells, strict=True):
            if ratio := _RATIO.match(cell):
                processor, phase = heading.split(", ")
                bars.append(Bar(model, processor, phase, *map(float, ratio.groups())))
    return bars


def draw(bars: list[Bar], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    models = list(dict.fromkeys(bar.model for bar in bars))
    processors = list(dict.fromkeys(bar.processor for bar in bars))
    height = 0.75 / len(processors)
    figure = Figure(figsize=(10, 1.2 + 0.2 * len(models) * len(processors)), layout="constrained")
    for phase, axes in zip(PHASES, figure.subplots(1, 2, sharey=True), strict=True):
        for n, processor in enumerate(processors):
            shown = [bar for bar in bars if (bar.processor, bar.phase) == (processor, phase)]
            places = [models.index(bar.model) + (n - (len(processors) - 1) / 2) * height for bar in shown]
            spread = [[bar.median - bar.low for bar in shown], [bar.high - bar.median for bar in shown]]
            axes.barh(places, [bar.median for bar in shown], height, xerr=spread, label=processor)
        axes.axvline(1, color="grey", linewidth=1, linestyle="dotted")
        axes.set(title=f"{phase.capitalize()}, times the faster peer", ylim=(len(models) - 0.5, -0.5))
        axes.set_yticks(range(len(models)), models)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper", frameon=False)
    figure.supxlabel("Median and range.", size=9)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "infer"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


@click.command(cls=command.Command, help=__doc__)
@click.argument("page", type=command.FILE)
def main(page: Path) -> None:
    draw(bars_in(page.read_text("utf-8")), page.with_suffix(".svg"))


if __name__ == "__main__":
    main()
