"""Puts a prompt together from arguments, files and stdin."""

from __future__ import annotations

import codecs
import io
import sys
from collections.abc import Sequence
from pathlib import Path

from infer.errors import InferError, UsageError


def read_prompt(words: Sequence[str], files: Sequence[str]) -> str:
    """The words and then each file, with a blank line between them. With neither, stdin."""
    parts = [" ".join(words), *map(read_text, files)] if words or files else [read_text("-")]
    if not (prompt := "\n\n".join(filter(None, parts))):
        raise UsageError("the prompt is empty. Give it as an argument, with --file, or through a pipe.")
    return prompt


def read_text(file: str) -> str:
    """A file, or stdin for `-`, the same however it was saved: with no BOM, no CR and no final line ends."""
    name = "stdin" if file == "-" else file
    try:
        data = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    except OSError as error:
        raise InferError(f"cannot read {name}: {error.strerror}. Check the path and its permissions.") from error
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    not_text = InferError(f"{name} is not text in UTF-8, or in UTF-16 with a BOM. Save it as UTF-8.")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding).read()
    except UnicodeDecodeError as error:
        raise not_text from error
    if "\0" in text:  # UTF-16 without a BOM can pass for UTF-8.
        raise not_text
    return text.rstrip("\n")
