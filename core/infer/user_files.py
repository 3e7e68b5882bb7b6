"""People's own files: text is read however it was saved, and results appear whole or not at all."""

from __future__ import annotations

import codecs
import io
import json
import math
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from infer.errors import InferError, UsageError

STRAY_BYTE = re.compile("[\0\udc80-\udcff]")
"""What is left of a byte that is no text."""
BACKSLASHES = "In double quotes, write each backslash twice."


class NotText(InferError):
    pass


def read_file(path: str | os.PathLike[str], *, strict: bool = True) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return read_stream(file, os.fspath(path), strict=strict)
    except OSError as error:
        raise InferError(f"cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    except ValueError as error:
        raise InferError(f"cannot read {path!r}: {error}. Check the path.") from error


def read_stream(stream: BinaryIO, name: str, *, strict: bool = True) -> str:
    """With no BOM, no CR and no final line ends. Unless `strict`, a line may hold a `STRAY_BYTE`."""
    start = stream.readline(256)
    encoding = "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    if b"\0" in start and encoding != "utf-16":  # It may be a model, which is better not read to its end.
        raise _not_text(name)
    try:
        text = io.TextIOWrapper(io.BytesIO(start + stream.read()), encoding, "surrogateescape").read()
    except UnicodeDecodeError as error:
        raise _not_text(name) from error
    if strict and (fault := STRAY_BYTE.search(text)):
        line = 1 + text.count("\n", 0, fault.start())
        raise _not_text(name, f": see line {line}")
    return text.rstrip("\n")


def _not_text(name: str, place: str = "") -> NotText:
    return NotText(f"{name} is not text in UTF-8, or in UTF-16 with a BOM{place}. Save it as UTF-8.")


def parse_json(text: str, *, nan: float | None = math.nan) -> Any:
    """An error speaks of "it", and the caller says what that is."""
    try:
        return json.loads(text, object_pairs_hook=once_each, parse_constant=lambda c: nan if c == "NaN" else float(c))
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text else ""
        rest = text[error.pos : error.pos + 20].partition("\n")[0]
        place = f"{line}column {error.colno}, where it {f'has {rest!r}' if rest else 'ends'}"
        hint = f" {BACKSLASHES}" if "escape" in error.msg else ""
        raise UsageError(f"it is not valid JSON: {error.msg.removesuffix(' at')}, at {place}.{hint}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"it is not valid JSON: {error}.") from None


def once_each(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise UsageError(f"{key} is set twice. Leave out one of them.")
        values[key] = value
    return values


@contextmanager
def replacing(path: str | os.PathLike[str], *, make_folder: bool = False) -> Iterator[BinaryIO]:
    """A file that takes the path's place once the block has ended well. A pipe or a device is written to directly."""
    path = os.path.expanduser(path)
    target = Path(os.path.realpath(path))
    is_special = os.path.exists(path) and not os.path.isfile(path)
    draft = target.parent / f".{os.urandom(8).hex()}.partial"
    try:
        with writing(path):
            if make_folder:
                target.parent.mkdir(parents=True, exist_ok=True)
            with open(path if is_special else draft, "wb") as file:
                yield file
            if not is_special:
                with suppress(OSError):  # There may be no file yet, and some disks have no permissions.
                    shutil.copymode(target, draft)
                draft.replace(target)
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[None]:
    """Explains a failure to write there."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InferError(f"cannot write {path}: {error.strerror}. Check the path, and the room on its disk.") from error
