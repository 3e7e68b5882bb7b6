"""Conformance and speed on every backend that has a device here, as one Markdown report. It needs no network."""

from __future__ import annotations

import json
import platform
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

import infer
from benchmarks import command
from benchmarks.processes import INFER
from benchmarks.published import SHAPES
from benchmarks.report import markdown
from benchmarks.shapes import write_shape
from infer.backend import DeviceInfo
from infer.conformance.suite import Suite
from infer.plugins import Plugins
from infer.tools.bench import measure

SMALL = [("qwen3-0.6b", "Q4_K_M"), ("qwen3-0.6b", "Q8_0")]
LARGE = ("llama3.1-8b", "Q4_K_M")
LARGE_NEEDS = 8 << 30


def conformance(backend: str) -> tuple[str, list[str]]:
    """A summary, and the cells that did not pass. It runs apart, so that a driver which crashes ends only this."""
    done = subprocess.run([INFER, "matrix", "--backend", backend, "--json"], capture_output=True, text=True)
    if not done.stdout.startswith("["):
        return "crashed", [f"{backend}: exit status {done.returncode}: {done.stderr.strip()[-500:]}"]
    cells = json.loads(done.stdout)
    troubles = [f"{backend}, {cell['subject']}: {cell['detail']}" for cell in cells if cell["status"] != "pass"]
    return f"{len(cells) - len(troubles)} of {len(cells)} pass", troubles


def host_ms(model: infer.Model, steps: int = 16) -> float:
    """The median time that a decode step takes to write its tables and submit its launches."""
    program = model._engine.local
    run = program.run
    times = []

    def timed(**tables: object) -> None:
        started = time.thread_time()
        run(**tables)  # type: ignore[arg-type]
        times.append(time.thread_time() - started)

    program.run = timed  # type: ignore[method-assign]
    measure(model._batcher, None, prompt=0, tokens=steps)
    del program.run
    return 1000 * statistics.median(times)


def speeds(device: DeviceInfo, folder: Path, rounds: int) -> Iterator[dict[str, str]]:
    """A software driver gets four layers and few tokens, or it would take hours."""
    slow = device.kind == "software"
    prompt, tokens = (64, 8) if slow else (512, 64)
    large = device.kind == "gpu" and (device.memory or LARGE_NEEDS) >= LARGE_NEEDS
    for name, format in [*SMALL, *[LARGE] * large]:
        shape = SHAPES[name].cut(4) if slow else SHAPES[name]
        path = folder / f"{name}-{format}-{shape.layers}.gguf"
        if not path.exists():
            write_shape(path, shape, format)
        row = {"Backend": device.backend, "Shape": f"{name} {format}, {shape.layers} layers"}
        with infer.load(path, device.backend, context=1024) as model:
            engine = model._engine
            _, *runs = [measure(model._batcher, None, prompt=prompt, tokens=tokens) for _ in range(1 + rounds)]
            decode = statistics.median(run.decode_tokens_per_s for run in runs)
            # Only the layers and the head are read whole. An untied table has one row looked up.
            read = sum(
                m.nbytes for w, m in engine.local.lowered.matrices.items() if shape.tied or "embd" not in w.stored.name
            )
            yield row | {
                "Prefill, tokens/s": f"{statistics.median(run.prefill_tokens_per_s for run in runs):.1f} ({prompt})",
                "Decode, tokens/s": f"{decode:.1f} ({tokens})",
                "Decode, GB/s": f"{decode * read / 1e9:.1f}",
                "Submit, ms": f"{host_ms(model):.2f}" if device.is_remote else "",
            }


@click.command(cls=command.Command, help=__doc__)
@click.argument("path", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--backend", "backends", multiple=True, help="Only this backend. May be repeated.")
@command.rounds
def main(path: Path, backends: Sequence[str], rounds: int) -> None:
    plugins = Plugins()
    suite = Suite(plugins)
    devices = []
    rows: list[dict[str, str]] = []
    notes = []
    with tempfile.TemporaryDirectory() as folder:
        for backend in backends or [name for name in plugins.backends.names if name != "reference"]:
            try:
                device = suite.device(backend)
                click.echo(f"{backend}: {suite.describe(backend)}", err=True)
                summary, troubles = conformance(backend)
                features = ", ".join(sorted(device.features))
                devices.append(
                    {
                        "Backend": backend,
                        "Device": suite.describe(backend),
                        "Features": features,
                        "Conformance": summary,
                    }
                )
                notes += troubles
                rows += speeds(device, Path(folder), rounds)
            except infer.InferError as error:
                notes.append(f"{backend}: {error}")
    sections = [
        "# Device report",
        f"Made by `make report` on {platform.system()} {platform.machine()}.",
        markdown(devices) if devices else "No backend has a device.",
        f"Random weights in published shapes. Medians of {rounds} runs, of as many tokens as are in brackets.",
        markdown(rows) if rows else "",
        "\n".join(f"- {note}" for note in notes),
    ]
    path.write_text("\n\n".join(filter(None, sections)) + "\n", encoding="utf-8")
    click.echo(path.read_text(encoding="utf-8"))


if __name__ == "__main__":
    main()
