"""Conformance and speed on every backend that has a device here, as one Markdown report. It needs no network.

The most telling checks come first, and PATH is written again after each, so whatever ends the run, the rest is kept.
"""

from __future__ import annotations

import signal
import tempfile
from collections.abc import Sequence
from pathlib import Path

import click

from benchmarks import command
from benchmarks.devices.document import render
from benchmarks.devices.plan import SIZES, Job, Stage, sizes_for, stages_for
from benchmarks.devices.results import FIND_DEVICE, Results
from benchmarks.devices.runner import Runner
from infer.plugins import Plugins
from infer.user_files import replacing

_FINDING_SECONDS = 40


@click.command(cls=command.Command, help=__doc__)
@click.argument("path", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--backend", "backends", multiple=True, help="Only this backend. May be repeated.")
@click.option("--seconds", type=click.IntRange(min=10), default=450, help="The time limit for the whole run.")
@click.option("--sizes", type=click.Choice(list(SIZES)), help="Time every device with these, in place of its own.")
def main(path: Path, backends: Sequence[str], seconds: int, sizes: str | None) -> None:
    known = Plugins().backends
    names = [known[name].name for name in dict.fromkeys(backends)] or [n for n in known.names if n != "reference"]
    results = Results()
    announced: set[object] = set()

    def save() -> None:
        with replacing(path) as file:
            file.write(render(results).encode())
        for key, outcome in results.outcomes.items():
            if (key, outcome.status) not in announced:
                announced.add((key, outcome.status))
                click.echo(f"{results.seconds:4.0f} s  {key[0]}: {key[1]}: {outcome.status}", err=True)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="infer-report-", ignore_cleanup_errors=True) as folder:
        runner = Runner(results, Path(folder), seconds, save)
        try:
            _run(runner, results, names, sizes)
        except KeyboardInterrupt:
            results.ending = "It was interrupted"
            raise
        finally:
            save()
    click.echo(render(results))


def _run(runner: Runner, results: Results, backends: Sequence[str], sizes: str | None) -> None:
    finding = Stage([Job(backend, [FIND_DEVICE]) for backend in backends], 1)
    runner.plan([finding])
    runner.run_together(finding.jobs, min(_FINDING_SECONDS, runner.seconds_left / 2))
    for device in results.devices:
        results.values(device.backend, FIND_DEVICE)["sizes"] = sizes or sizes_for(device, results.devices)
    stages = stages_for(results.devices)
    runner.plan(stages)
    runner.run(stages)
    is_whole = not any(map(results.not_reached, backends))
    is_whole &= all(outcome.status in ("done", "failed") for outcome in results.outcomes.values())
    results.ending = "It made every check" if is_whole else "It ran to its end, and lists what it did not reach"


if __name__ == "__main__":
    main()
