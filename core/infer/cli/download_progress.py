"""Shows downloads on stderr: a bar for each file on a terminal, and elsewhere a line at each tenth of a large one."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from infer.cli.output import note
from infer.errors import format_bytes
from infer.library import PullProgress

_LARGE_BYTES = 10 << 20


@contextmanager
def download_progress() -> Iterator[Callable[[PullProgress], None]]:
    if not sys.stderr.isatty():
        yield _Lines().report
        return
    from rich import progress
    from rich.console import Console

    name = progress.TextColumn("{task.description}", markup=False)
    figures = progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn(), progress.TimeRemainingColumn()
    with progress.Progress(name, progress.BarColumn(), *figures, console=Console(stderr=True)) as bars:
        tasks: dict[str, progress.TaskID] = {}

        def report(state: PullProgress) -> None:
            if state.file not in tasks:
                tasks[state.file] = bars.add_task(state.file, total=state.total, completed=state.completed)
            bars.update(tasks[state.file], completed=state.completed)

        yield report


class _Lines:
    def __init__(self) -> None:
        self._tenths: dict[str, int] = {}

    def report(self, state: PullProgress) -> None:
        tenths = state.completed * 10 // max(state.total, 1)
        if state.file not in self._tenths or (state.total >= _LARGE_BYTES and tenths != self._tenths[state.file]):
            done = f"{format_bytes(state.completed)} of " if state.completed else ""
            note(f"downloading {state.file}: {done}{format_bytes(state.total)}")
        self._tenths[state.file] = tenths
