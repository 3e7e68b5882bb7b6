"""People's own files: text is read however it was saved, and results appear whole or not at all."""

from __future__ import annotations

import codecs
import io
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from infer.errors import InferError


def read_file(path: str | os.PathLike[str]) -> str:
    try:
        return decode_text(Path(path).read_bytes(), os.fspath(path))
    except OSError as error:
        raise InferError(f"cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    except ValueError as error:
        raise InferError(f"cannot read {path!r}: {error}. Check the path.") from error


def decode_text(data: bytes, name: str) -> str:
    """With no BOM, no CR and no final line ends."""
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    not_text = InferError(f"{name} is not text in UTF-8, or in UTF-16 with a BOM. Save it as UTF-8.")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding).read()
    except UnicodeDecodeError as error:
        raise not_text from error
    if "\0" in text:  # UTF-16 without a BOM can pass for UTF-8.
        raise not_text
    return text.rstrip("\n")


@contextmanager
def replacing(path: str | os.PathLike[str], *, make_folder: bool = False) -> Iterator[BinaryIO]:
    """A file that takes the path's place once the block has ended well. A pipe or a device is written to directly."""
    target = Path(os.path.realpath(path))
    is_special = os.path.exists(path) and not os.path.isfile(path)
    draft = target.parent / f".{secrets.token_hex(8)}.partial"
    try:
        if make_folder:
            target.parent.mkdir(parents=True, exist_ok=True)
        with open(path if is_special else draft, "wb") as file:
            yield file
        if not is_special:
            draft.replace(target)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InferError(f"cannot write {path}: {error.strerror}. Check the path, and the room on its disk.") from error
    finally:
        with suppress(OSError):
            draft.unlink()
