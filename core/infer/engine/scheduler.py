"""Who runs in the next step, and with how many tokens. This is policy only: it has no device and no thread.

Sequences that are decoding go first, and prompts fill the rest of the step in order of arrival. When memory runs out,
the prefix cache gives way, and then the youngest job, which waits and is computed again. So the oldest always goes on.

An image whose tokens attend to each other is never cut. If a step has too few rows left for it, it leads the next one.
A step runs the jobs of one adapter, or of the model itself, and those take turns.

A pipeline works on several steps at once. A job is in at most one of them, and never gives way while it is.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from infer.buffers import OutOfMemory
from infer.engine.job import Job
from infer.engine.pages import PageAllocator, PageTable
from infer.engine.prefix_cache import Entry, PrefixCache, common_length
from infer.step import Move
from infer.tensor import PAGE, pages_for

_MIN_SAVED_TOKENS = 16
"""Fewer tokens are computed again in less time than the extra step takes."""


class KvMemory(Protocol):
    """The KV cache of a device, as the scheduler uses it."""

    @property
    def pages(self) -> PageAllocator: ...

    def fit(self) -> bool:
        """Grows the cache to hold the pages that have been reserved. Returns whether there was memory for that."""

    def reclaim(self) -> bool:
        """Take back memory that others can do without, if they have any."""

    def copy(self, moves: Sequence[Move]) -> None: ...


@dataclass
class ScheduledChunk:
    """A job's part in one step: `count` of its tokens from `table.length` on, and then its draft."""

    job: Job
    table: PageTable
    count: int
    before: PageTable | None = None
    """Its recurrent state as it was, in case a draft that cannot be logged is wrong."""
    is_logged: bool = False
    """Whether the draft goes to the slot's log, and leaves the recurrent state alone."""


