"""Runs ragged batches of tokens through a program, and keeps its KV cache large enough."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from infer.buffers import OutOfMemory
from infer.engine.pages import PageAllocator, PageTable, most_pages
from infer.errors import InferError
from infer.graph.program import Program
from infer.step import Span, body_table

_FIRST_PAGES = 8


@dataclass(frozen=True)
class Feed:
    """The next tokens of one sequence, and for how many of the last of them logits are wanted."""

    table: PageTable
    tokens: Sequence[int]
    wanted: int = 1


class Engine:
    """Callers on any thread take turns, a step at a time."""

    def __init__(self, program: Program, context: int) -> None:
        self.program, self.context = program, context
        self.chunk = max(program.lowered.body.launches)
        self.pages = PageAllocator(program.lowered.graph.windows)
        self._lock = threading.RLock()
        self._ended: deque[PageTable] = deque()
        weakref.finalize(self, program.close).atexit = False

    @contextmanager
    def sequence(self) -> Iterator[PageTable]:
        table = self.pages.new_table()
        try:
            yield table
        finally:
            # The garbage collector may end an abandoned stream in the middle of a step, so the next step frees it.
            self._ended.append(table)

    @contextmanager
    def step(self, batch: Sequence[Feed]) -> Iterator[NDArray[np.float32]]:
        """Run at most `chunk` tokens. Gives the wanted logits, [rows, vocab], which are good until the block ends."""
        with self._lock:
            if self.program.closed:
                raise InferError("the model is closed. Load it again.")
            while self._ended:
                self.pages.release(self._ended.popleft())
            for feed in batch:
                self.pages.reserve(feed.table, len(feed.tokens))
            self._grow()
            self.program.run(body_table([Span(feed.tokens, feed.table.length, feed.table.pages) for feed in batch]))
            rows: list[int] = []
            end = 0
            for feed in batch:
                self.pages.commit(feed.table, len(feed.tokens))
                end += len(feed.tokens)
                rows += range(end - feed.wanted, end)
            yield self.program.logits(rows) if rows else np.empty((0, self.program.vocab), np.float32)

    def logits(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """[tokens, vocab], for a sequence of its own."""
        result = np.empty((len(tokens), self.program.vocab), np.float32)
        with self.sequence() as table:
            for start in range(0, len(tokens), self.chunk):
                chunk = tokens[start : start + self.chunk]
                with self.step([Feed(table, chunk, len(chunk))]) as logits:
                    result[start : start + len(chunk)] = logits
        return result

    def close(self) -> None:
        with self._lock:
            self.program.close()

    def _grow(self) -> None:
        """Double a cache that is too small, but not past what one full sequence needs until it must."""
        for kind, window in enumerate(self.program.lowered.graph.windows):
            needed, present = self.pages.extent[kind], self.program.page_counts[kind]
            if needed <= present:
                continue
            self.pages.shrink()  # A step that ran out of memory may have left its demand behind.
            needed, one_sequence = self.pages.extent[kind], most_pages(window, self.context, self.chunk)
            if needed > present:
                roomy = max(2 * present, needed, _FIRST_PAGES)
                try:
                    self.program.grow(kind, min(roomy, one_sequence) if needed <= one_sequence else roomy)
                except OutOfMemory:
                    self.program.grow(kind, needed)
