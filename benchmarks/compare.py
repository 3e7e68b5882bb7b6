"""Prefill and decode of GGUF files beside llama.cpp's, and as a share of what the machine can do at best."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click

from benchmarks import command
from benchmarks.ceilings import Ceilings, Machine
from benchmarks.report import report
from benchmarks.rounds import Spread, alternate
from benchmarks.speed import PHASES, Speed, Trial, spread_of
from benchmarks.work import Work


@dataclass(frozen=True)
class Result:
    """Both engines' speeds on one model in one phase, in tokens per second."""

    model: str
    phase: str
    ours: Spread
    theirs: Spread
    ratio: Spread
    ceiling: float | None

    def row(self) -> dict[str, str]:
        cells = {
            "Model": self.model,
            "Phase": self.phase,
            "infer, tokens/s": f"{self.ours.median:.1f}",
            "llama.cpp, tokens/s": f"{self.theirs.median:.1f}",
            "Ratio": f"{self.ratio:.2f}",
        }
        if self.ceiling:
            cells["infer, of ceiling"] = f"{self.ours.median / self.ceiling:.0%}"
            cells["llama.cpp, of ceiling"] = f"{self.theirs.median / self.ceiling:.0%}"
        return cells


def top_speed(work: Work, trial: Trial, ceilings: Ceilings, streams: int = 1) -> Speed:
    """The speeds if prefill only multiplied by the weights, and decode only read them and the KV cache."""
    token_bytes = work.weight_bytes / streams + work.kv_bytes(trial.depth + trial.tokens // 2)
    return {"prefill": ceilings.multiply_adds_per_s / work.multiply_adds, "decode": ceilings.bytes_per_s / token_bytes}


@click.command(cls=command.Command, help=__doc__)
@command.models
@command.peer
@command.peer_args
@command.threads
@command.prompt
@command.tokens
@click.option("--depth", type=click.IntRange(min=0), default=0, help="Tokens that the cache holds beforehand.")
@click.option("--backend", default="cpu", help="infer's backend. Ceilings are measured for cpu only.")
@click.option("--device", help="One of that backend's devices.")
@click.option("--infer-args", default="", help="More arguments for `infer bench`, as one string, such as --no-repack.")
@command.rounds
@command.json_path
def main(
    models: tuple[Path, ...],
    peer: Path,
    peer_args: str,
    backend: str,
    device: str | None,
    infer_args: str,
    rounds: int,
    json_path: Path | None,
    **sizes: int,
) -> None:
    trial = Trial(**sizes)
    results = []
    ceilings = Machine(trial.threads).ceilings() if backend == "cpu" else None
    for model in models:
        top = top_speed(Work.of(model), trial, ceilings) if ceilings else {}
        sides = partial(trial.ours, model, backend, device, infer_args), partial(trial.theirs, model, peer, peer_args)
        runs = alternate(rounds, *sides)
        for phase in PHASES:
            ours, theirs = (spread_of(side, phase) for side in runs)
            results.append(Result(model.stem, phase, ours, theirs, ours / theirs, top.get(phase)))
    caption = f"{trial}, on {device or backend}. Medians of {rounds} rounds, with the range of the ratio."
    arguments = {"infer": infer_args, "llama.cpp": peer_args}
    caption += "".join(f"\n{side} ran with {extra}." for side, extra in arguments.items() if extra)
    caption += f"\nCeilings: {ceilings}." if ceilings else ""
    rows = [result.row() for result in results]
    setting = {"trial": trial, "backend": backend, "device": device, "arguments": arguments}
    report(caption, rows, json_path, **setting, ceilings=ceilings, results=results)


if __name__ == "__main__":
    main()
