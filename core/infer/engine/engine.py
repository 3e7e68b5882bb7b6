"""Runs ragged batches of tokens through a program, and keeps its KV cache large enough."""

from __future__ import annotations

import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from infer.backend import DeviceLost
from infer.buffers import OutOfMemory
from infer.engine.kv_growth import KvGrowth
from infer.engine.media import Media
from infer.engine.pages import PageAllocator, PageTable
from infer.errors import InferError, UsageError
from infer.forking import USE_SPAWN, check_process, keep_for_ever, repair_after_fork
from infer.ops.sampling_table import SamplingRequest, packed_masks, with_sampling
from infer.runtime.executor import Executor, Floats, HeadInputs, HeadOutput, StepInputs
from infer.runtime.portion import Portion
from infer.runtime.program import Program
from infer.step import SLOTS, Move, Span, body_table, copy_table, head_table


@dataclass(frozen=True)
class BatchEntry:
    """The next tokens of one sequence, and for how many of the last of them logits are wanted."""

    table: PageTable
    tokens: Sequence[int]
    wanted: int = 1
    sampling: Sequence[SamplingRequest] = ()
    """If the engine `has_sampler`, a request for each of those rows. It then gives a token in place of logits."""
    media: Media | None = None
    """The images of the sequence, in this step or not."""
    stride: int = 1
    """How far apart the wanted tokens are."""
    drafted: int = 0
    """So many of the last tokens are a draft, which goes to the log and not into the recurrent state."""
    keeps_hidden: bool = False
    """Whether to leave the wanted rows' hidden states in the table, for a multi-token head, if they are few."""
    second_text: int | None = None
    """If the sequence is a pair of texts, the position from which tokens have the type 1."""
    first_pooled: int = 0
    """The first position that pooling takes in."""
    adapter: int = 0
    """Which of the engine's programs runs it. It is the same for a whole batch."""


class _WantedRow(NamedTuple):
    """A row of the body that goes on to the head."""

    source: int
    extent: int
    """How many rows of its sequence end at it."""
    request: SamplingRequest | None
    table: PageTable
    position: int


