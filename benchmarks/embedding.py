"""How fast 1,000 mixed sentences are embedded, beside sentence-transformers in the same run."""

from __future__ import annotations

import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import click
import numpy as np

import infer
from benchmarks import command
from benchmarks.report import report
from benchmarks.rounds import Spread, alternate

_PEER = Path(__file__).with_name("embedding_peer.py")
_SENTENCES_IN_A_TEXT = (1, 1, 1, 1, 1, 1, 2, 4)


@dataclass(frozen=True)
class Result:
    """The texts that each side embeds in a second, and how far apart their vectors are."""

    model: str
    tokens: int
    ours: Spread
    theirs: Spread
    largest_difference: float

    def row(self) -> dict[str, str]:
        return {
            "Model": self.model,
            "Tokens": f"{self.tokens:,}",
            "infer, texts/s": f"{self.ours:.0f}",
            "sentence-transformers, texts/s": f"{self.theirs:.0f}",
            "Ratio": f"{self.ours / self.theirs:.2f}",
            "Largest difference": f"{self.largest_difference:.0e}",
        }


def mixed_texts(count: int) -> list[str]:
    """Sentences of Python's language reference, in random order. Most texts have one, and some have several."""
    prose = " ".join(line for topic in topics.values() for line in topic.splitlines() if line[:1].isalpha())
    sentences = [each for each in re.split(r"(?<=\.)\s+", prose) if 3 <= len(each.split()) <= 60]
    rng = random.Random(0)
    return [" ".join(rng.sample(sentences, rng.choice(_SENTENCES_IN_A_TEXT))) for _ in range(count)]


@contextmanager
def peer_process(python: Path, job: dict[str, object]) -> Iterator[Callable[[], float]]:
    """Gives a function that has the peer embed the texts once, and returns the seconds that it took."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([python, "-P", _PEER], text=True, **pipes) as process:  # type: ignore[call-overload]

        def seconds() -> float:
            print(json.dumps(job), file=process.stdin, flush=True)
            line = process.stdout.readline()
            if not line:
                raise click.ClickException(f"{python} could not run sentence-transformers. Its error is above.")
            return float(line)

        yield seconds


def measure(source: str, python: Path, texts: list[str], threads: int, rounds: int, batch_size: int) -> Result:
    with tempfile.TemporaryDirectory() as folder, infer.load(source, "cpu", threads=threads) as model:
        saved = Path(folder) / "vectors.npy"
        job = {"model": source, "texts": texts, "threads": threads, "batch_size": batch_size, "out": str(saved)}

        def our_seconds() -> float:
            start = time.perf_counter()
            model.embed(texts, truncate=True)
            return time.perf_counter() - start

        with peer_process(python, job) as their_seconds:
            their_seconds()  # This run and the next line warm each side up.
            difference = float(np.abs(model.embed(texts, truncate=True) - np.load(saved)).max())
            ours, theirs = alternate(rounds, our_seconds, their_seconds)
        tokens = sum(len(model.tokenizer.encode(text, add_special_tokens=True)) for text in texts)
    speeds = (Spread.of(len(texts) / seconds for seconds in side) for side in (ours, theirs))
    return Result(Path(source).name, tokens, next(speeds), next(speeds), difference)


@click.command(cls=command.Command, help=__doc__)
@click.argument("models", nargs=-1, required=True)
@click.option("--peer-python", type=command.FILE, default=sys.executable, help="One that has sentence-transformers.")
@click.option("--batch-size", type=command.COUNT, default=32, help="The peer's, which is its default.")
@click.option("-n", "--texts", type=command.COUNT, default=1000, help="How many to embed.")
@command.threads
@command.rounds
@command.json_path
def main(
    *,
    models: tuple[str, ...],
    peer_python: Path,
    batch_size: int,
    texts: int,
    threads: int,
    rounds: int,
    json_path: Path | None,
) -> None:
    results = [measure(source, peer_python, mixed_texts(texts), threads, rounds, batch_size) for source in models]
    caption = f"{texts:,} texts on {threads} threads: medians of {rounds} alternating rounds, with their ranges."
    report(caption, [result.row() for result in results], json_path, results=results)


if __name__ == "__main__":
    main()
