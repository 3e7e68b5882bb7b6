"""Draws the ratios of `benchmarks.table`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import matplotlib
from matplotlib.figure import Figure as Canvas

from benchmarks.speed import PHASES

if TYPE_CHECKING:
    from benchmarks.table import Figure


def draw(figures: Sequence[Figure], path: Path) -> None:
    names = list(dict.fromkeys(figure.row for figure in figures))
    canvas = Canvas(figsize=(10, 1.2 + 0.3 * len(names)), layout="constrained")
    for phase, axes in zip(PHASES, canvas.subplots(1, 2, sharey=True), strict=True):
        for figure in (each for each in figures if each.phase == phase):
            ratio = figure.ratio
            spread = [[ratio.median - ratio.low], [ratio.high - ratio.median]]
            axes.barh(names.index(figure.row), ratio.median, 0.6, xerr=spread, color="#4c8fc7")
        axes.axvline(1, color="grey", linewidth=1, linestyle="dotted")
        axes.set(title=f"{phase.capitalize()}, times the faster peer", ylim=(len(names) - 0.5, -0.5))
        axes.set_yticks(range(len(names)), names)
        axes.spines[["top", "right"]].set_visible(False)
    canvas.supxlabel("Median and range.", size=9)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "infer"}):
        canvas.savefig(path, metadata={"Date": None, "Creator": None})
