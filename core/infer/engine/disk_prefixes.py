"""Keeps the states of long prompts on disk, so that they outlast their model's unloading and the process.

An entry is an `.npz` file, whose checksums show any damage. It has the keys of its tokens, and for each buffer of the
KV cache and of recurrent state, the rows that its sequence holds. Its folder is named after the model's identity and
the first key, which stands for the scope, so a request never even lists the entries of another.
"""

from __future__ import annotations

import logging
import os
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray

from infer.buffers import Buffer
from infer.cache import cache_dir, fingerprint, is_trusted
from infer.engine.engine import Engine
from infer.engine.pages import PageTable
from infer.engine.prefix_cache import Entry, StoredMatch, common_length

log = logging.getLogger("infer")

LEAST_GAIN = 256
"""An entry is written only if it saves a prompt so many tokens more than those that are there."""

_DAMAGE = (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile)


class DiskPrefixes:
    """One model's entries. Together with those of all other models, they take at most `limit` bytes."""

    def __init__(self, engine: Engine, identity: str, limit: int) -> None:
        """The `identity` covers all that the model's state depends on, besides its tokens."""
        self._engine = engine
        self._pages = engine.pages
        self._identity = identity
        self._limit = limit
        self._root = cache_dir() / "prefixes"

    def matches(self, keys: NDArray[np.int64]) -> list[StoredMatch]:
        found = []
        for path in self._folder_for(keys).glob("*.npz") if len(keys) >= LEAST_GAIN else ():
            try:
                with _opened(path) as arrays:
                    stored = arrays["keys"]
            except _DAMAGE:
                _remove(path)
                continue
            shared = common_length(stored, keys)
            usable = shared if self._pages.can_go_back(len(stored), shared) else 0
            found.append(StoredMatch(path, len(stored), shared, usable))
        return found

    def restore(self, match: StoredMatch) -> PageTable | None:
        table = self._pages.table_of(match.usable)
        restored = None
        try:
            if self._make_space():
                self._read(match.path, table)
                restored = table
        except _DAMAGE as error:
            log.warning("a prefix on disk cannot be read (%s), so it is computed again.", error)
            _remove(match.path)
        finally:
            if restored is None:
                self._pages.release(table)
        return restored

    def save(self, entries: Sequence[Entry]) -> None:
        """Write the most recently used entries that fit, given those of the prefix cache from the least so."""
        chosen = []
        left = self._limit
        for entry in reversed(entries):
            if entry.can_be_stored and len(entry.keys) >= LEAST_GAIN and self._size_of(entry) <= left:
                chosen.append(entry)
                left -= self._size_of(entry)
        try:
            # The shorter come first. A state from before a reply serves more requests than the one after it.
            for entry in sorted(chosen, key=lambda entry: len(entry.keys)):
                self._add(entry)
        except OSError as error:
            log.warning("cannot keep prefixes in %s: %s. Make room, or set INFER_CACHE_DIR.", self._root, error)

    def _add(self, entry: Entry) -> None:
        matches = self.matches(entry.keys)
        best = max(matches, key=lambda match: match.usable, default=None)
        if best and len(entry.keys) - best.usable < LEAST_GAIN:
            return os.utime(best.path)
        for match in () if self._pages.forgets else matches:
            if match.length - match.shared < LEAST_GAIN:  # The new entry does nearly all that this one does.
                _remove(match.path)
        _evict(self._root.glob("*/*"), self._limit - self._size_of(entry))
        folder = self._folder_for(entry.keys)
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        descriptor, name = tempfile.mkstemp(dir=folder, prefix=".building-")
        try:
            with open(descriptor, "wb") as file, zipfile.ZipFile(file, "w") as archive:
                for member, array in self._arrays_of(entry):
                    with archive.open(f"{member}.npy", "w", force_zip64=True) as stream:
                        np.save(stream, array)
            os.replace(name, folder / f"{fingerprint(entry.keys.data)}.npz")
        finally:
            _remove(Path(name))

    def _arrays_of(self, entry: Entry) -> Iterator[tuple[str, NDArray[np.generic]]]:
        yield "keys", entry.keys
        yield "logged", np.array(entry.table.logged)
        for member, buffer, unit, numbers in self._buffers_of(entry.table):
            rows = buffer.memory.read((max(numbers, default=0) + 1) * unit).reshape(-1, unit)
            yield member, rows[numbers]

    def _read(self, path: Path, table: PageTable) -> None:
        with _opened(path) as arrays:
            table.logged = int(arrays["logged"])
            for member, buffer, unit, numbers in self._buffers_of(table):
                rows = arrays[member][: len(numbers)].reshape(len(numbers), unit)
                for number, row in zip(numbers, rows, strict=True):
                    buffer.memory.write(row, number * unit)
        os.utime(path)

    def _buffers_of(self, table: PageTable) -> Iterator[tuple[str, Buffer, int, list[int]]]:
        """Each buffer's name in a file, the buffer, the bytes of a page or slot, and those that the table holds."""
        places = list(table.places())
        for index, (kind, buffer, unit) in enumerate(self._engine.local.cache_buffers()):
            yield f"buffer{index}", buffer, unit, [number for each, number in places if each == kind]

    def _size_of(self, entry: Entry) -> int:
        """A bound on the size of its file."""
        headers = 512 * (len(self._engine.local.cache_buffers()) + 3)
        units = self._engine.program.capacity.unit_bytes
        return headers + entry.keys.nbytes + sum(units[kind] for kind, _ in entry.table.places())

    def _make_space(self) -> bool:
        while not self._engine.fit():
            if not (self._engine.evict() or self._engine.reclaim()):
                return False
        return True

    def _folder_for(self, keys: NDArray[np.int64]) -> Path:
        return self._root / fingerprint(self._identity, keys[:1].tobytes())


def _opened(path: Path) -> NpzFile:
    if not is_trusted(path.lstat()):
        raise OSError("it belongs to another user")
    return NpzFile(path.open("rb"), own_fid=True)


def _evict(files: Iterable[Path], most_bytes: int) -> None:
    """Remove the least recently used files until the rest take so many bytes at most."""
    statuses = {}
    for file in files:
        with suppress(OSError):  # Another process has evicted it.
            statuses[file] = file.stat()
    total = sum(status.st_size for status in statuses.values())
    for file in sorted(statuses, key=lambda file: statuses[file].st_mtime_ns):
        if total > most_bytes:
            _remove(file)
            total -= statuses[file].st_size


def _remove(file: Path) -> None:
    """Its folder goes too, if that is then empty."""
    with suppress(OSError):
        file.unlink()
        file.parent.rmdir()
