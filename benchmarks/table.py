"""One processor's columns of the CPU table in docs/performance.md. It takes about 40 minutes on two cores.

FOLDER must hold the real models, as that page says. The shapes are written there if they are missing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import click

from benchmarks import command, streams
from benchmarks.ceilings import Machine
from benchmarks.compare import top_speed
from benchmarks.published import SHAPES
from benchmarks.report import report
from benchmarks.rounds import Spread, alternate
from benchmarks.shapes import write_shape
from benchmarks.speed import PHASES, Speed, Trial, spread_of
from benchmarks.work import Work
from infer.errors import UsageError


@dataclass(frozen=True)
class RandomModel:
    """A file of random weights in a published shape, which is written when it is first needed."""

    shape: str
    format: str = "Q4_K_M"
    layers: int | None = None

    def path(self, folder: Path) -> Path:
        name = "-".join(str(each) for each in (self.shape, self.format, self.layers) if each)
        path = folder / f"{name}.gguf".lower()
        if not path.exists():
            shape = SHAPES[self.shape]
            write_shape(path, shape.cut(self.layers or shape.layers), self.format)
        return path


@dataclass(frozen=True)
class RealModel:
    """A published model, which the user puts in the folder."""

    name: str

    def path(self, folder: Path) -> Path:
        if not (folder / self.name).exists():
            raise UsageError(f"{folder} has no {self.name}. See docs/performance.md, or leave its row out with --only.")
        return folder / self.name


@dataclass(frozen=True)
class Row:
    """A row of the table. One with several streams measures decode alone, against llama.cpp alone."""

    name: str
    model: RandomModel | RealModel
    peers_model: RandomModel | RealModel | None = None
    long_prompt: int = 0
    """With this, prefill is of so many tokens and decode follows it, against ik_llama.cpp alone."""
    streams: int = 1
    runs_on_ik: bool = True
    """If not, ik_llama.cpp lacks the architecture, and the row is against llama.cpp alone."""


_QWEN = RandomModel("qwen3-0.6b")
_STREAMS_DEPTH = 32
LLAMA = "llama.cpp"
IK = "ik_llama.cpp"
ROWS = (
    Row("SmolLM2-135M", RealModel("smollm2-q4_k_m.gguf")),
    Row("SmolLM2-135M, F16", RealModel("smollm2-f16.gguf")),
    Row("SmolLM2-135M, BF16 against F16", RealModel("smollm2"), RealModel("smollm2-f16.gguf")),
    Row("Gemma 3 270M", RealModel("gemma3-270m-q4_k_m.gguf")),
    Row("Qwen3-0.6B", _QWEN),
    *(Row(f"Qwen3-0.6B, {name}", replace(_QWEN, format=name)) for name in ("Q8_0", "IQ4_XS", "MXFP4", "IQ3_XXS")),
    Row("Qwen3-0.6B, a prompt of 4,096", _QWEN, long_prompt=4096),
    Row("Qwen3-0.6B, 8 streams", _QWEN, streams=8),
    Row("Qwen3.5-0.8B", RandomModel("qwen3.5-0.8b")),
    Row("Qwen3-8B, 8 layers", RandomModel("qwen3-8b", layers=8)),
    Row("Qwen3-30B-A3B, 4 layers", RandomModel("qwen3-30b-a3b", layers=4)),
    Row("gpt-oss-20b, 4 layers", RandomModel("gpt-oss-20b", "MXFP4_MOE", layers=4)),
    Row("GLM-4.7-Flash, 4 layers", RandomModel("glm-4.7-flash", layers=4)),
    Row("Granite 4.0 H Tiny, 10 layers", RandomModel("granite-4.0-h-tiny", layers=10), runs_on_ik=False),
    Row("Bonsai-1.7B, Q1_0", RandomModel("bonsai-1.7b", "Q1_0")),
)


@dataclass(frozen=True)
class Figure:
    """The speeds of one row in one phase, in tokens a second for each round."""

    row: str
    phase: str
    ours: Spread
    peers: Mapping[str, Spread]
    ceiling: Spread

    @property
    def ratio(self) -> Spread:
        """Our speed over the faster peer's."""
        return min((self.ours / theirs for theirs in self.peers.values()), key=lambda ratio: ratio.median)

    @property
    def share(self) -> float:
        return (self.ours / self.ceiling).median

    def cell(self) -> str:
        ratio = self.ratio
        sides = self.ours, self.peers.get(LLAMA), self.peers.get(IK)
        speeds = " / ".join(f"{s.median:.{0 if s.median >= 100 else 1}f}" if s else "–" for s in sides)
        return f"**{ratio.median:.2f}** ({ratio.low:.2f}–{ratio.high:.2f}), {self.share:.0%}<br>{speeds}"