class Scheduler:
    """The queues of waiting and running jobs, with chunked prefill, prefix caching and preemption."""

    def __init__(self, memory: KvMemory, cache: PrefixCache, max_running: int, long_after: int | None = None) -> None:
        """A job with more than `long_after` tokens is computed as a long sequence."""
        self._long_after = long_after
        self._memory = memory
        self._pages = memory.pages
        self.cache = cache
        self._max_running = max_running
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        """The oldest comes first."""
        self.in_flight: set[Job] = set()
        """The jobs that are in a step whose results have not come back."""
        self.preemptions = 0
        self._must_drain = False
        """Whether memory has run out while some were in flight. Nothing is planned until none is."""
        self._is_full = False
        """Whether a job has had to give way since the last one ended. None is let in meanwhile."""
        self._retried: Job | None = None
        self.adapter = 0
        """The adapter whose turn it is."""

    def next_turn(self) -> None:
        """Gives the next step to the next adapter that has a job running, or the first one that waits."""
        self.retire()
        adapters = sorted({job.adapter for job in (*self.running, *itertools.islice(self.waiting, 1))})
        self.adapter = next((each for each in adapters if each > self.adapter), min(adapters, default=0))

    def plan(self, rows: int, steps: int = 1, *, drafts_take_rows: bool = True) -> list[ScheduledChunk]:
        """At most `rows` tokens, with their pages reserved. It may be empty if a job has just been turned away.

        It leaves jobs for the others of so many `steps` that run at once. The drafts of multi-step decode take
        no rows, since each of their tokens has a step of its own.
        """
        self.retire()
        self._must_drain &= bool(self.in_flight)
        if self._must_drain:
            return []
        if self._long_after:
            self._restart_long_jobs(self._long_after)
        counts: dict[Job, int] = {}
        max_jobs = -(-min(len(self.running) + len(self.waiting), self._max_running) // steps)
        budget = rows
        ready = (job for job in self.running if job.adapter == self.adapter and job not in self.in_flight)
        for job in sorted(ready, key=_priority)[:max_jobs]:
            if _fits(job, budget, is_first=budget == rows):
                counts[job] = self._tokens_within(job, budget, is_first=budget == rows)
                budget = max(budget - counts[job], 0)
        while budget and self.waiting and len(counts) < max_jobs:
            job = self.waiting[0]
            if job.adapter != self.adapter or not (_fits(job, budget, is_first=budget == rows) and self._admit(job)):
                break
            counts[job] = self._tokens_within(job, budget, is_first=budget == rows)
            budget = max(budget - counts[job], 0)
        chunks = []
        for job in list(self.running):
            if job.table and counts.get(job):
                count = self._tokens_for(job, counts[job])  # A later job may have given it a branch point.
                is_decoding = count == len(job.tokens) - job.table.length == 1
                if self._is_full or not is_decoding:
                    job.draft = []
                elif drafts_take_rows:
                    job.draft = job.draft[:budget]
                    budget -= len(job.draft)
                chunks += self._reserve(ScheduledChunk(job, job.table, count), may_log=drafts_take_rows)
        self.in_flight.update(chunk.job for chunk in chunks)
        return chunks

    def settle(self, chunk: ScheduledChunk, accepted: int) -> None:
        """The step has run, and so many tokens of the job's draft were right."""
        job = chunk.job
        table = chunk.table
        start = table.length
        self.in_flight.discard(job)
        if chunk.before and accepted < len(job.draft):
            # Recurrent state cannot be cut back, so the accepted tokens go through the next step again.
            table.slot, chunk.before.slot = chunk.before.slot, table.slot
        else:
            self._pages.commit(table, chunk.count + accepted, accepted if chunk.is_logged else 0)
        if chunk.before:
            self._pages.release(chunk.before)
        job.draft = []
        if start < table.length and table.length in self._save_points(job):
            self.cache.trim()
            saved = self._fork(table, table.length, to_extend=False)
            if saved:
                self.cache.add(job.keys, saved, can_be_stored=job.can_be_stored)

    def abandon(self, chunk: ScheduledChunk) -> None:
        """The step broke off, and may have left the job's state half written."""
        self.in_flight.discard(chunk.job)
        if chunk.before:
            self._pages.release(chunk.before)
        self._requeue(chunk.job)

    def clear(self) -> None:
        """Give back every page and slot. Jobs that were running start again."""
        self.retire()
        for job in reversed(self.running.copy()):
            self._requeue(job)
        while self.cache.evict():
            pass

    def retire(self) -> None:
        """Let go of the jobs that are over."""
        for job in [job for job in self.running if job.is_over and job not in self.in_flight]:
            assert job.table
            self.running.remove(job)
            if job.uses_cache and self.cache.budget and job.table.length and not job.error:
                self.cache.add(job.keys, job.table, can_be_stored=job.can_be_stored)
            else:
                self._pages.release(job.table)
            job.table = None
            self._is_full = False
            self._retried = None
        if any(job.is_over for job in self.waiting):
            self.waiting = deque(job for job in self.waiting if not job.is_over)

    def _tokens_within(self, job: Job, budget: int, *, is_first: bool) -> int:
        """As `_tokens_for`, but only the job that leads a step may pass the budget to finish an image."""
        count = self._tokens_for(job, budget)
        return count if count <= budget or is_first else 0

    def _restart_long_jobs(self, long_after: int) -> None:
        """What was computed for a short sequence is of no use once it is long, so no draft may pass that length."""
        for job in (*reversed(self.running), *self.waiting):
            if job.is_long or job in self.in_flight:
                continue
            if len(job.tokens) > long_after:
                self._requeue(job)
                job.become_long()
            else:
                del job.draft[long_after - len(job.tokens) :]

    def _tokens_for(self, job: Job, budget: int) -> int:
        """How many tokens the job runs next. A chunk ends where the job's state is to be saved."""
        assert job.table
        start = job.table.length
        if start + 1 == len(job.tokens) and budget:
            return 1
        end = min((point for point in self._save_points(job) if point > start), default=len(job.tokens))
        if job.can_chunk:
            end = min(end, start + budget)
        return (job.media.step_end(start, end) if job.media else end) - start

    def _save_points(self, job: Job) -> Sequence[int]:
        """Where the job's state must be saved, since it could not be had later."""
        saves = self._pages.forgets and job.uses_cache and self.cache.budget
        points = (_last_boundary(job, point) for point in job.branch_points)
        return [point for point in points if point >= _MIN_SAVED_TOKENS] if saves else ()

    def _admit(self, job: Job) -> bool:
        if self.running and (self._is_full or len(self.running) >= self._max_running):
            return False
        self._is_full &= job is self._retried
        if job.table is None and job.uses_cache and self.cache.budget and not self._resume(job):
            return False
        job.table = job.table or self._pages.new_table()
        job.table.is_long = job.is_long
        if job.cached_tokens is None:
            job.cached_tokens = job.table.length
        self.running.append(self.waiting.popleft())
        return True

    def _resume(self, job: Job) -> bool:
        """Start from the longest prefix that anyone has. False if it is better to wait for one that is on its way."""
        keys = job.keys[: job.first_wanted]
        others = {Entry(other.keys, other.table): other for other in self.running if other.table and other.uses_cache}
        shared = {
            entry: _last_boundary(job, common_length(entry.keys, keys)) for entry in (*self.cache.entries, *others)
        }
        usable = {entry: self._pages.resumable(entry.table, length) for entry, length in shared.items()}
        if self._pages.recurrent:  # A step on its way has moved the state past the table's length.
            usable.update({entry: 0 for entry, other in others.items() if other in self.in_flight})
        best = max(usable, key=usable.__getitem__, default=None)
        length = usable[best] if best else 0

        for entry, other in others.items():
            if shared[entry] >= length + PAGE and shared[entry] > entry.table.length:
                other.branch_points.add(shared[entry])
                return False
        store = self.cache.store if job.can_be_stored else None
        stored = store.matches(keys) if store else ()
        best_stored = max(stored, key=lambda match: match.usable, default=None)
        if store and best_stored and best_stored.usable >= length + PAGE:
            self.cache.trim()
            job.table = store.restore(best_stored)  # It may evict any entry.
        branch = max((*shared.values(), *(match.shared for match in stored)), default=0)
        if branch >= (job.table.length if job.table else length) + PAGE:
            job.branch_points.add(branch)  # Two requests have parted here, so a third may.
        if best and length and not job.table and (best in others or best in self.cache.entries):
            if best not in others:
                self.cache.touch(best)
            self.cache.trim(spare=best)
            job.table = self._fork(best.table, length, to_extend=True)
            while not job.table and self.cache.entries and self.cache.entries[0] is not best:
                self.cache.evict()
                job.table = self._fork(best.table, length, to_extend=True)
        return True

    def _fork(self, table: PageTable, length: int, *, to_extend: bool) -> PageTable | None:
        fork, moves = self._pages.fork(table, length, to_extend=to_extend)
        try:
            if self._memory.fit():
                self._memory.copy(moves)
                return fork
        except BaseException:
            self._pages.release(fork)
            raise
        self._pages.release(fork)
        return None

    def _reserve(self, chunk: ScheduledChunk, *, may_log: bool) -> list[ScheduledChunk]:
        """Reserves the chunk's pages, and returns it unless its own job has had to be preempted."""
        job = chunk.job
        table = chunk.table
        if pages_for(table.length + chunk.count + len(job.draft)) > len(table.pages):
            self.cache.trim()
        while True:
            self._pages.reserve(table, chunk.count + len(job.draft))
            if self._memory.fit():
                break
            self._pages.unreserve(table)
            if job.draft:
                job.draft = []
            elif self.cache.evict() or self._memory.reclaim():
                continue
            elif self.in_flight:
                self._must_drain = True
                return []
            else:
                youngest = self.running[-1]
                self._preempt(youngest)
                if youngest is job:
                    return []
        chunk.is_logged = may_log and 0 < len(job.draft) <= self._pages.log
        if job.draft and self._pages.recurrent and not chunk.is_logged:
            chunk.before = self._fork(table, table.length, to_extend=False)
            job.draft = job.draft if chunk.before else []
        return [chunk]

    def _preempt(self, job: Job) -> None:
        self.preemptions += bool(job.table and job.table.length)  # One that has not begun loses nothing.
        self._is_full = True
        self._requeue(job)
        if self.running:
            return
        # It was alone, but its pages may have lain scattered. It gets one more try, on a cache that is empty.
        if job is self._retried:
            job.fail(
                OutOfMemory(f"out of memory: there is no room for {len(job.tokens)} tokens. Use a smaller context.")
            )
            self._is_full = False
        self._retried = job
        job.uses_cache = False

    def _requeue(self, job: Job) -> None:
        if job.table:
            self._pages.release(job.table)
            self.running.remove(job)
            self.waiting.appendleft(job)
            job.table = None
            job.draft = []


def _priority(job: Job) -> tuple[bool, bool]:
    """A job that has come to an image which cannot be cut goes first, and then those that are decoding."""
    assert job.table
    is_at_image = _last_boundary(job, job.table.length + 1) <= job.table.length
    return not is_at_image, len(job.tokens) <= job.prompt_tokens


def _last_boundary(job: Job, position: int) -> int:
    return job.media.last_boundary(position) if job.media else position


def _fits(job: Job, budget: int, *, is_first: bool) -> bool:
    """A job that cannot be chunked waits for a step that has space for all of it, or that it can lead."""
    return job.can_chunk or is_first or len(job.tokens) <= budget