class Engine:
    """Runs steps of a program, and owns its pages. Any thread may use it, one step at a time."""

    def __init__(
        self,
        program: Executor,
        context: int,
        host: Engine | None = None,
        portions: Sequence[Portion] = (),
        prefill_chunk: int | None = None,
    ) -> None:
        """A `host` is the engine whose device it shares. A program may hold more than `prefill_chunk`, for an image."""
        self.program = program
        self.programs = {0: program}
        """The model's own, and then by its number that of each adapter, which works on the same pages."""
        self._last_adapter = 0
        self.context = context
        self.portions = portions
        self._host = host
        self.chunk = program.capacity.body_buckets[-1]
        self._prefill_chunk = prefill_chunk or self.chunk
        self.has_sampler = program.capacity.has_sampler
        self.width = program.graph.result.width
        self.has_pooling = program.graph.has_pooling
        self.takes_whole_sequences = program.graph.needs_whole_sequence
        self.lost: str | None = None
        """Why the device can no longer be used."""
        recurrent = SLOTS in program.cache_counts
        self.pages = PageAllocator(program.graph.windows, recurrent=recurrent, log=program.graph.logged_tokens)
        self.growth = KvGrowth(program, self.pages, context)
        self.reclaimers: list[weakref.WeakMethod[Callable[[], bool]]] = []
        """One for a draft model or a vision tower. Each frees what memory it can, and says whether there was any."""
        self.evict: Callable[[], bool] = lambda: False
        """Drops an entry of the prefix cache, and says whether there was one."""
        self.auxiliaries: weakref.WeakSet[Engine] = weakref.WeakSet()
        self.lock: threading.RLock = host.lock if host else threading.RLock()
        self._ended: deque[PageTable] = deque()
        self._latest_results: Callable[[], Callable[[], Any] | None] = lambda: None
        """A weak reference to the function that the latest `start` returned."""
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
        """The program, for the tools that look inside a forward. They need it to run in this process."""
        if not isinstance(self.program, Program):
            raise UsageError("the model runs in stages, in other processes. Load it in this one to look inside it.")
        return self.program

    @property
    def has_had_adapters(self) -> bool:
        return self._last_adapter > 0

    def add_adapter(self, program: Executor) -> int:
        """A number is never used again, since the prefix cache knows an adapter by it."""
        self._last_adapter += 1
        self.programs[self._last_adapter] = program
        return self._last_adapter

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

    def is_long(self, tokens: int) -> bool:
        """Whether the model computes a sequence of so many tokens as a long one."""
        long_after = self.program.graph.long_after
        return long_after is not None and tokens > long_after

    def token_budget(self, depth: int) -> int:
        """The most tokens that a step may have, if its longest sequence already has `depth`."""
        return min(self.program.max_step_rows(depth + self.chunk), self._prefill_chunk)

    @contextmanager
    def step(self, batch: Sequence[BatchEntry]) -> Iterator[Any]:
        """Run at most `token_budget` tokens. Gives each wanted row's logits or token, good until the block ends."""
        with self.locked():
            unread = self._latest_results()
            if unread:  # The batcher may have left a step running, whose results this one would overwrite.
                unread()
            self._reserve(batch)
            results = self.start(batch)()
            for entry in batch:
                self.pages.commit(entry.table, len(entry.tokens))
            yield results

    def fit(self) -> bool:
        """Bring the cache to the size that `pages` has promised, if the memory allows."""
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
    def locked(self) -> Iterator[None]:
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
        """The middle of `step`, for a caller who has it `locked`, and who reserves and commits the pages.

        The function waits for the results. As many steps as the program's `max_in_flight` may be started before that.
        """
        external: list[tuple[str, int, Floats]] = []
        wanted: list[_WantedRow] = []
        first = 0
        for entry in batch:
            entry.table.hidden.clear()
            entry.table.is_long |= self.is_long(entry.table.length + len(entry.tokens))
            if entry.media:
                positions = range(entry.table.length, entry.table.length + len(entry.tokens))
                external += ((name, first + offset, rows) for name, offset, rows in entry.media.rows_of(positions))
            counts = range(len(entry.tokens), 0, -entry.stride)[: entry.wanted][::-1]
            for count, request in zip_longest(counts, entry.sampling):
                position = entry.table.length + count - 1
                extent = min(count, position + 1 - entry.first_pooled)
                wanted.append(_WantedRow(first + count - 1, extent, request, entry.table, position))
            first += len(entry.tokens)

        # Rows that need their logits go first, so that no others are read back with them.
        ordered = sorted(wanted, key=lambda row: row.request is not None)
        program = self.programs[batch[0].adapter]
        most = program.capacity.head_buckets[-1]
        heads = [self._head_inputs(ordered[start : start + most]) for start in range(0, len(ordered), most)]
        outputs = program.start(StepInputs(body_table(list(map(span_of, batch))), heads, external))

        @functools.cache
        def results() -> Any:
            if program.graph.hidden and len(heads) == 1 and any(entry.keeps_hidden for entry in batch):
                _keep_hidden(program, ordered)
            return self._results(outputs(), wanted)

        self._latest_results = weakref.ref(results)
        return results

    def can_multi_step(self, rows: int, adapter: int = 0) -> bool:
        program = self.programs[adapter]
        return isinstance(program, Program) and program.can_multi_step(rows)

    def start_multi_step(self, batch: Sequence[BatchEntry]) -> Callable[[], list[list[int]]]:
        """As `start`, for entries of one token, with one request that has a random number for each of several steps.

        The function gives each entry's tokens, one from each step.
        """
        requests = [entry.sampling[0] for entry in batch]
        head = with_sampling(head_table(range(len(batch))), requests)
        for entry in batch:
            entry.table.hidden.clear()
        program = self.programs[batch[0].adapter]
        assert isinstance(program, Program)
        return program.start_multi_step(body_table(list(map(span_of, batch))), head, len(requests[0].uniforms))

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
            for entry in batch:
                self.pages.reserve(entry.table, len(entry.tokens))
            try:
                return self.growth.grow()
            except OutOfMemory:
                for entry in batch:
                    self.pages.unreserve(entry.table)
                if not (self.evict() or self.reclaim()):
                    raise

    def _head_inputs(self, rows: Sequence[_WantedRow]) -> HeadInputs:
        sources, extents, requests, *_ = zip(*rows, strict=True)
        table = head_table(sources, extents)
        if requests[-1] is None:
            return HeadInputs(table, len(rows))
        logit_rows = sum(request is None for request in requests)
        return HeadInputs(with_sampling(table, requests), logit_rows, packed_masks(requests, self.width))

    def _results(self, outputs: Sequence[HeadOutput], wanted: Sequence[_WantedRow]) -> Any:
        parts = [logits for logits, _ in outputs if logits is not None]
        logits = parts[0] if len(parts) == 1 else np.concatenate([np.empty((0, self.width), np.float32), *parts])
        if len(logits) == len(wanted):
            return logits
        rows = iter(logits)
        tokens = (token for _, sampled in outputs for token in sampled)
        return [next(tokens if row.request else rows) for row in wanted]


def _keep_hidden(program: Executor, rows: Sequence[_WantedRow]) -> None:
    assert isinstance(program, Program) and program.graph.hidden
    for row, hidden in zip(rows, program.read(program.graph.hidden, len(rows)).copy(), strict=True):
        row.table.hidden[row.position] = hidden


def span_of(entry: BatchEntry) -> Span:
    table = entry.table
    media = entry.media
    coordinates = media.coordinates_of(range(table.length, table.length + len(entry.tokens))) if media else None
    external = [run for run, _ in media.external] if media else ()
    slot = table.slot or 0
    return Span(
        entry.tokens,
        table.length,
        table.pages,
        slot,
        coordinates,
        external,
        table.logged,
        entry.drafted,
        entry.second_text,
        table.is_long,
    )
