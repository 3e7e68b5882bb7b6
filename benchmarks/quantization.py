"""What `infer quantize` and `llama-quantize` each make of a 16-bit GGUF model: size, time, memory and divergence."""

from __future__ import annotations

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import click

import infer
from benchmarks import command
from benchmarks.accuracy import PROSE, Logits, mean_kl, our_logits, their_logits
from benchmarks.processes import INFER, run
from benchmarks.report import report


@dataclass(frozen=True)
class Side:
    """What one quantiser made, and what making it cost."""

    size: int
    seconds: float
    peak_bytes: int
    kl: float


@dataclass(frozen=True)
class Result:
    """Both quantisers' results in one format."""

    format: str
    ours: Side
    theirs: Side
    in_peer: float
    """The divergence of our file when llama.cpp runs it."""

    def row(self) -> dict[str, str]:
        sides = self.ours, self.theirs
        return {
            "Format": self.format,
            "KL": " / ".join(f"{side.kl:.4g}" for side in sides),
            "Ratio": f"{self.ours.kl / self.theirs.kl:.2f}" if self.theirs.kl else "",
            "Our file in llama.cpp": f"{self.in_peer:.4g}",
            "File, MiB": " / ".join(f"{side.size / 2**20:.1f}" for side in sides),
            "Seconds": " / ".join(f"{side.seconds:.1f}" for side in sides),
            "Peak memory, MiB": " / ".join(f"{side.peak_bytes / 2**20:.0f}" for side in sides),
        }


@click.command(cls=command.Command, help=__doc__)
@click.argument("model", type=command.FILE)
@click.option("--source", help="The same model as a Hugging Face folder or a hub id, for infer to start from.")
@click.option("--format", "formats", multiple=True, default=["Q4_0"], help="May be repeated.")
@command.peer
@command.peer_source
@command.text
@command.text_tokens
@command.threads
@command.json_path
def main(
    model: Path,
    source: str | None,
    formats: tuple[str, ...],
    peer: Path,
    peer_source: Path,
    text: Path | None,
    tokens: int,
    threads: int,
    json_path: Path | None,
) -> None:
    prose = text.read_text("utf-8", "replace") if text else PROSE
    if not prose:
        raise click.BadParameter("the file is empty.", param_hint="--text")
    ids = infer.load_tokenizer(model).encode(prose, add_special_tokens=True)[:tokens]
    results = []
    with tempfile.TemporaryDirectory() as folder:
        # A child's peak memory counts its parent's, so the files are made before any model is loaded.
        made = {}
        for format in formats:
            ours, theirs = (Path(folder, f"{side}-{format}.gguf") for side in ("ours", "theirs"))
            flags = "--format", format, "--no-kl", "--threads", threads
            made[format] = (
                (ours, *_timed(INFER, "quantize", source or model, ours, *flags)),
                (theirs, *_timed(peer / "llama-quantize", model, theirs, format, threads)),
            )
        exact = our_logits(model, ids, threads, "exact")
        for format, pair in made.items():
            sides = [_side(*each, exact, ids, threads) for each in pair]
            in_peer = mean_kl(exact, their_logits(pair[0][0], ids, threads, peer, peer_source))
            results.append(Result(format, sides[0], sides[1], in_peer))
    caption = f"infer / llama-quantize. KL is the mean over {len(ids)} tokens from the source's logits, in nats."
    report(caption, [result.row() for result in results], json_path, results=results)


def _timed(*words: object) -> tuple[float, int]:
    start = time.perf_counter()
    peak_bytes = run(*words).peak_bytes
    return time.perf_counter() - start, peak_bytes


def _side(file: Path, seconds: float, peak_bytes: int, exact: Logits, ids: list[int], threads: int) -> Side:
    return Side(file.stat().st_size, seconds, peak_bytes, mean_kl(exact, our_logits(file, ids, threads, "exact")))


if __name__ == "__main__":
    main()
