"""The speed of one weight format on the CPU as a share of another's, such as a plugin's beside a built-in one."""

from __future__ import annotations

import tempfile
from functools import partial
from pathlib import Path

import click

from benchmarks import command
from benchmarks.published import SHAPES
from benchmarks.report import report
from benchmarks.rounds import alternate
from benchmarks.shapes import write_shape
from benchmarks.speed import PHASES, Trial, spread_of
from infer.plugins import Plugins


@click.command(cls=command.Command, help=__doc__)
@click.argument("format")
@click.argument("baseline")
@click.option("--shape", type=click.Choice(list(SHAPES)), default="qwen3-0.6b", help="Of the two random models.")
@command.threads
@command.prompt
@command.tokens
@command.rounds
@command.json_path
def main(
    format: str, baseline: str, shape: str, threads: int, prompt: int, tokens: int, rounds: int, json_path: Path | None
) -> None:
    trial = Trial(threads, prompt, tokens)
    formats = [Plugins().formats[name] for name in (format, baseline)]
    with tempfile.TemporaryDirectory() as folder:
        models = [Path(folder, f"{side}.gguf") for side in ("format", "baseline")]
        for model, each in zip(models, formats, strict=True):
            write_shape(model, SHAPES[shape], each.name)
        runs = alternate(rounds, *(partial(trial.ours, model) for model in models))

    rows = []
    for phase in PHASES:
        first, second = (spread_of(side, phase) for side in runs)
        speeds = {"Format": f"{first:.1f}", "Baseline": f"{second:.1f}", "Ratio": f"{first / second:.2f}"}
        rows.append({"Phase": phase, **speeds})
    sides = " against ".join(f"{each.name} ({each.bits_per_weight:.2f} bits)" for each in formats)
    report(f"{sides} on {shape}, in tokens per second. {trial}.", rows, json_path, runs=runs)


if __name__ == "__main__":
    main()
