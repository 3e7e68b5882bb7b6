"""Measures the disk cache, keeps its large entries within their limit, and clears it."""

from __future__ import annotations

import os
import re
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from infer.cache import cache_dir
from infer.errors import UsageError

LIMITED_SECTIONS = ("weights", "tokenizers", "plans")
"""The sections that count towards the limit. Their entries are mapped, so a process can use one that is evicted."""

_DEFAULT_LIMIT = 32 << 30
_DEFAULT_SHARE = 4
"""By default, they take at most one part in so many of the disk that is free or theirs."""
_KEPT_FREE = 1 << 30
_UNUSED_SECONDS = 30 * 24 * 3600
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}(\.\w+)?|\.building-\w+")
"""The cache may share its folder with other files, which are neither counted nor removed."""


class Entry(NamedTuple):
    """The folder of one cache entry, finished or not."""

    last_used: float
    nbytes: int
    folder: Path


def entries(sections: Iterable[str] = ("*",)) -> list[Entry]:
    """The entries of some sections, or of all, from the least recently used."""
    found = []
    for folder in (folder for section in sections for folder in cache_dir().glob(f"{section}/*")):
        with suppress(OSError):  # It has just been evicted, or it is another user's.
            if _ENTRY_NAME.fullmatch(folder.name) and folder.is_dir():
                files = list(folder.iterdir())
                # Another program may name a folder by a hash too, but an entry holds only files that are so named.
                is_entry = files and all(file.is_file() and _ENTRY_NAME.fullmatch(file.name) for file in files)
                if is_entry or folder.name.startswith(".building-"):
                    found.append(Entry(folder.stat().st_mtime, sum(file.stat().st_size for file in files), folder))
    return sorted(found)


def size_limit() -> int:
    """The bytes that the limited sections may take, by `INFER_CACHE_LIMIT` and the free disk."""
    try:
        existing = next(folder for folder in (cache_dir(), *cache_dir().parents) if folder.exists())
        available = shutil.disk_usage(existing).free + sum(entry.nbytes for entry in entries(LIMITED_SECTIONS))
    except OSError:
        return 0
    chosen = chosen_limit()
    if chosen is None:
        return min(_DEFAULT_LIMIT, available // _DEFAULT_SHARE)
    return min(chosen, max(available - _KEPT_FREE, 0))


def chosen_limit() -> int | None:
    """The value of `INFER_CACHE_LIMIT`, if it is set."""
    text = os.environ.get("INFER_CACHE_LIMIT")
    if not text:
        return None
    from pydantic import TypeAdapter

    from infer.settings import Bytes

    try:
        return TypeAdapter[int](Bytes).validate_python(text)
    except ValueError:
        raise UsageError(f"INFER_CACHE_LIMIT cannot be {text!r:.80}: it should be a size such as 8GiB, or 0.") from None


def make_room(nbytes: int) -> bool:
    """Evict the least recently used entries until so many more bytes fit, and say whether they do.

    Nothing is evicted for an entry that could never fit. Entries that have not been used for a month go anyway.
    """
    limit = size_limit()
    room = limit - nbytes if nbytes <= limit else limit
    held = entries(LIMITED_SECTIONS)
    total = sum(entry.nbytes for entry in held)
    for entry in held:
        if total > room or entry.last_used < time.time() - _UNUSED_SECONDS:
            shutil.rmtree(entry.folder, ignore_errors=True)
            if not os.path.exists(entry.folder):
                total -= entry.nbytes
    return total + nbytes <= limit


def clear() -> int:
    """Remove all that can be built again, and return its bytes. Tuning results are not entries, and stay."""
    held = entries()
    for entry in held:
        shutil.rmtree(entry.folder, ignore_errors=True)
    return sum(entry.nbytes for entry in held if not os.path.exists(entry.folder))
