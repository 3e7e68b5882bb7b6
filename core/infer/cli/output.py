"""The two streams: results on stdout, and all else on stderr."""

from __future__ import annotations

import io
import json
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

from infer.errors import InferError

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # All but tab and line feed.


def show(text: str = "", end: str = "\n") -> None:
    """Write part of the result."""
    try:
        _write(sys.stdout, text + end)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InferError(f"cannot write the output: {error.strerror}. Send it somewhere else.") from error


def show_json(value: object) -> None:
    """One line of ASCII, which is the same in any encoding."""
    show(json.dumps(value))


def show_table(rows: Iterable[Sequence[object]], *, indent: int = 0, numbers: bool = False, labels: int = 1) -> None:
    """Rows in aligned columns. With `numbers`, all but the first `labels` of them are aligned to the right."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = ((str.rjust if numbers and i >= labels else str.ljust)(cell, widths[i]) for i, cell in enumerate(row))
        show(" " * indent + "  ".join(padded).rstrip())


def note(text: str = "", end: str = "\n") -> None:
    """Write something that is not part of the result."""
    _write(sys.stderr, text + end)


@contextmanager
def console() -> Iterator[None]:
    """For one command: warnings are shown, and characters that stdout's encoding lacks become `?`."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # The shell closed it.
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    log, handler = logging.getLogger("infer"), _Notes()
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        try:
            sys.stdout.flush()
        except OSError:  # It has been reported, and Python would do so again on its way out.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(f"{record.levelname.lower()}: {record.getMessage()}")


def _write(stream: TextIO, text: str) -> None:
    # Text from a model or its file must not steer a terminal.
    stream.write(_CONTROLS.sub("", text) if stream.isatty() else text)
    stream.flush()
