"""Writes results to stdout, and progress, warnings and errors to stderr."""

from __future__ import annotations

import errno
import io
import json
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TextIO

import click

from infer.errors import InferError

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # All but tab and line feed.
_DIM = "\x1b[2m{}\x1b[22m"
_MOST_NAMED = 50


def show(text: str = "", end: str = "\n") -> None:
    """Write part of the result."""
    try:
        _write(sys.stdout, text + end)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InferError(f"cannot write the output: {error.strerror}. Send it somewhere else.") from error


def show_json(value: object) -> None:
    """Write one line of JSON. It is ASCII, and so the same in any encoding."""
    show(json.dumps(value))


def show_table(rows: Iterable[Sequence[object]], *, indent: int = 0, numbers: bool = False, labels: int = 1) -> None:
    """Write rows in columns. With `numbers`, all but the first `labels` columns are aligned to the right."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = ((str.rjust if numbers and i >= labels else str.ljust)(cell, widths[i]) for i, cell in enumerate(row))
        show(" " * indent + "  ".join(padded).rstrip())


def line_numbers(numbers: Sequence[int]) -> str:
    """Name lines in a message: `line 3`, or `lines 3, 7`."""
    named = ", ".join(map(str, numbers[:_MOST_NAMED]))
    rest = f" and {len(numbers) - _MOST_NAMED} more" if len(numbers) > _MOST_NAMED else ""
    return f"line {named}" if len(numbers) == 1 else f"lines {named}{rest}"


def note(text: str = "", end: str = "\n", *, dim: bool = False) -> None:
    """Write to stderr. It is not part of the result, so a failure to write is ignored."""
    # Of the consoles of Windows, only its Terminal reads escape sequences unasked.
    has_styles = os.environ.get("TERM") != "dumb" and (sys.platform != "win32" or "WT_SESSION" in os.environ)
    with suppress(OSError):
        _write(sys.stderr, text + end, _DIM if dim and has_styles and not os.environ.get("NO_COLOR") else "{}")


def without_controls(text: str) -> str:
    """Text from a model or its file must not steer a terminal."""
    return _CONTROLS.sub("", text)


def explain(error: Exception) -> str:
    """Word any exception as one message for the user."""
    match error:
        case InferError():
            return str(error)
        case click.UsageError():
            message = error.format_message()
            stop = "" if message.endswith((".", "?", "?)")) else "."
            command = error.ctx.command_path if error.ctx else "infer"
            return f"{message[:1].lower()}{message[1:]}{stop} See `{command} --help`."
        case click.ClickException():
            return error.format_message()
        case MemoryError():
            return "out of memory. Use a smaller model or --context."
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return f"cannot write {error.filename or 'the output'}: {error.strerror}. Make room on its disk."
        case _:
            detail = " ".join(str(error).split()).removesuffix(".")
            return f"unexpected {type(error).__name__}: {detail or 'no detail'}. Add --debug to see where it happened."


@contextmanager
def progress(unit: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Show a bar on a terminal, and elsewhere a line at each tenth. Yields a function that advances it."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        terminal = Console(stderr=True, soft_wrap=True)
        with Progress(*columns, console=terminal, redirect_stdout=sys.stdout.isatty()) as bar:
            task = bar.add_task(unit, total=total, completed=done)
            yield lambda more: bar.advance(task, more)
        return

    def advance(more: int) -> None:
        nonlocal done
        done += more
        if done * 10 // total > (done - more) * 10 // total:
            note(f"{done} of {total} {unit}")

    yield advance


@contextmanager
def console(*, debug: bool) -> Iterator[None]:
    """Set up the standard streams for one command, and show every warning as a note."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # The shell closed it.
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Files and pipes get what we read from them, and not the code page that Windows would give them.
        is_chosen = sys.stdout.isatty() or os.environ.get("PYTHONIOENCODING")
        sys.stdout.reconfigure(encoding=None if is_chosen else "utf-8", errors="replace")
    log = logging.getLogger("infer")
    handler = _NoteHandler(debug=debug)
    log.addHandler(handler)
    # The warnings of libraries may quote a model's file, so they must pass the filter of control characters too.
    last_resort = logging.lastResort
    logging.lastResort = _NoteHandler(logging.WARNING, debug=debug)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
            warnings.filterwarnings("ignore", module=r"PIL\.")  # Where they matter, an error says the same.
            yield
    finally:
        log.removeHandler(handler)
        logging.lastResort = last_resort
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except OSError:  # It has been dealt with, and Python would report it on its way out.
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _NoteHandler(logging.Handler):
    def __init__(self, level: int = logging.NOTSET, *, debug: bool) -> None:
        super().__init__(level)
        self._debug = debug

    def emit(self, record: logging.LogRecord) -> None:
        note(f"{record.levelname.lower()}: {self.format(record) if self._debug else record.getMessage()}")


def _write(stream: TextIO, text: str, style: str = "{}") -> None:
    # A progress bar may stand in for the terminal.
    is_terminal = getattr(stream, "rich_proxied_file", stream).isatty()
    stream.write(style.format(without_controls(text)) if is_terminal else text)
    stream.flush()
