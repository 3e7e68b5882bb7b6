"""Load time and memory with ten times the layers, and prefill's memory with ten times the prompt, on the CPU."""

from __future__ import annotations

import json
import statistics
from pathlib import Path

import click

from benchmarks import command
from benchmarks.processes import INFER, run
from benchmarks.published import SHAPES
from benchmarks.report import report
from benchmarks.table import RandomModel
from benchmarks.work import Work


def measure(model: Path, prompt: int, rounds: int) -> dict[str, str]:
    sizes = "-p", prompt, "-n", 0, "-r", 1, "--context", prompt + 1
    _warm_up, *runs = (
        run(INFER, "bench", "-m", model, "--backend", "cpu", *sizes, "--json") for _ in range(1 + rounds)
    )
    file = model.stat().st_size
    cache = Work.of(model).kv_bytes(prompt)
    peak = max(each.peak_bytes for each in runs)
    return {
        "File, MB": f"{file / 1e6:.0f}",
        "Prompt": str(prompt),
        "Load, s": f"{statistics.median(json.loads(each.output)['load_s'] for each in runs):.2f}",
        "Peak, MB": f"{peak / 1e6:.0f}",
        "Less the file and the KV cache": f"{(peak - file - cache) / 1e6:.0f}",
    }


@click.command(cls=command.Command, help=__doc__)
@click.argument("folder", type=command.FOLDER)
@click.option("--shape", type=click.Choice(list(SHAPES)), default="qwen3-0.6b", help="It is written to the folder.")
@command.prompt
@command.rounds
def main(folder: Path, shape: str, prompt: int, rounds: int) -> None:
    usual = RandomModel(shape).path(folder)
    deep = RandomModel(shape, layers=10 * SHAPES[shape].layers).path(folder)
    rows = [measure(*case, rounds) for case in ((usual, prompt), (deep, prompt), (usual, 10 * prompt))]
    report(f"The {shape} shape in Q4_K_M. Medians of {rounds} runs.", rows, None)


if __name__ == "__main__":
    main()
