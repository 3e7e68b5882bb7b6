"""The prefix cache: the state of sequences that are over, for later ones to start from. This is policy only."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from infer.engine.pages import PageAllocator, PageTable, Place

MOST_ENTRIES = 128
_NEGLIGIBLE = 16
"""An entry gives way to one that has all but so many of its tokens."""


def common_length(a: NDArray[np.int64], b: NDArray[np.int64]) -> int:
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    return int(differs.argmax()) if differs.any() else length


@dataclass(frozen=True, eq=False)
class Entry:
    """A cached sequence: the key of each token, and the pages that hold its state."""

    keys: NDArray[np.int64]
    table: PageTable
    can_be_stored: bool = False
    """Whether its keys would mean the same to the same model in another process."""


class StoredMatch(NamedTuple):
    """A sequence of `length` tokens on disk. It starts with so many of a prompt's, and can resume it from `usable`."""

    path: Path
    length: int
    shared: int
    usable: int


class PrefixStore(Protocol):
    """Where the states of sequences outlast the model."""

    def matches(self, keys: NDArray[np.int64]) -> Sequence[StoredMatch]: ...

    def restore(self, match: StoredMatch) -> PageTable | None:
        """A table with the usable part, unless there is no memory for it or it is damaged."""

    def save(self, entries: Sequence[Entry]) -> None: ...


class PrefixCache:
    """The states of earlier sequences. They fill any free pages, and the KV cache grows by `budget` bytes for them."""

    def __init__(self, pages: PageAllocator, unit_bytes: Mapping[int, int], budget: int) -> None:
        self._pages = pages
        self._unit_bytes = unit_bytes
        self.budget = budget
        self.entries: list[Entry] = []
        """The least recently used comes first."""
        self.store: PrefixStore | None = None
        self._held = Counter[Place]()

    @property
    def nbytes(self) -> int:
        """The size of the pages and slots that no running sequence shares."""
        ref_counts = self._pages.ref_counts
        return sum(self._unit_bytes[place[0]] for place, count in self._held.items() if count == ref_counts[place])

    def add(self, keys: NDArray[np.int64], table: PageTable, *, can_be_stored: bool = False) -> None:
        """The cache becomes the owner of the table."""
        self._pages.unreserve(table)
        new = Entry(keys[: table.length], table, can_be_stored)
        for old in list(self.entries):
            covered = self._pages.resumable(table, common_length(old.keys, new.keys))
            if covered == len(old.keys) or (
                not self._pages.forgets and covered > max(len(old.keys) - _NEGLIGIBLE, _NEGLIGIBLE)
            ):
                self._remove(old)
        self.entries.append(new)
        self._held.update(table.places())
        if len(self.entries) > MOST_ENTRIES:
            self.evict()

    def touch(self, entry: Entry) -> None:
        self.entries.remove(entry)
        self.entries.append(entry)

    def evict(self) -> bool:
        """Drop the entry that was used longest ago, if there is one."""
        if not self.entries:
            return False
        self._remove(self.entries[0])
        return True

    def trim(self, spare: Entry | None = None) -> None:
        """Call it before pages are taken, so that the device does not grow for entries that are over the budget."""
        while self._pages.is_full and self.entries and self.entries[0] is not spare and self.nbytes > self.budget:
            self.evict()

    def _remove(self, entry: Entry) -> None:
        self.entries.remove(entry)
        for place in entry.table.places():
            self._held[place] -= 1
            if not self._held[place]:
                del self._held[place]
        self._pages.release(entry.table)
