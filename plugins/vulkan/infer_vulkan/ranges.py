"""The free parts of a block of memory."""

from __future__ import annotations

import bisect


class FreeRanges:
    """A first-fit allocator over the offsets from 0 to `size`."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._ranges = [(0, size)]  # Starts and ends, in order. No two touch.

    @property
    def unused(self) -> bool:
        return self._ranges == [(0, self.size)]

    def take(self, nbytes: int, alignment: int) -> int | None:
        """Take the first range that fits, and return its offset; or None if none does."""
        for index, (start, end) in enumerate(self._ranges):
            offset = start + -start % alignment
            if offset + nbytes <= end:
                around = (start, offset), (offset + nbytes, end)
                self._ranges[index : index + 1] = [(first, last) for first, last in around if first < last]
                return offset
        return None

    def give_back(self, offset: int, nbytes: int) -> None:
        start = offset
        end = offset + nbytes
        index = bisect.bisect(self._ranges, (start, end))
        if index < len(self._ranges) and self._ranges[index][0] == end:
            end = self._ranges.pop(index)[1]
        if index and self._ranges[index - 1][1] == start:
            index -= 1
            start = self._ranges.pop(index)[0]
        self._ranges.insert(index, (start, end))
