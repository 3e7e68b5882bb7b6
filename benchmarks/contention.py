"""Prefill and decode alone, and while another process keeps one core busy, for infer and for llama.cpp."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click

from benchmarks import command
from benchmarks.report import report
from benchmarks.rounds import Spread, alternate
from benchmarks.speed import PHASES, Speed, Trial, spread_of


@dataclass(frozen=True)
class Result:
    """One engine's speed in one phase, with and without a rival for a core."""

    model: str
    engine: str
    phase: str
    alone: Spread
    contended: Spread

    def row(self) -> dict[str, str]:
        return {
            "Model": self.model,
            "Engine": self.engine,
            "Phase": self.phase,
            "Alone, tokens/s": f"{self.alone.median:.1f}",
            "One core busy, tokens/s": f"{self.contended.median:.1f}",
            "Speed kept": f"{self.contended / self.alone:.0%}",
        }


def with_a_busy_core(measure: Callable[[], Speed]) -> Speed:
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(10**6))"  # It cannot outlive this process.
    with subprocess.Popen([sys.executable, "-c", spin]) as rival:
        try:
            return measure()
        finally:
            rival.kill()


@click.command(cls=command.Command, help=__doc__)
@command.models
@command.peer
@command.peer_args
@command.threads
@command.prompt
@command.tokens
@command.rounds
@command.json_path
def main(
    models: tuple[Path, ...], peer: Path, peer_args: str, rounds: int, json_path: Path | None, **sizes: int
) -> None:
    trial = Trial(**sizes)
    results = []
    for model in models:
        engines = {"infer": partial(trial.ours, model), "llama.cpp": partial(trial.theirs, model, peer, peer_args)}
        for engine, measure in engines.items():
            runs = alternate(rounds, measure, partial(with_a_busy_core, measure))
            for phase in PHASES:
                results.append(Result(model.stem, engine, phase, *(spread_of(side, phase) for side in runs)))
    caption = f"{trial}. Medians of {rounds} rounds, with the range of the speed kept."
    report(caption, [result.row() for result in results], json_path, trial=trial, results=results)


if __name__ == "__main__":
    main()
