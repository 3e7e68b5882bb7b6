"""Total decode speed of several sequences at once, beside `llama-batched-bench`'s."""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path

import click

from benchmarks import command
from benchmarks.processes import INFER, run
from benchmarks.report import report
from benchmarks.rounds import Spread, alternate


def ours(model: Path, threads: int, prompt: int, tokens: int, streams: int) -> float:
    sizes = "--depth", prompt, "-p", 0, "-n", tokens, "--batch", streams, "-r", 1
    result = run(INFER, "bench", "-m", model, "--backend", "cpu", "--threads", threads, *sizes, "--json")
    return float(json.loads(result.output)["decode_tokens_per_s"])


def theirs(peer: Path, model: Path, threads: int, prompt: int, tokens: int, streams: int) -> float:
    """Reading the prompts is its warm-up."""
    sizes = "-npp", prompt, "-ntg", tokens, "-npl", streams, "-c", streams * (prompt + tokens)
    result = run(peer / "llama-batched-bench", "-m", model, "-t", threads, *sizes, "--output-format", "jsonl")
    return float(json.loads(result.output[result.output.index("{") :].partition("\n")[0])["speed_tg"])


@click.command(cls=command.Command, help=__doc__)
@command.models
@command.peer
@command.threads
@click.option("-p", "--prompt", type=command.COUNT, default=32, help="Tokens that each sequence starts with.")
@command.tokens
@click.option("--streams", type=command.COUNT, default=8, help="Sequences.")
@command.rounds
@command.json_path
def main(models: tuple[Path, ...], peer: Path, rounds: int, json_path: Path | None, **sizes: int) -> None:
    results = {}
    rows = []
    for model in models:
        runs = alternate(rounds, partial(ours, model, **sizes), partial(theirs, peer, model, **sizes))
        results[model.stem] = our, their = tuple(map(Spread.of, runs))
        speeds = {"infer, tokens/s": f"{our.median:.1f}", "llama.cpp, tokens/s": f"{their.median:.1f}"}
        rows.append({"Model": model.stem, **speeds, "Ratio": f"{our / their:.2f}"})
    caption = "{streams} sequences of {prompt} tokens each decode {tokens} more, on {threads} threads.".format(**sizes)
    report(f"{caption} Medians of {rounds} rounds.", rows, json_path, sizes=sizes, results=results)


if __name__ == "__main__":
    main()
