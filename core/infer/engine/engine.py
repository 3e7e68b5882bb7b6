"""Runs ragged batches of tokens through a program, and keeps its KV cache large enough."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import numpy as np

from infer.backend import DeviceLost
from infer.buffers import OutOfMemory
from infer.engine.kv_growth import Growth
from infer.engine.media import Media
from infer.engine.pages import PageAllocator, PageTable
from infer.engine.sampling import TopKResult
from infer.errors import InferError, UsageError
from infer.forking import USE_SPAWN, check_process, keep_for_ever, repair_after_fork
from infer.runtime.executor import Executor, Floats, HeadInputs, HeadOutput, StepInputs
from infer.runtime.program import Program
from infer.step import SLOTS, Move, SamplingParams, Span, TopKRequest, body_table, copy_table, head_table

if TYPE_CHECKING:
    from infer.runtime.portion import Portion


@dataclass(frozen=True)
class BatchEntry:
    """The next tokens of one sequence, and for how many of the last of them logits are wanted."""

    table: PageTable
    tokens: Sequence[int]
    wanted: int = 1
    picks: Sequence[TopKRequest] = ()
    """If the engine `has_top_k`: for each of those rows, a wish for only its best tokens, as a `TopKResult`."""
    media: Media | None = None
    """Of the whole sequence."""
    stride: int = 1
    """How far apart the wanted tokens are."""


class Engine:
    """Callers on any thread take turns, a step at a time."""

    def __init__(
        self, program: Executor, context: int, host: Engine | None = None, portions: Sequence[Portion] = ()
    ) -> None:
        """A `host` is the engine whose device it shares."""
        self.program, self.context, self._host, self.portions = program, context, host, portions
        self.chunk, self.has_top_k = program.capacity.body_buckets[-1], program.capacity.has_top_k
        self.width, self.pools = program.graph.result.width, program.graph.pools
        self.takes_whole_sequences = program.graph.needs_whole_sequence
        self.lost: str | None = None
        """Why the device can no longer be used."""
        self.pages = PageAllocator(program.graph.windows, recurrent=SLOTS in program.counts)
        self.growth = Growth(program, self.pages, context)
        self.reclaimers: list[weakref.WeakMethod[Callable[[], bool]]] = []
        """Of its guests. Each gives back what memory it can, and says whether there was any."""
        self.evict: Callable[[], bool] = lambda: False
        """Drops an entry of the prefix cache, and says whether there was one."""
        self.auxiliaries: weakref.WeakSet[Engine] = weakref.WeakSet()
        self.lock: threading.RLock = host.lock if host else threading.RLock()
        self._ended: deque[PageTable] = deque()
        self._is_parents = False
        """Whether the program belongs to the process that this one was forked from, and must be left alone."""
        if host:
            host.auxiliaries.add(self)
        else:
            self._finalizer = weakref.finalize(self, program.close)
            self._finalizer.atexit = False
            repair_after_fork(self)

    @property
    def local(self) -> Program:
        """For the tools that look inside a forward."""
        if not isinstance(self.program, Program):
            raise UsageError("the model runs in stages, in other processes. Load it in this one to look inside it.")
        return self.program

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
        check_process()

    def room(self, depth: int) -> int:
        """The most tokens that a step may have, if its longest sequence already has `depth`."""
        return self.program.most_rows(depth + self.chunk)

    @contextmanager
    def step(self, batch: Sequence[BatchEntry]) -> Iterator[Any]:
        """Run at most `room` tokens. Gives each wanted row's logits or shortlist, good until the block ends."""
        with self.turn():
            self._reserve(batch)
            results = self.start(batch)()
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
            self.program.copy(copy_table(moves))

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
            if not self._is_parents:
                self.program.close()

    def after_fork(self) -> None:
        """The child goes on with a model that was idle on the processor. Any other is lost to it."""
        reason = self._why_lost_to_a_child()
        if reason:
            self._finalizer.detach()
            keep_for_ever(self.program)  # A driver's destructors would wait for threads that only the parent has.
        lock = threading.RLock()
        for engine in (self, *self.auxiliaries):
            engine.lock = lock
            if reason:
                engine.lost = reason
                engine._is_parents = True

    def start(self, batch: Sequence[BatchEntry]) -> Callable[[], Any]:
        """The middle of `step`, for a caller whose `turn` it is, and who reserves and commits the pages.

        The function waits for the results. As many steps as the program's `depth` may be started before that.
        """
        spans, given, wanted, first = (
            [],
            list[tuple[str, int, Floats]](),
            list[tuple[int, TopKRequest | None, int]](),
            0,
        )
        for feed in batch:
            spans.append(_span(feed))
            if feed.media:
                positions = range(feed.table.length, feed.table.length + len(feed.tokens))
                given += ((name, first + offset, rows) for name, offset, rows in feed.media.rows_of(positions))
            counts = range(len(feed.tokens), 0, -feed.stride)[: feed.wanted][::-1]
            wanted += ((first + count - 1, picks, count) for count, picks in zip_longest(counts, feed.picks))
            first += len(feed.tokens)

        most, heads, wishes = self.program.capacity.head_buckets[-1], [], []
        for start in range(0, len(wanted), most):
            rows, picks, extents = zip(*wanted[start : start + most], strict=True)
            heads.append(HeadInputs(head_table(rows, picks, extents), logits=not all(picks), picks=any(picks)))
            wishes.append(picks)
        answers = self.program.start(StepInputs(body_table(spans), heads, given))
        return lambda: self._results(answers(), wishes)

    def can_multi_step(self, rows: int) -> bool:
        return isinstance(self.program, Program) and self.program.can_multi_step(rows)

    def start_multi_step(
        self, batch: Sequence[BatchEntry], sampling_params: Sequence[SamplingParams]
    ) -> Callable[[], tuple[list[TopKResult | Floats], list[list[int]]]]:
        """As `start`, with a step for each of the feeds' tokens. The device chooses all but the first of those itself.

        The function also gives each feed's choices, one from each step.
        """
        spans = list(map(_span, batch))
        bodies = [body_table([span.only(n) for span in spans]) for n in range(len(spans[0].tokens))]
        wait = self.local.start_multi_step(
            bodies, head_table(range(len(batch)), [feed.picks[0] for feed in batch]), sampling_params
        )

        def results() -> tuple[list[TopKResult | Floats], list[list[int]]]:
            picks, tokens = wait()
            return self._results([(None, rows) for rows in picks], [feed.picks for feed in batch]), tokens

        return results

    def _why_lost_to_a_child(self) -> str | None:
        program = self.program
        if not isinstance(program, Program) or any(
            each.info.is_remote for each in program.partitioned.devices.values()
        ):
            return f"a model on a GPU or a cluster cannot be used in a forked process. {USE_SPAWN}."
        if not self.lock.acquire(blocking=False):
            return (
                "this process was forked while another thread was running the model, which is left in the middle of "
                "a step. Load the model again here, or fork while it is idle."
            )
        self.lock.release()
        return None

    def _reserve(self, batch: Sequence[BatchEntry]) -> None:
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

    def _results(self, answers: Sequence[HeadOutput], wishes: Sequence[Sequence[TopKRequest | None]]) -> Any:
        if any(map(any, wishes)):
            return [result for answer, picks in zip(answers, wishes, strict=True) for result in _picked(answer, picks)]
        parts = [logits for logits, _ in answers if logits is not None]
        return parts[0] if len(parts) == 1 else np.concatenate([np.empty((0, self.width), np.float32), *parts])


def _span(feed: BatchEntry) -> Span:
    table, media = feed.table, feed.media
    if media is None:
        return Span(feed.tokens, table.length, table.pages, table.slot or 0)
    coordinates = media.coordinates_of(range(table.length, table.length + len(feed.tokens)))
    return Span(feed.tokens, table.length, table.pages, table.slot or 0, coordinates, [run for run, _ in media.given])


def _picked(answer: HeadOutput, wishes: Sequence[TopKRequest | None]) -> Iterator[TopKResult | Floats]:
    logits, picks = answer
    for row, wish in enumerate(wishes):
        if wish and picks is not None:
            tokens, scores = picks[row].reshape(2, -1)[:, : wish.count]
            yield TopKResult(tokens.astype(np.intp), scores)
        else:
            assert logits is not None
            yield logits[row]
