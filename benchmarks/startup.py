"""The time from the start of a process to its first token, beside llama.cpp's, and infer's peak memory."""

from __future__ import annotations

import json
import math
import shlex
import tempfile
from dataclasses import dataclass
from pathlib import Path

import click

from benchmarks import command
from benchmarks.processes import INFER, run
from benchmarks.report import report
from benchmarks.rounds import Spread, alternate
from benchmarks.work import Work
from infer.tensor import PAGE

_PROMPT = "The capital of France is"
_LONG_PROMPT = " ".join([_PROMPT] * 52)
"""At least a whole chunk of prefill, so that every buffer is used."""


@dataclass(frozen=True)
class Result:
    """The seconds to one model's first token, and infer's peak memory with it."""

    model: str
    warm_s: Spread
    theirs_s: Spread
    cold_s: Spread
    peak_bytes: int
    allowed_bytes: int

    def row(self) -> dict[str, str]:
        return {
            "Model": self.model,
            "infer, s": f"{self.warm_s.median:.2f}",
            "llama.cpp, s": f"{self.theirs_s.median:.2f}",
            "Ratio of times": f"{self.warm_s / self.theirs_s:.2f}",
            "infer, cold cache, s": f"{self.cold_s.median:.2f}",
            "Peak memory, MB": f"{self.peak_bytes / 1e6:.0f}",
            "Allowance, MB": f"{self.allowed_bytes / 1e6:.0f}",
        }


def allowance(model: Path, tokens: int) -> int:
    """1.2 times the file, the KV pages that so many tokens use, and 300 MB."""
    return round(1.2 * model.stat().st_size + Work.of(model).kv_bytes(math.ceil(tokens / PAGE) * PAGE) + 300e6)


def measure(model: Path, peer: Path, peer_args: str, threads: int, rounds: int) -> Result:
    common = ["-m", model, "--threads", threads]
    ours = [INFER, *common, "--backend", "cpu", "--raw", "--temperature", 0, "--ignore-eos"]
    theirs = [peer / "llama-completion", *common, "-no-cnv", "--no-display-prompt", "--temp", 0, "--ignore-eos"]

    def warm_s(**env: str) -> float:
        return run(*ours, "--max-tokens", 1, _PROMPT, env=env).first_output_s

    def theirs_s() -> float:
        return run(*theirs, "-n", 1, "-p", _PROMPT, *shlex.split(peer_args)).first_output_s

    def cold_s() -> float:
        with tempfile.TemporaryDirectory() as empty:
            return warm_s(INFER_CACHE_DIR=empty)

    alternate(1, warm_s, theirs_s)  # Fills the kernel cache and the system's file cache.
    warm, peers, cold = map(Spread.of, alternate(rounds, warm_s, theirs_s, cold_s))
    reply = run(*ours, "--max-tokens", 64, "--json", _LONG_PROMPT)
    usage = json.loads(reply.output)["usage"]
    allowed = allowance(model, usage["prompt_tokens"] + usage["completion_tokens"])
    return Result(model.stem, warm, peers, cold, reply.peak_bytes, allowed)


@click.command(cls=command.Command, help=__doc__)
@command.models
@command.peer
@command.peer_args
@command.threads
@command.rounds
@command.json_path
def main(
    models: tuple[Path, ...], peer: Path, peer_args: str, threads: int, rounds: int, json_path: Path | None
) -> None:
    results = [measure(model, peer, peer_args, threads, rounds) for model in models]
    caption = (
        f"Process start to first token, {threads} threads. Medians of {rounds} rounds, with the range of the ratio."
    )
    report(caption, [result.row() for result in results], json_path, threads=threads, results=results)


if __name__ == "__main__":
    main()
