"""Puts a prompt together from arguments, files and stdin."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from infer.errors import InferError, UsageError
from infer.user_files import decode_text, read_file


def read_prompt(words: Sequence[str], files: Sequence[str]) -> str:
    """The words and then each file, with a blank line between them. With neither, stdin."""
    parts = [" ".join(words), *map(read_text, files)] if words or files else [read_text("-")]
    if not (prompt := "\n\n".join(filter(None, parts))):
        raise UsageError("the prompt is empty. Give it as an argument, with --file, or through a pipe.")
    return prompt


def read_text(file: str) -> str:
    """A file, or stdin for `-`, the same however it was saved: with no BOM, no CR and no final line ends."""
    if file != "-":
        return read_file(file)
    try:
        return decode_text(sys.stdin.buffer.read(), "stdin")
    except OSError as error:
        raise InferError(f"cannot read stdin: {error.strerror}. Check what is sent to it.") from error
