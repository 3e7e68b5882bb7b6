"""How far infer's and llama.cpp's predictions stray from those of the same file in float32, on real text."""

from __future__ import annotations

import os
import shlex
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import click
import numpy as np
from numpy.typing import NDArray

import infer
from benchmarks import command
from benchmarks.processes import run
from benchmarks.report import report

Logits = NDArray[np.float32]

PROSE = "\n".join(topics[name] for name in ("objects", "execmodel", "exceptions", "types"))
"""From Python's language reference, which comes with Python."""


@dataclass(frozen=True)
class Result:
    """Each engine's mean KL divergence on one model."""

    model: str
    tokens: int
    ours: float
    theirs: float

    def row(self) -> dict[str, str]:
        return {
            "Model": self.model,
            "Tokens": str(self.tokens),
            "infer": f"{self.ours:.2e}",
            "llama.cpp": f"{self.theirs:.2e}",
            "Ratio": f"{self.ours / self.theirs:.2f}" if self.theirs else "",
        }


def mean_kl(exact: Logits, approximate: Logits) -> float:
    """KL(exact ‖ approximate) in nats, averaged over positions. Both are [positions, vocab]."""
    pairs = zip(map(_log_softmax, exact), map(_log_softmax, approximate), strict=True)
    return statistics.fmean(np.sum(np.exp(log_p) * (log_p - log_q)) for log_p, log_q in pairs)


def _log_softmax(logits: Logits) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))


def our_logits(model: Path, ids: list[int], threads: int, preset: str, kv_dtype: str | None = None) -> Logits:
    with infer.load(model, backend="cpu", preset=preset, threads=threads, kv_dtype=kv_dtype) as loaded:
        return loaded.logits(ids)


def their_logits(model: Path, ids: list[int], threads: int, peer: Path, source: Path) -> Logits:
    with tempfile.TemporaryDirectory() as folder:
        program, tokens, logits = (Path(folder, name) for name in ("peer_logits", "tokens", "logits"))
        flags = [f"-I{source}/include", f"-I{source}/ggml/include", f"-L{peer}", f"-Wl,-rpath,{peer}", "-lllama"]
        run(
            *shlex.split(os.environ.get("CC") or "cc"), Path(__file__).with_name("peer_logits.c"), *flags, "-o", program
        )
        np.array(ids, np.int32).tofile(tokens)
        run(program, model, threads, tokens, logits)
        return np.fromfile(logits, np.float32).reshape(len(ids), -1)


@click.command(cls=command.Command, help=__doc__)
@command.models
@command.peer
@command.peer_source
@command.text
@command.text_tokens
@command.threads
@command.json_path
def main(
    models: tuple[Path, ...],
    peer: Path,
    peer_source: Path,
    text: Path | None,
    tokens: int,
    threads: int,
    json_path: Path | None,
) -> None:
    prose = text.read_text("utf-8", "replace") if text else PROSE
    results = []
    if not prose:
        raise click.BadParameter("the file is empty.", param_hint="--text")
    for model in models:
        ids = infer.load_tokenizer(model).encode(prose, add_special_tokens=True)[:tokens]
        exact = our_logits(model, ids, threads, "exact")
        ours = mean_kl(exact, our_logits(model, ids, threads, "default"))
        theirs = mean_kl(exact, their_logits(model, ids, threads, peer, peer_source))
        results.append(Result(model.stem, len(ids), ours, theirs))
    caption = "Mean KL divergence from the logits of the `exact` preset, in nats. Less is better."
    report(caption, [result.row() for result in results], json_path, results=results)


if __name__ == "__main__":
    main()
