"""Puts a prompt together from arguments, files and stdin."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence

from infer.errors import InferError, UsageError
from infer.user_files import read_file, read_stream


def read_prompt(words: Sequence[str], files: Sequence[str]) -> str:
    """The words and then each file, with a blank line between them. With neither, stdin."""
    texts = map(read_text, files if words or files else ["-"])
    if not (prompt := "\n\n".join(filter(None, [" ".join(words), *map(_without_blank_ends, texts)]))):
        raise UsageError("the prompt is empty. Give it as an argument, with --file, or through a pipe.")
    return prompt


def read_text(file: str, *, strict: bool = True) -> str:
    """A file, or stdin for `-`, the same however it was saved: with no BOM, no CR and no final line ends."""
    if file != "-":
        return read_file(file, strict=strict)
    try:
        return read_stream(sys.stdin.buffer, "stdin", strict=strict)
    except OSError as error:
        raise InferError(f"cannot read stdin: {error.strerror}. Check what is sent to it.") from error


def name_of(file: str) -> str:
    return "stdin" if file == "-" else file


def filled_lines(text: str) -> Iterator[tuple[int, str]]:
    """Those that are not blank, with their numbers. Files that were joined may have a BOM at the start of any."""
    for number, line in enumerate(text.split("\n"), 1):
        if (line := line.removeprefix("\ufeff")).strip():
            yield number, line


def _without_blank_ends(text: str) -> str:
    numbers = [number for number, _ in filled_lines(text)]
    return "\n".join(text.split("\n")[numbers[0] - 1 : numbers[-1]]) if numbers else ""
