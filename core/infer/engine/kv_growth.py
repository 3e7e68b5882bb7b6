"""Keeps a program's KV cache and slots as large as the page allocator has promised, within the device's memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress

from infer.buffers import OutOfMemory
from infer.engine.pages import PageAllocator, most_pages
from infer.errors import format_bytes
from infer.runtime.executor import Executor
from infer.step import SLOTS

Counts = Mapping[int, int]
"""For each kind of page, and for slots."""

_FIRST_PAGES = 8


class KvGrowth:
    """Resizes the KV cache. Growing copies it, so it doubles, or takes as much of that as fits."""

    def __init__(self, program: Executor, pages: PageAllocator, context: int) -> None:
        self._program = program
        self._pages = pages
        self._units = program.capacity.unit_bytes
        windows = program.graph.windows
        chunk = program.capacity.body_buckets[-1]
        self._one_sequence = {SLOTS: 1} | {kind: most_pages(w, context, chunk) for kind, w in enumerate(windows)}

    def grow(self) -> None:
        needed = self._pages.extent
        present = self._program.cache_counts
        if all(count <= present[kind] for kind, count in needed.items()):
            return
        self._pages.shrink()  # A step that ran out of memory may have left its demand behind.
        for counts in filter(self._fits, self._choices(needed, dict(present))):
            with suppress(OutOfMemory):
                return self._resize(counts)
        raise OutOfMemory(
            f"out of memory: the KV cache would need {format_bytes(self._bytes(needed))}. Use a smaller context."
        )

    def shrink(self) -> bool:
        """Frees the pages and slots that nobody has. Returns whether there were any."""
        self._pages.shrink()
        before = self._bytes(self._program.cache_counts)
        self._resize({kind: min(count, self._program.cache_counts[kind]) for kind, count in self._pages.extent.items()})
        return self._bytes(self._program.cache_counts) < before

    def _choices(self, needed: Counts, present: Counts) -> Iterator[Counts]:
        """Sizes to try, from the largest. The later ones take spare pages from kinds that need not grow."""
        spare = {
            kind: self._with_headroom(kind, count) - count for kind, count in needed.items() if count > present[kind]
        }
        for least in ({kind: max(count, present[kind]) for kind, count in needed.items()}, dict(needed)):
            for halvings in range(max(spare.values(), default=0).bit_length() + 1):
                yield least | {kind: needed[kind] + (more >> halvings) for kind, more in spare.items()}

    def _with_headroom(self, kind: int, needed: int) -> int:
        """The cache does not grow past one full sequence until it must."""
        present = self._program.cache_counts[kind]
        grown = max(needed, present * 3 // 2 if kind == SLOTS else max(2 * present, _FIRST_PAGES))
        return min(grown, self._one_sequence[kind]) if needed <= self._one_sequence[kind] else grown

    def _fits(self, counts: Counts) -> bool:
        return self._program.cache_fits(
            counts, all(count <= self._one_sequence[kind] for kind, count in counts.items())
        )

    def _bytes(self, counts: Counts) -> int:
        return sum(max(count, 1) * self._units[kind] for kind, count in counts.items())

    def _resize(self, counts: Counts) -> None:
        present = self._program.cache_counts
        for kind in sorted(counts, key=lambda kind: counts[kind] > present[kind]):
            if counts[kind] != present[kind]:
                self._program.resize_cache(kind, counts[kind])
