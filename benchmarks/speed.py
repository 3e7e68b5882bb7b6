"""One run of `infer bench` or of `llama-bench`: a new process, which does the work twice and times the second."""

from __future__ import annotations

import json
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.processes import INFER, run
from benchmarks.rounds import Spread
from infer.errors import InferError

PHASES = ("prefill", "decode")

Speed = dict[str, float]
"""Tokens per second in each phase."""


@dataclass(frozen=True)
class Trial:
    """The sizes of a run, which infer and llama.cpp are both given."""

    threads: int
    prompt: int
    tokens: int
    depth: int = 0

    def ours(self, model: Path, backend: str = "cpu", device: str | None = None, extra: str = "") -> Speed:
        settings = ["--depth", self.depth, "--kv-dtype", "f16", "--backend", backend, "-r", 1, *shlex.split(extra)]
        settings += ["--device", device] if device else []
        timings = json.loads(run(INFER, "bench", *self._arguments(model), *settings, "--json").output)
        return {phase: timings[f"{phase}_tokens_per_s"] for phase in PHASES}

    def theirs(self, model: Path, peer: Path, extra: str) -> Speed:
        # Its own warm-up decodes a single token, so a whole first repetition serves instead.
        settings = ["-d", self.depth, "-ctk", "f16", "-ctv", "f16", "--no-warmup", "-r", 2, *shlex.split(extra)]
        tests = json.loads(run(peer / "llama-bench", *self._arguments(model), *settings, "-o", "json").output)
        if len(tests) != len(PHASES):  # An option given twice adds tests, and does not replace the first.
            raise InferError(f"llama-bench ran {len(tests)} tests, not two. Repeat no option in --peer-args.")
        return {"prefill" if test["n_prompt"] else "decode": test["samples_ts"][-1] for test in tests}

    def _arguments(self, model: Path) -> list[object]:
        return ["-m", model, "--threads", self.threads, "-p", self.prompt, "-n", self.tokens]

    def __str__(self) -> str:
        sizes = f"Prefill of {self.prompt} and decode of {self.tokens} tokens at depth {self.depth}"
        return f"{sizes}, {self.threads} threads, f16 KV cache"


def spread_of(runs: Iterable[Speed], phase: str) -> Spread:
    return Spread.of(speed[phase] for speed in runs)
