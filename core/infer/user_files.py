"""People's own files: text is read however it was saved, and results appear whole and never in an input's place."""

from __future__ import annotations

import codecs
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
"""What is left of a byte that is no text."""
BACKSLASHES = "In double quotes, write each backslash twice."

FileId = tuple[int, int]
"""A plain file's device and inode, which all of its names and links share."""

_inputs: ContextVar[dict[FileId, str]] = ContextVar("inputs")


class NotText(InferError):
    pass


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
    if (target := file_id(output)) is None:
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


def read_file(path: str | os.PathLike[str], *, strict: bool = True, limit: int | None = None) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return read_stream(file, os.fspath(path), strict=strict, limit=limit)
    except OSError as error:
        raise InferError(f"cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    except ValueError as error:
        raise InferError(f"cannot read {path!r}: {error}. Check the path.") from error


def read_stream(stream: BinaryIO, name: str, *, strict: bool = True, limit: int | None = None) -> str:
    """The text, with no BOM, no CR and no final line ends. Unless `strict`, a line may hold a `STRAY_BYTE`.

    More bytes than the `limit` are refused.
    """
    if identity := file_id(stream):
        _inputs.get({})[identity] = name
    start = stream.readline(256)
    encoding = "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    if b"\0" in start and encoding != "utf-16":  # It may be a model, which is better not read to its end.
        raise _not_text(name)
    data = start + stream.read(limit or -1)
    if limit and len(data) > limit:
        raise InferError(f"{name} has more than {format_bytes(limit)} of text, which is the limit. Give a part of it.")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding, "surrogateescape").read()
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
                if not is_special:  # After a power cut, the name must not lead to bytes that never reached the disk.
                    file.flush()
                    os.fsync(file.fileno())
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
