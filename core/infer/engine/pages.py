"""Which page of the KV cache, and which slot of recurrent state, is whose. This is policy only: it has no device."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from infer.step import SLOTS, Move
from infer.tensor import PAGE, pages_for

NO_PAGE = -1

Place = tuple[int, int]
"""A kind of page or `SLOTS`, and a number."""


def most_pages(window: int | None, context: int, chunk: int) -> int:
    """The most pages of one kind that a sequence holds at once."""
    return min(pages_for(context), pages_for(window + chunk) + 1) if window else pages_for(context)


class PageTable:
    """One sequence's pages of the KV cache, and its slot of recurrent state."""

    def __init__(self, kinds: int) -> None:
        self.length = 0
        self.pages = np.empty((0, kinds), np.int32)
        """[page index, kind]"""
        self.slot: int | None = None
        self.logged = 0
        """So many of its last tokens are only in the slot's log, and the next step applies them to the state."""
        self.is_long = False
        """Whether it is computed as a long sequence, for a model that tells those apart."""
        self.hidden: dict[int, NDArray[np.float32]] = {}
        """By position, the hidden states that its latest step has kept for a multi-token head."""

    def places(self) -> Iterator[Place]:
        for kind, pages in enumerate(self.pages.T.tolist()):
            yield from ((kind, page) for page in pages if page != NO_PAGE)
        if self.slot is not None:
            yield SLOTS, self.slot


class PageAllocator:
    """Hands out the lowest free page first, so that memory which was never needed is never touched.

    Tables may share pages, but only one of them ever adds to a page, and only after all that the others hold of it.
    """

    def __init__(self, windows: Sequence[int | None], *, recurrent: bool = False, log: int = 0) -> None:
        """A slot has a `log` for so many tokens of a draft."""
        self.log = log
        self._windows = windows
        self.recurrent = recurrent
        self._free: dict[int, list[int]] = {kind: [] for kind in (*range(len(windows)), *[SLOTS] * recurrent)}
        self.extent = dict.fromkeys(self._free, 0)
        """For each kind, how many pages or slots the device must have."""
        self.ref_counts = Counter[Place]()

    @property
    def in_use(self) -> int:
        return len(self.ref_counts)

    @property
    def forgets(self) -> bool:
        """Whether a sequence loses what it would take to go back to an earlier position."""
        return self.recurrent or any(self._windows)

    @property
    def is_full(self) -> bool:
        """Whether the next page or slot of some kind would have to be a new one."""
        return not all(self._free.values())

    def new_table(self) -> PageTable:
        return PageTable(len(self._windows))

    def table_of(self, length: int) -> PageTable:
        """A table with all that a sequence of this length holds, for its state to be written into."""
        table = self.new_table()
        table.length = length
        table.pages = np.full((pages_for(length), len(self._windows)), NO_PAGE, np.int32)
        for kind, window in enumerate(self._windows):
            for index in range(_first_page(length, window), pages_for(length)):
                table.pages[index, kind] = self._take(kind)
        table.slot = self._take(SLOTS) if self.recurrent else None
        return table

    def reserve(self, table: PageTable, tokens: int) -> None:
        """Give the table pages for its next tokens, and a slot."""
        if self.recurrent and table.slot is None:
            table.slot = self._take(SLOTS)
        missing = pages_for(table.length + tokens) - len(table.pages)
        if missing > 0:
            fresh = [[self._take(kind) for kind in range(len(self._windows))] for _ in range(missing)]
            table.pages = np.concatenate([table.pages, np.array(fresh, np.int32)])

    def unreserve(self, table: PageTable) -> None:
        """Take back what holds none of its tokens."""
        kept = pages_for(table.length)
        for kind in range(len(self._windows)):
            self._give_back(table, kind, range(kept, len(table.pages)))
        table.pages = table.pages[:kept]
        if not table.length and table.slot is not None:
            self._drop((SLOTS, table.slot))
            table.slot = None

    def commit(self, table: PageTable, tokens: int, logged: int = 0) -> None:
        """The tokens are in the cache, the last of them as `logged`. Pages that no window reaches are free again."""
        table.logged = logged
        before = table.length
        table.length += tokens
        for kind, window in enumerate(self._windows):
            if window:
                self._give_back(table, kind, range(_first_page(before, window), _first_page(table.length, window)))

    def release(self, table: PageTable) -> None:
        table.length = 0
        table.logged = 0
        self.unreserve(table)

    def resumable(self, table: PageTable, most: int) -> int:
        """The last position, up to `most`, for which the table still has every kind of state."""
        length = min(most, table.length)
        if self.recurrent and length < table.length:
            return 0
        needed = (table.pages[_first_page(length, w) : pages_for(length), kind] for kind, w in enumerate(self._windows))
        return 0 if self.forgets and any((pages == NO_PAGE).any() for pages in needed) else length

    def can_go_back(self, length: int, position: int) -> bool:
        """Whether a sequence of this length still has every kind of state for an earlier position."""
        has_windows = all(_first_page(position, window) == _first_page(length, window) for window in self._windows)
        return position == length or (has_windows and not self.recurrent)

    def fork(self, table: PageTable, length: int, *, to_extend: bool) -> tuple[PageTable, list[Move]]:
        """A table for a `resumable` start of another, and the copies that it needs. All else is shared."""
        moves: list[Move] = []
        fork = self.new_table()
        fork.length = length
        fork.pages = table.pages[: pages_for(length)].copy()
        for kind, window in enumerate(self._windows):
            fork.pages[: _first_page(length, window), kind] = NO_PAGE
        self.ref_counts.update(fork.places())
        for kind in range(len(self._windows)) if to_extend and length % PAGE else ():
            moves.append((kind, int(fork.pages[-1, kind]), self._take(kind)))
            self._give_back(fork, kind, range(length // PAGE, len(fork.pages)))
            fork.pages[-1, kind] = moves[-1][2]
        if table.slot is not None:
            fork.slot = self._take(SLOTS)
            fork.logged = table.logged
            moves.append((SLOTS, table.slot, fork.slot))
        return fork, moves

    def shrink(self) -> None:
        """Forget free pages at the end of the cache."""
        for kind, free in self._free.items():
            free.sort()
            while free and free[-1] == self.extent[kind] - 1:
                self.extent[kind] = free.pop()

    def _take(self, kind: int) -> int:
        if self._free[kind]:
            number = heapq.heappop(self._free[kind])
        else:
            number = self.extent[kind]
            self.extent[kind] += 1
        self.ref_counts[kind, number] = 1
        return number

    def _drop(self, place: Place) -> None:
        self.ref_counts[place] -= 1
        if not self.ref_counts[place]:
            del self.ref_counts[place]
            heapq.heappush(self._free[place[0]], place[1])

    def _give_back(self, table: PageTable, kind: int, indices: range) -> None:
        for index in indices:
            page = int(table.pages[index, kind])
            if page != NO_PAGE:
                table.pages[index, kind] = NO_PAGE
                self._drop((kind, page))


def _first_page(length: int, window: int | None) -> int:
    """The first page that the next token attends to."""
    return max(length - window + 1, 0) // PAGE if window else 0
