"""Turns any exception into one message and an exit status."""

from __future__ import annotations

import errno
import traceback

import click

from infer.cli.output import note
from infer.errors import InferError, UsageError

_FAILED = 1
_WRONG_USAGE = 2
_PIPE_CLOSED = 141  # As a shell reports SIGPIPE.


def report(error: Exception, *, debug: bool = False) -> int:
    """Tell the user, and return the exit status."""
    if isinstance(error, BrokenPipeError):
        return _PIPE_CLOSED
    if debug:
        note("".join(traceback.format_exception(error)), end="")
    note(f"error: {explain(error)}")
    return _WRONG_USAGE if isinstance(error, UsageError | click.UsageError) else _FAILED


def explain(error: Exception) -> str:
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
