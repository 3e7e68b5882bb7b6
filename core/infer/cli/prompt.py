"""Puts a prompt together from arguments, files and stdin."""

from __future__ import annotations

import errno
import sys
import threading
from collections.abc import Iterator, Sequence

from infer.cli.output import note
from infer.errors import InferError, UsageError
from infer.user_files import STRAY_BYTE, file_id, read_file, read_stream, was_read

MAX_PROMPT_BYTES = 64 << 20
_PATIENCE_S = 3.0
_WAITING = "waiting for stdin to end, since it is part of the prompt. To leave it out, add </dev/null."


def read_prompt(words: Sequence[str], files: Sequence[str], images: Sequence[str] = ()) -> str:
    """Join the words, each file and then piped stdin, with blank lines between. Stdin may be one of the `images`."""
    typed = " ".join(words)
    refuse_stray_bytes("the prompt", typed)
    texts = [without_blank_ends(read_text(file, limit=MAX_PROMPT_BYTES)) for file in files]
    if "-" not in files:
        texts.append(read_piped(images))
    prompt = "\n\n".join(filter(None, [typed, *texts]))
    if not prompt:
        raise UsageError("the prompt is empty. Give it as an argument, with --file, or through a pipe.")
    return prompt


def refuse_stray_bytes(name: str, typed: str) -> None:
    """Raise if typed text has bytes of another encoding, which the model would see as other characters."""
    if STRAY_BYTE.search(typed):
        raise UsageError(f"{name} is not valid Unicode. Check the terminal's encoding.")


def read_piped(images: Sequence[str] = ()) -> str:
    """The text on stdin. It is empty if stdin is a terminal, is closed, or has been given under another name."""
    if sys.stdin.isatty() or not sys.stdin.readable() or was_read(sys.stdin.buffer):
        return ""
    if "/dev/stdin" in images or file_id(sys.stdin.buffer) in set(map(file_id, images)) - {None}:
        return ""
    # A caller may pass on a pipe that it never closes, and the wait would look like a hang.
    reminder = threading.Timer(_PATIENCE_S, note, [_WAITING])
    reminder.daemon = True
    reminder.start()
    try:
        return without_blank_ends(read_text("-", limit=MAX_PROMPT_BYTES))
    finally:
        reminder.cancel()


def read_text(file: str, *, strict: bool = True, limit: int | None = None) -> str:
    """Read a file, or stdin for `-`, without its BOM, CRs and final line ends."""
    if file != "-":
        return read_file(file, strict=strict, limit=limit)
    try:
        return read_stream(sys.stdin.buffer, "stdin", strict=strict, limit=limit)
    except OSError as error:
        if error.errno == errno.EBADF:  # `nohup` closes stdin by opening it for writing only.
            return ""
        raise InferError(f"cannot read stdin: {error.strerror}. Check what is sent to it.") from error


def name_of(file: str) -> str:
    return "stdin" if file == "-" else file


def filled_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank, with their numbers."""
    for number, line in enumerate(text.split("\n"), 1):
        line = line.removeprefix("\ufeff")  # Files that were concatenated have a BOM at the start of each.
        if line.strip():
            yield number, line


def without_blank_ends(text: str) -> str:
    numbers = [number for number, _ in filled_lines(text)]
    return "\n".join(text.split("\n")[numbers[0] - 1 : numbers[-1]]) if numbers else ""