def measure(
    row: Row, folder: Path, peers: Mapping[str, Path], machine: Machine, trial: Trial, rounds: int
) -> Iterator[Figure]:
    ours = row.model.path(folder)
    theirs = (row.peers_model or row.model).path(folder)
    work = Work.of(theirs if ours.is_dir() else ours)
    sides: dict[str, Callable[[], Speed]]
    if row.streams > 1:
        trial = replace(trial, depth=_STREAMS_DEPTH)
        sizes = trial.threads, trial.depth, trial.tokens, row.streams
        sides = {"infer": lambda: {"decode": streams.ours(ours, *sizes)}}
        sides[LLAMA] = lambda: {"decode": streams.theirs(peers[LLAMA], ours, *sizes)}
    elif row.long_prompt:
        trial = replace(trial, prompt=row.long_prompt, depth=row.long_prompt)
        sides = {"infer": partial(trial.ours_after_prompt, ours), IK: partial(trial.ik, theirs, peers[IK])}
    else:
        sides = {"infer": partial(trial.ours, ours), LLAMA: partial(trial.theirs, theirs, peers[LLAMA], "")}
        if row.runs_on_ik:
            sides[IK] = partial(trial.ik, theirs, peers[IK])
    sides["ceiling"] = lambda: top_speed(work, trial, machine.ceilings(), row.streams)
    runs = dict(zip(sides, alternate(rounds, *sides.values()), strict=True))
    for phase in PHASES if row.streams == 1 else ["decode"]:
        speeds = {name: spread_of(side, phase) for name, side in runs.items()}
        measured = {name: speeds[name] for name in peers if name in speeds}
        yield Figure(row.name, phase, speeds["infer"], measured, speeds["ceiling"])


def table(figures: Sequence[Figure]) -> list[dict[str, str]]:
    cells = {(each.row, each.phase): each.cell() for each in figures}
    names = dict.fromkeys(each.row for each in figures)
    return [{"Model": name} | {phase: cells.get((name, phase), "") for phase in PHASES} for name in names]


@click.command(cls=command.Command, help=__doc__)
@click.argument("folder", type=command.FOLDER)
@command.peer
@click.option("--ik", type=command.FOLDER, required=True, help="The folder of ik_llama.cpp's llama-bench.")
@command.threads
@command.rounds
@click.option("--only", default="", help="Only the rows whose names have this in them.")
@command.json_path
def main(folder: Path, peer: Path, ik: Path, threads: int, rounds: int, only: str, json_path: Path | None) -> None:
    rows = [row for row in ROWS if only.lower() in row.name.lower()]
    if not rows:
        raise UsageError(f"no row has {only!r} in its name. They are: {'; '.join(row.name for row in ROWS)}.")
    for model in (each for row in rows for each in (row.model, row.peers_model) if each):
        model.path(folder)
    machine = Machine(threads)
    trial = Trial(threads, prompt=256, tokens=64)
    figures: list[Figure] = []
    for row in rows:
        for figure in measure(row, folder, {LLAMA: peer, IK: ik}, machine, trial, rounds):
            click.echo(f"{row.name}, {figure.phase}: {figure.cell()}", err=True)
            figures.append(figure)
    caption = f"The ratio to the faster peer, the share of the ceiling, and tokens a second: infer / {LLAMA} / {IK}."
    caption += f" Medians of {rounds} rounds. Ceilings now: {machine.ceilings()}."
    report(caption, table(figures), json_path, threads=threads, figures=figures)


if __name__ == "__main__":
    main()
