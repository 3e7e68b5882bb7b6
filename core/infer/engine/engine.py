"""Runs ragged batches of tokens through a program, and keeps its KV cache large enough."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

from infer.backend import DeviceLost
from infer.buffers import OutOfMemory
from infer.engine.growth import Growth
from infer.engine.media import Media
from infer.engine.pages import PageAllocator, PageTable
from infer.engine.sampling import Shortlist
from infer.errors import InferError
from infer.graph.program import Program
from infer.step import Move, Picks, Span, body_table, copy_table, head_table


@dataclass(frozen=True)
class Feed:
    """The next tokens of one sequence, and for how many of the last of them logits are wanted."""

    table: PageTable
    tokens: Sequence[int]
    wanted: int = 1
    picks: Sequence[Picks] = ()
    """If the engine `can_pick`: for each of those rows, a wish for only its best tokens, as a `Shortlist`."""
    media: Media | None = None
    """Of the whole sequence."""
    stride: int = 1
    """How far apart the wanted tokens are."""


class Engine:
    """Callers on any thread take turns, a step at a time."""

    def __init__(self, program: Program, context: int, host: Engine | None = None) -> None:
        """A `host` is the engine whose device it shares."""
        self.program, self.context, self._host = program, context, host
        self.chunk = program.lowered.body.max_rows
        self.can_pick = program.lowered.picks is not None
        self.lost: str | None = None
        """Why the device can no longer be used."""
        self.pages = PageAllocator(program.lowered.graph.windows, recurrent=bool(program.lowered.states))
        self.growth = Growth(program, self.pages, context)
        self.reclaimers: list[weakref.WeakMethod[Callable[[], bool]]] = []
        """Of its guests. Each gives back what memory it can, and says whether there was any."""
        self.evict: Callable[[], bool] = lambda: False
        """Drops an entry of the prefix cache, and says whether there was one."""
        self.guests: weakref.WeakSet[Engine] = weakref.WeakSet()
        self.lock: threading.RLock = host.lock if host else threading.RLock()
        self._ended: deque[PageTable] = deque()
        if host:
            host.guests.add(self)
        else:
            weakref.finalize(self, program.close).atexit = False

    @contextmanager
    def sequence(self) -> Iterator[PageTable]:
        table = self.pages.new_table()
        try:
            yield table
        finally:
            # The garbage collector may end an abandoned stream in the middle of a step, so the next step frees it.
            self._ended.append(table)

    def check_health(self) -> None:
        if self.program.closed:
            raise InferError("the model is closed. Load it again.")
        if self.lost:
            raise DeviceLost(self.lost)

    def room(self, depth: int) -> int:
        """The most tokens that a step may have, if its longest sequence already has `depth`."""
        return self.program.most_rows(depth + self.chunk)

    @contextmanager
    def step(self, batch: Sequence[Feed]) -> Iterator[Any]:
        """Run at most `room` tokens. Gives each wanted row's logits or shortlist, good until the block ends."""
        with self.turn():
            self._reserve(batch)
            results = self.run(batch)
            for feed in batch:
                self.pages.commit(feed.table, len(feed.tokens))
            yield results

    def fit(self) -> bool:
        """Bring the cache to the size that `pages` has promised, if there is room."""
        try:
            self.growth.grow()
        except OutOfMemory:
            return False
        return True

    def reclaim(self) -> bool:
        return any(reclaim() for reference in self.reclaimers if (reclaim := reference()))

    def copy(self, moves: Sequence[Move]) -> None:
        if moves:
            self.program.run(copies=copy_table(moves))

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Inside, the device is this thread's, and is sound."""
        with self.lock:
            self.check_health()
            while self._ended:
                self.pages.release(self._ended.popleft())
            try:
                yield
            except DeviceLost as error:
                self.lost = (self._host or self).lost = str(error)
                raise

    def close(self) -> None:
        with self.lock:
            self.program.close()

    def run(self, batch: Sequence[Feed]) -> Any:
        """The middle of `step`, for a caller whose `turn` it is, and who reserves and commits the pages."""
        spans, wanted, first = [], list[tuple[int, Picks | None, int]](), 0
        for feed in batch:
            spans.append(self._span(feed, first))
            counts = range(len(feed.tokens), 0, -feed.stride)[: feed.wanted][::-1]
            wanted += ((first + count - 1, picks, count) for count, picks in zip_longest(counts, feed.picks))
            first += len(feed.tokens)
        body = body_table(spans)

        most, parts = self.program.lowered.head.max_rows, []
        if not wanted:
            self.program.run(body=body)
        for start in range(0, len(wanted), most):
            rows, picks, extents = zip(*wanted[start : start + most], strict=True)
            self.program.run(**({} if start else {"body": body}), head=head_table(rows, picks, extents))
            parts.append(self._read(picks, copy=len(wanted) > most))
        if any(picks for _, picks, _ in wanted):
            return [result for part in parts for result in part]
        return parts[0] if len(parts) == 1 else np.concatenate([np.empty((0, self.program.width), np.float32), *parts])

    def _reserve(self, batch: Sequence[Feed]) -> None:
        while True:
            for feed in batch:
                self.pages.reserve(feed.table, len(feed.tokens))
            try:
                return self.growth.grow()
            except OutOfMemory:
                for feed in batch:
                    self.pages.unreserve(feed.table)
                if not (self.evict() or self.reclaim()):
                    raise

    def _span(self, feed: Feed, first_row: int) -> Span:
        """It also hands the device the rows that are given."""
        table, media = feed.table, feed.media
        if media is None:
            return Span(feed.tokens, table.length, table.pages, table.slot or 0)
        positions = range(table.length, table.length + len(feed.tokens))
        for name, offset, rows in media.rows_of(positions):
            self.program.give(name, first_row + offset, rows)
        runs = [run for run, _ in media.given]
        return Span(feed.tokens, table.length, table.pages, table.slot or 0, media.coordinates_of(positions), runs)

    def _read(self, picks: Sequence[Picks | None], *, copy: bool) -> Any:
        lowered = self.program.lowered
        if not any(picks):
            logits = self.program.read(lowered.graph.result, len(picks))
            return logits.copy() if copy else logits
        assert lowered.picks
        best = self.program.read(lowered.picks, len(picks)).reshape(len(picks), 2, -1).copy()
        logits = best if all(picks) else self.program.read(lowered.graph.result, len(picks)).copy()
        return [
            Shortlist(best[row, 0, : wish.count].astype(np.intp), best[row, 1, : wish.count]) if wish else logits[row]
            for row, wish in enumerate(picks)
        ]
