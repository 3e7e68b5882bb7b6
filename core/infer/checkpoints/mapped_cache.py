"""The cache's large entries, which are mapped and not read: repacked weights, vocabularies and plans.

An entry is a folder that only its owner can enter, with one file that is named for its checksum. It is never written
once it has that name, so a process that has mapped it is not disturbed when it is evicted or replaced.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from infer.cache import cache_dir, fingerprint
from infer.cache_size import chosen_limit, make_room
from infer.checkpoints.files import map_file
from infer.checkpoints.mapped import MappedFile
from infer.checkpoints.watch import run_sums
from infer.errors import InferError
from infer.host import advise_huge_pages, core_count

PIECE_BYTES = 16 << 20
"""Entries are summed and written in pieces of this size. Whole huge pages are written, so that they can be mapped."""


def has_entry(section: str, key: str) -> bool:
    """Whether there is such an entry, which may yet prove damaged."""
    return chosen_limit() != 0 and os.path.isdir(_folder(section, key))


def map_entry(section: str, key: str) -> MappedFile | None:
    """Map an entry, if it is there and all of its bytes are as they were written. A damaged one is removed."""
    if not has_entry(section, key):
        return None
    folder = _folder(section, key)
    with suppress(OSError, InferError):
        for file in folder.iterdir():
            mapped = map_file(file)
            advise_huge_pages(mapped)
            if _is_private(mapped.status()) and _name_for(key, np.frombuffer(mapped, np.uint8)) == file.name:
                mapped.check()
                with suppress(OSError):  # The cache may be read-only.
                    os.utime(folder)
                return mapped
    shutil.rmtree(folder, ignore_errors=True)
    return None


def add_entry(section: str, key: str, data: NDArray[np.uint8], go_on: Callable[[], bool] = lambda: True) -> None:
    """Write an entry if the cache can take it. `go_on` is asked before each piece, and may wait or call it off."""
    folder = _folder(section, key)
    with suppress(OSError):  # The disk is full or read-only, or another process has written the same entry.
        if not go_on() or folder.exists() or not make_room(data.nbytes):
            return
        folder.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(dir=folder.parent, prefix=".building-"))
        try:
            if _write(scratch / "data", data, go_on):
                # It need not be synchronised, since the checksum shows what a power cut has lost.
                (scratch / "data").rename(scratch / _name_for(key, data))
                scratch.rename(folder)
                make_room(0)  # Other processes may have added theirs meanwhile.
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def remove_entry(section: str, key: str) -> None:
    shutil.rmtree(_folder(section, key), ignore_errors=True)


def _write(path: Path, data: NDArray[np.uint8], go_on: Callable[[], bool]) -> bool:
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        if not _is_private(os.fstat(file.fileno())):  # The file system has no permissions.
            return False
        file.truncate(data.nbytes)  # Other processes count all of it from now on.
        for start in range(0, data.nbytes, PIECE_BYTES):
            if not go_on():
                return False
            file.write(data[start : start + PIECE_BYTES].data)
    return True


def _folder(section: str, key: str) -> Path:
    """Users who share a cache each have their own entries."""
    user = os.geteuid() if hasattr(os, "geteuid") else ""
    return cache_dir() / section / fingerprint(key, str(user))


def _is_private(status: os.stat_result) -> bool:
    """Whether only this user can read and write a file. On Windows, the folder's access list decides that."""
    return not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o077)


def _name_for(key: str, data: NDArray[np.uint8]) -> str:
    """The checksum covers the key too, so that a file is of no use in another entry's folder."""
    pieces = [data[start : start + PIECE_BYTES] for start in range(0, data.nbytes, PIECE_BYTES)]
    if len(pieces) == 1:
        return fingerprint(key, run_sums(data))
    try:
        with ThreadPoolExecutor(core_count()) as workers:
            return fingerprint(key, *workers.map(run_sums, pieces))
    except RuntimeError:  # No thread can start, as when the interpreter is exiting.
        return fingerprint(key, *map(run_sums, pieces))
