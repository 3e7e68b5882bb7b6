"""One run of `infer bench` or of `llama-bench`: a new process, which does the work twice and times the second."""

from __future__ import annotations

import json
import re
import shlex
import sys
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

    def ik(self, model: Path, peer: Path) -> Speed:
        """ik_llama.cpp with its repacking. It has no option for a depth, so it decodes after so long a prompt."""
        sizes = ["-n", 0, "-gp", f"{self.depth},{self.tokens}"] if self.depth else ["-n", self.tokens]
        repetitions = 1 if self.depth else 2  # A long prompt is its own warm-up.
        settings = ["-rtr", 1, "-w", 0, "-r", repetitions, "-o", "json"]
        output = run(peer / "llama-bench", "-m", model, "-t", self.threads, "-p", self.prompt, *sizes, *settings).output
        # It prints notes among its results.
        tests = map(json.loads, re.findall(r"^  \{$.*?^  \}", output, re.MULTILINE | re.DOTALL))
        return {"decode" if test["n_gen"] else "prefill": test["samples_ts"][-1] for test in tests}

    def ours_after_prompt(self, model: Path) -> Speed:
        """The speeds of a prompt from an empty cache, and of the decode that follows it."""
        sizes = self.threads, self.prompt, self.tokens
        return dict(json.loads(run(sys.executable, "-m", "benchmarks.long_prompt", model, *sizes).output))

    def _arguments(self, model: Path) -> list[object]:
        return ["-m", model, "--threads", self.threads, "-p", self.prompt, "-n", self.tokens]

    def __str__(self) -> str:
        sizes = f"Prefill of {self.prompt} and decode of {self.tokens} tokens at depth {self.depth}"
        return f"{sizes}, {self.threads} threads, f16 KV cache"


def spread_of(runs: Iterable[Speed], phase: str) -> Spread:
    return Spread.of(speed[phase] for speed in runs)
