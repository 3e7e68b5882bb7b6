"""What `infer quantize` and `llama-quantize` each make of a 16-bit GGUF model: size, divergence, time and memory."""

from __future__ import annotations

import resource
import tempfile
from dataclasses import dataclass
from pathlib import Path

import click

import infer
from benchmarks import command
from benchmarks.accuracy import PROSE, mean_kl, our_logits, their_logits
from benchmarks.processes import INFER, run
from benchmarks.report import report
from infer.errors import InferError

_CHECKED_TOKENS = 16
_MOST_KL_BETWEEN_ENGINES = 0.05
"""llama.cpp rounds activations to int8, so it never gives quite the logits of `exact`."""


@dataclass(frozen=True)
class Made:
    """A file that one quantiser wrote, with what that cost."""

    path: Path
    processor_s: float
    peak_bytes: int


@dataclass(frozen=True)
class Side:
    """One quantiser's result."""

    size: int
    kl: float
    processor_s: float
    peak_bytes: int


@dataclass(frozen=True)
class Result:
    """Both quantisers' results for one mix. With `searched`, ours is `--size` at the size of llama.cpp's file."""

    format: str
    has_imatrix: bool
    searched: bool
    ours: Side
    theirs: Side

    def row(self) -> dict[str, str]:
        sides = self.ours, self.theirs
        return {
            "Mix": f"`--size` of {self.format}" if self.searched else self.format,
            "Importance matrix": "yes" if self.has_imatrix else "no",
            "File, MiB": " / ".join(f"{side.size / 2**20:.1f}" for side in sides),
            "KL": " / ".join(f"{side.kl:.3g}" for side in sides),
            "Ratio": f"{self.ours.kl / self.theirs.kl:.2f}" if self.theirs.kl else "",
            "Processor seconds": " / ".join(f"{side.processor_s:.0f}" for side in sides),
            "Peak memory, MiB": " / ".join(f"{side.peak_bytes / 2**20:.0f}" for side in sides),
        }


@click.command(cls=command.Command, help=__doc__)
@click.argument("model", type=command.FILE)
@click.option("--source", help="The same model as a Hugging Face folder or a hub id, for infer to start from.")
@click.option("--format", "plain", default="Q4_K_M", help="Mixes to make without an importance matrix, with commas.")
@click.option("--calibrated", default="", help="Mixes to make with one, which each side computes for itself.")
@click.option("--searched", default="", help="Mixes whose size, with an importance matrix, to give to --size.")
@click.option("--calibration", type=command.FILE, help="The text for importance matrices. Default: llama.cpp's own.")
@click.option("--chunks", type=command.COUNT, default=4, help="Most chunks of 512 tokens of it to read.")
@command.peer
@command.peer_source
@command.text
@command.text_tokens
@command.threads
@command.json_path
def main(
    model: Path,
    source: str | None,
    plain: str,
    calibrated: str,
    searched: str,
    calibration: Path | None,
    chunks: int,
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
    lists = (plain, False, False), (calibrated, True, False), (searched, True, True)
    rows = [(name, weighted, fitted) for names, weighted, fitted in lists for name in names.split(",") if name]
    ours_from = source or model
    with tempfile.TemporaryDirectory() as folder:
        # A child's peak memory counts its parent's, so the files are made before any model is loaded.
        our_imatrix, their_imatrix = (Path(folder, f"{side}.imatrix.gguf") for side in ("our", "their"))
        if calibrated or searched:
            flags = "-f", calibration or peer_source / "CONTRIBUTING.md", "--chunks", chunks, "--threads", threads
            run(INFER, "imatrix", "-m", ours_from, "-o", our_imatrix, "--backend", "cpu", *flags)
            run(peer / "llama-imatrix", "-m", model, "-o", their_imatrix, "--no-ppl", *flags)
        their_files: dict[tuple[str, bool], Made] = {}
        our_files = []
        for number, (name, has_imatrix, is_searched) in enumerate(rows):
            ours, theirs = (Path(folder, f"{side}-{number}.gguf") for side in ("ours", "theirs"))
            if (name, has_imatrix) not in their_files:
                given = ("--imatrix", their_imatrix) if has_imatrix else ()
                their_files[name, has_imatrix] = _made(
                    theirs, peer / "llama-quantize", *given, model, theirs, name, threads
                )
            wanted = (
                ("--size", their_files[name, has_imatrix].path.stat().st_size) if is_searched else ("--format", name)
            )
            given = ("--imatrix", our_imatrix) if has_imatrix else ()
            how = "--no-kl", "--backend", "cpu", "--threads", threads
            our_files.append(_made(ours, INFER, "quantize", ours_from, ours, *wanted, *given, *how))

        ids = infer.load_tokenizer(model).encode(prose, add_special_tokens=True)[:tokens]
        exact = our_logits(model, ids, threads, "exact")

        def side(made: Made, *, is_ours: bool) -> Side:
            logits = our_logits(made.path, ids, threads, "exact")
            if is_ours:
                in_peer = their_logits(made.path, ids[:_CHECKED_TOKENS], threads, peer, peer_source)
                if not mean_kl(logits[:_CHECKED_TOKENS], in_peer) < _MOST_KL_BETWEEN_ENGINES:
                    raise InferError(f"llama.cpp reads {made.path.name} as another model than infer does.")
            return Side(made.path.stat().st_size, mean_kl(exact, logits), made.processor_s, made.peak_bytes)

        their_sides = {key: side(made, is_ours=False) for key, made in their_files.items()}
        results = [
            Result(name, has_imatrix, is_searched, side(made, is_ours=True), their_sides[name, has_imatrix])
            for (name, has_imatrix, is_searched), made in zip(rows, our_files, strict=True)
        ]
    caption = (
        f"infer / llama-quantize. KL is the mean over {len(ids)} tokens from the source's logits, in nats. "
        "llama.cpp runs each of infer's files."
    )
    report(caption, [result.row() for result in results], json_path, results=results)


def _made(path: Path, *words: object) -> Made:
    before = _processor_seconds()
    peak_bytes = run(*words).peak_bytes
    return Made(path, _processor_seconds() - before, peak_bytes)


def _processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    main()
