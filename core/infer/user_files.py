"""Reads the user's text files, and writes results so that they appear complete and never replace an input."""

from __future__ import annotations

import io
import json
import math
import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, BinaryIO

from infer.errors import InferError, UsageError, format_bytes

STRAY_BYTE = re.compile("[\0\udc80-\udcff]")
"""Matches a NUL, or a byte that could not be decoded and was kept as a lone surrogate."""

FileId = tuple[int, int]
"""A plain file's device and inode, which all of its names and links share."""

_inputs: ContextVar[dict[FileId, str]] = ContextVar("inputs")


class NotText(InferError):
    """A file that should be text has bytes that are not."""

    def __init__(self, name: str, place: str = "") -> None:
        super().__init__(f"{name} is not text in UTF-8 or UTF-16{place}. Save it as UTF-8.")


@contextmanager
def tracking_inputs() -> Iterator[None]:
    """Within the block, each file that is read as text is remembered, for `refuse_overwriting`."""
    token = _inputs.set({})
    try:
        yield
    finally:
        _inputs.reset(token)


def refuse_overwriting(output: str | os.PathLike[str], inputs: Iterable[str | os.PathLike[str]]) -> None:
    """Raise if the output is one of the inputs, or a text that has been read, under any name."""
    target = file_id(output)
    if target is None:
        return
    names = _inputs.get({}) | {file_id(path): os.fspath(path) for path in inputs}
    if target in names:
        alias = "" if names[target] == os.fspath(output) else f" as {names[target]}"
        raise UsageError(f"{output} is never written over, since it is an input{alias}. Name another file.")


def file_id(file: str | os.PathLike[str] | BinaryIO) -> FileId | None:
    """The identity of a path or an open file. A pipe, a device and a missing file have none."""
    try:
        status = os.stat(os.path.expanduser(file) if isinstance(file, str | os.PathLike) else file.fileno())
    except (OSError, ValueError):
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def was_read(stream: BinaryIO) -> bool:
    """Whether the plain file behind a stream has been read as text, under any name."""
    return file_id(stream) in _inputs.get({})


def read_file(
    path: str | os.PathLike[str], *, strict: bool = True, limit: int | None = None, keep_line_ends: bool = False
) -> str:
    with reading(path), open(os.path.expanduser(path), "rb") as file:
        return read_stream(file, os.fspath(path), strict=strict, limit=limit, keep_line_ends=keep_line_ends)


def read_stream(
    stream: BinaryIO, name: str, *, strict: bool = True, limit: int | None = None, keep_line_ends: bool = False
) -> str:
    """Read text without its BOM, CRs and, by default, final line ends. Unless `strict`, it may hold a `STRAY_BYTE`."""
    identity = file_id(stream)
    if identity:
        _inputs.get({})[identity] = name
    start = stream.readline(256)
    encoding = json.detect_encoding(start)
    if b"\0" in start and encoding == "utf-8":  # It may be a model, which is better not read to its end.
        raise NotText(name)
    data = start + stream.read(limit or -1)
    if limit and len(data) > limit:
        raise InferError(f"{name} has more than {format_bytes(limit)} of text, which is the limit. Give a part of it.")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding, "surrogateescape").read()
    except UnicodeDecodeError as error:
        raise NotText(name) from error
    stray = STRAY_BYTE.search(text) if strict else None
    if stray:
        line = 1 + text.count("\n", 0, stray.start())
        raise NotText(name, f": see line {line}")
    return text if keep_line_ends else text.rstrip("\n")


def parse_json(text: str, *, nan: float | None = math.nan) -> Any:
    """Parse JSON that has no repeated key. An error calls the text "it", and the caller says what that is."""
    try:
        return json.loads(text, object_pairs_hook=unique_keys, parse_constant=lambda c: nan if c == "NaN" else float(c))
    except (ValueError, RecursionError) as error:
        problem = str(error) if "\n" in text else str(error).replace("line 1 ", "")
        raise UsageError(f"it is not valid JSON: {problem}.") from None


def unique_keys(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise UsageError(f"{key} is set twice. Leave out one of them.")
        values[key] = value
    return values


@contextmanager
def replacing(path: str | os.PathLike[str], *, make_folder: bool = False) -> Iterator[BinaryIO]:
    """Open a file that replaces the path once the block has succeeded. A pipe or a device is written to directly."""
    path = os.path.expanduser(path)
    if os.path.exists(path) and not os.path.isfile(path):
        with writing(path), open(path, "wb") as file:
            yield file
        return
    target = Path(os.path.realpath(path))
    temporary = target.parent / f".{os.urandom(8).hex()}.partial"
    try:
        with writing(path):
            if make_folder:
                target.parent.mkdir(parents=True, exist_ok=True)
            with open(temporary, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())  # After a power cut, the name must not lead to bytes that were never stored.
            with suppress(OSError):  # There may be no file yet, and some disks have no permissions.
                shutil.copymode(target, temporary)
            temporary.replace(target)
    finally:
        with suppress(OSError):
            temporary.unlink()


@contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turn a failure to read the path into an `InferError`."""
    try:
        yield
    except (OSError, ValueError) as error:  # A path with a NUL in it is a ValueError.
        reason = getattr(error, "strerror", None) or error
        raise InferError(f"cannot read {path}: {reason}. Check the path and its permissions.") from error


@contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turn a failure to write the path into an `InferError`."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InferError(f"cannot write {path}: {error.strerror}. Check the path, and the room on its disk.") from error
