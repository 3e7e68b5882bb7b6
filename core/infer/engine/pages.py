"""Which page of the KV cache, and which slot of recurrent state, is whose. This is policy only: it has no device."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Sequence

import numpy as np

from infer.tensor import PAGE

NO_PAGE = -1


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def most_pages(window: int | None, context: int, chunk: int) -> int:
    """The most pages of one kind that a sequence holds at once."""
    return min(pages_for(context), pages_for(window + chunk) + 1) if window else pages_for(context)


class PageTable:
    """One sequence's share of the cache."""

    def __init__(self, kinds: int) -> None:
        self.length = 0
        self.pages = np.empty((0, kinds), np.int32)
        """[page index, kind]"""
        self.slot: int | None = None


class PageAllocator:
    """Hands out the lowest free page first, so that memory which was never needed is never touched."""

    def __init__(self, windows: Sequence[int | None]) -> None:
        self._windows = windows
        self._free: list[list[int]] = [[] for _ in windows]
        self.extent = [0] * len(windows)
        """For each kind, how many pages the cache must have."""
        self._slots: set[int] = set()

    @property
    def in_use(self) -> int:
        return sum(self.extent) - sum(map(len, self._free))

    @property
    def slot_extent(self) -> int:
        return max(self._slots, default=-1) + 1

    def new_table(self) -> PageTable:
        return PageTable(len(self._windows))

    def reserve(self, table: PageTable, tokens: int) -> None:
        """Give the table pages for its next tokens, and a slot."""
        if table.slot is None:
            table.slot = next(slot for slot in itertools.count() if slot not in self._slots)
            self._slots.add(table.slot)
        if (missing := pages_for(table.length + tokens) - len(table.pages)) > 0:
            fresh = [[self._take(kind) for kind in range(len(self._windows))] for _ in range(missing)]
            table.pages = np.concatenate([table.pages, np.array(fresh, np.int32)])

    def commit(self, table: PageTable, tokens: int) -> None:
        """The tokens are in the cache. Pages that no later token's window reaches are free again."""
        before, table.length = table.length, table.length + tokens
        for kind, window in enumerate(self._windows):
            if window:
                first, last = (max(length - window + 1, 0) // PAGE for length in (before, table.length))
                self._give_back(table, kind, range(first, last))

    def release(self, table: PageTable) -> None:
        for kind in range(len(self._windows)):
            self._give_back(table, kind, range(len(table.pages)))
        self._slots -= {table.slot}
        table.length, table.pages, table.slot = 0, table.pages[:0], None

    def shrink(self) -> None:
        """Forget free pages at the end of the cache."""
        for kind, free in enumerate(self._free):
            free.sort()
            while free and free[-1] == self.extent[kind] - 1:
                self.extent[kind] = free.pop()

    def _take(self, kind: int) -> int:
        if self._free[kind]:
            return heapq.heappop(self._free[kind])
        self.extent[kind] += 1
        return self.extent[kind] - 1

    def _give_back(self, table: PageTable, kind: int, indices: range) -> None:
        for index in indices:
            if (page := int(table.pages[index, kind])) != NO_PAGE:
                table.pages[index, kind] = NO_PAGE
                heapq.heappush(self._free[kind], page)
