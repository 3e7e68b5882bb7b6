"""The time from the start of a process to its first token, beside llama.cpp's, and infer's peak memory."""

from __future__ import annotations

import json
import math
import os
import shlex
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import click

from benchmarks import command
from benchmarks.processes import INFER, Finished, run
from benchmarks.report import report
from benchmarks.rounds import Spread, alternate
from benchmarks.work import Work
from infer.cache import cache_dir
from infer.tensor import PAGE

_PROMPT = "The capital of France is"
_LONG_PROMPT = " ".join([_PROMPT] * 52)
"""At least a whole chunk of prefill, so that every buffer is used."""
_LIBRARIES = "import click, numpy, pluggy, tokenizers; from pydantic import BaseModel, Field; print()"
"""A program that imports what infer cannot start without."""
_SLOW_ROUNDS = 3
"""The most rounds of the measurements that take seconds each."""


@dataclass(frozen=True)
class Result:
    """The seconds to one model's first token, and infer's peak memory with it."""

    model: str
    warm_s: Spread
    theirs_s: Spread
    libraries_s: Spread
    cold_s: Spread
    mapped_decode: Spread
    """The speed of decode with weights from the cache, over that with weights that have just been repacked."""
    peak_bytes: int
    allowed_bytes: int

    def row(self) -> dict[str, str]:
        return {
            "Model": self.model,
            "infer, s": f"{self.warm_s.median:.2f}",
            "llama.cpp, s": f"{self.theirs_s.median:.2f}",
            "Ratio of times": f"{self.warm_s / self.theirs_s:.2f}",
            "Python and libraries, s": f"{self.libraries_s.median:.2f}",
            "infer, cold cache, s": f"{self.cold_s.median:.2f}",
            "Decode, mapped over repacked": f"{self.mapped_decode:.2f}",
            "Peak memory, MB": f"{self.peak_bytes / 1e6:.0f}",
            "Allowance, MB": f"{self.allowed_bytes / 1e6:.0f}",
        }


def allowance(model: Path, tokens: int) -> int:
    """1.2 times the file, the KV pages that so many tokens use, and 300 MB."""
    return round(1.2 * model.stat().st_size + Work.of(model).kv_bytes(math.ceil(tokens / PAGE) * PAGE) + 300e6)


def measure(model: Path, peer: Path, peer_args: str, threads: int, rounds: int, scratch: Path) -> Result:
    common = ["-m", model, "--threads", threads]
    ours = [INFER, *common, "--backend", "cpu", "--raw", "--temperature", 0, "--ignore-eos"]
    theirs = [peer / "llama-completion", *common, "-no-cnv", "--no-display-prompt", "--temp", 0, "--ignore-eos"]
    # pip compiles the modules that it installs. A checkout has no bytecode if the environment forbids writing it.
    bytecode = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(scratch / "bytecode")}

    def infer(tokens: int, *arguments: str, **env: str) -> Finished:
        cache = {"INFER_CACHE_DIR": str(scratch / "cache"), "INFER_CACHE_LIMIT": ""}
        return run(*ours, "--max-tokens", tokens, *arguments, env=bytecode | cache | env)

    def warm_s() -> float:
        return infer(1, _PROMPT).first_output_s

    def theirs_s() -> float:
        return run(*theirs, "-n", 1, "-p", _PROMPT, *shlex.split(peer_args)).first_output_s

    def libraries_s() -> float:
        return run(sys.executable, "-c", _LIBRARIES, env=bytecode).first_output_s

    def cold_s() -> float:
        with tempfile.TemporaryDirectory(dir=scratch) as empty:
            return infer(1, _PROMPT, INFER_CACHE_DIR=empty).first_output_s

    def decode_speed(**env: str) -> float:
        return float(json.loads(infer(32, "--json", _PROMPT, **env).output)["timings"]["decode_tokens_per_s"])

    alternate(1, warm_s, theirs_s, libraries_s)  # Fills infer's cache and the system's.
    os.sync()
    warm, peers, libraries = map(Spread.of, alternate(rounds, warm_s, theirs_s, libraries_s))
    reply = infer(64, "--json", _LONG_PROMPT)
    usage = json.loads(reply.output)["usage"]
    allowed = allowance(model, usage["prompt_tokens"] + usage["completion_tokens"])
    slow_rounds = min(rounds, _SLOW_ROUNDS)
    speeds = alternate(slow_rounds, decode_speed, lambda: decode_speed(INFER_CACHE_LIMIT="0"))
    mapped, repacked = map(Spread.of, speeds)
    cold = Spread.of(cold_s() for _ in range(slow_rounds))
    return Result(model.stem, warm, peers, libraries, cold, mapped / repacked, reply.peak_bytes, allowed)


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
    cache_dir().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_dir()) as scratch:  # On the file system that users' entries are on.
        results = [measure(model, peer, peer_args, threads, rounds, Path(scratch)) for model in models]
    caption = (
        f"Process start to first token, {threads} threads. Medians of {rounds} rounds "
        f"({min(rounds, _SLOW_ROUNDS)} for the cold cache and for decode), with the range of each ratio."
    )
    report(caption, [result.row() for result in results], json_path, threads=threads, results=results)


if __name__ == "__main__":
    main()
