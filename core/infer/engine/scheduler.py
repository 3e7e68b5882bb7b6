"""Who runs in the next step, and with how many tokens. This is policy only: it has no device and no thread.

Sequences that are decoding go first, and prompts fill the rest of the step in order of arrival. When memory runs out,
the prefix cache gives way, and then the youngest job, which waits and is computed again. So the oldest always goes on.

A pipeline works on several steps at once. A job is in at most one of them, and never gives way while it is.
"""

from __future__ import annotations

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

_WORTH_A_MARK = 16
"""Fewer tokens are computed again in less time than the extra step takes."""


class KvMemory(Protocol):
    """What the scheduler needs of a device."""

    @property
    def pages(self) -> PageAllocator: ...

    def fit(self) -> bool: ...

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
    """Its recurrent state as it was, in case the draft is wrong."""


class Scheduler:
    def __init__(self, room: KvMemory, cache: PrefixCache, most_running: int) -> None:
        self._room, self._pages, self.cache, self._most_running = room, room.pages, cache, most_running
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        """From the oldest."""
        self.busy: set[Job] = set()
        """Those with a turn that has not been settled."""
        self.preemptions = 0
        self._must_drain = False
        """Whether memory has run out while some were busy. Nothing is planned until none is."""
        self._is_full = False
        """Whether a job has had to give way since the last one ended. None is let in meanwhile."""
        self._last_chance: Job | None = None

    def plan(self, rows: int, steps: int = 1) -> list[ScheduledChunk]:
        """At most `rows` tokens, with their pages reserved. It may be empty if a job has just been turned away.

        It leaves jobs for the others of so many `steps` that run at once.
        """
        self.retire()
        self._must_drain &= bool(self.busy)
        if self._must_drain:
            return []
        counts, most = {}, -(-min(len(self.running) + len(self.waiting), self._most_running) // steps)
        free = (job for job in self.running if job not in self.busy)
        for job in sorted(free, key=lambda job: len(job.tokens) <= job.prompt_tokens)[:most]:
            counts[job] = self._count(job, rows)
            rows -= counts[job]
        while rows and self.waiting and len(counts) < most and self._admit(job := self.waiting[0]):
            counts[job] = self._count(job, rows)
            rows -= counts[job]
        turns = []
        for job in list(self.running):
            if job.table and counts.get(job):
                count = self._count(job, counts[job])  # A later job may have given it a mark.
                is_next = count == len(job.tokens) - job.table.length == 1
                job.draft = job.draft[: rows if is_next and not self._is_full else 0]
                rows -= len(job.draft)
                turns += self._reserve(ScheduledChunk(job, job.table, count))
        self.busy.update(turn.job for turn in turns)
        return turns

    def settle(self, turn: ScheduledChunk, accepted: int) -> None:
        """The step has run, and so many tokens of the job's draft were right."""
        job, table, start = turn.job, turn.table, turn.table.length
        self.busy.discard(job)
        if turn.before and accepted < len(job.draft):
            # Recurrent state cannot be cut back, so the accepted tokens go through the next step again.
            table.slot, turn.before.slot = turn.before.slot, table.slot
        else:
            self._pages.commit(table, turn.count + accepted)
        if turn.before:
            self._pages.release(turn.before)
        job.draft = []
        if start < table.length and table.length in self._marks(job):
            self.cache.trim()
            if saved := self._fork(table, table.length, to_extend=False):
                self.cache.add(job.keys, saved)

    def abandon(self, turn: ScheduledChunk) -> None:
        """The step broke off, and may have left the job's state half written."""
        self.busy.discard(turn.job)
        if turn.before:
            self._pages.release(turn.before)
        self._send_back(turn.job)

    def clear(self) -> None:
        """Give back every page and slot. Jobs that were running start again."""
        self.retire()
        for job in reversed(self.running.copy()):
            self._send_back(job)
        while self.cache.evict():
            pass

    def retire(self) -> None:
        """Let go of the jobs that are over."""
        for job in [job for job in self.running if job.is_over and job not in self.busy]:
            assert job.table
            self.running.remove(job)
            if job.uses_cache and self.cache.budget and job.table.length and not job.error:
                self.cache.add(job.keys, job.table)
            else:
                self._pages.release(job.table)
            job.table, self._is_full, self._last_chance = None, False, None
        if any(job.is_over for job in self.waiting):
            self.waiting = deque(job for job in self.waiting if not job.is_over)

    def _count(self, job: Job, rows: int) -> int:
        assert job.table
        start = job.table.length
        return min(min((mark for mark in self._marks(job) if mark > start), default=len(job.tokens)) - start, rows)

    def _marks(self, job: Job) -> Sequence[int]:
        """Where the job's state must be saved, since it could not be had later."""
        saves = self._pages.forgets and job.uses_cache and self.cache.budget
        return [mark for mark in job.marks if mark >= _WORTH_A_MARK] if saves else ()

    def _admit(self, job: Job) -> bool:
        if self.running and (self._is_full or len(self.running) >= self._most_running):
            return False
        self._is_full &= job is self._last_chance
        if job.table is None and job.uses_cache and self.cache.budget and not self._resume(job):
            return False
        job.table = job.table or self._pages.new_table()
        if job.cached_tokens is None:
            job.cached_tokens = job.table.length
        self.running.append(self.waiting.popleft())
        return True

    def _resume(self, job: Job) -> bool:
        """Start from the longest prefix that anyone has. False if it is better to wait for one that is on its way."""
        keys = job.keys[: job.first_wanted]
        others = {Entry(other.keys, other.table): other for other in self.running if other.table and other.uses_cache}
        shared = {entry: common_length(entry.keys, keys) for entry in (*self.cache.entries, *others)}
        usable = {entry: self._pages.resumable(entry.table, length) for entry, length in shared.items()}
        if self._pages.recurrent:  # A step on its way has moved the state past the table's length.
            usable.update({entry: 0 for entry, other in others.items() if other in self.busy})
        best = max(usable, key=usable.__getitem__, default=None)
        length = usable[best] if best else 0

        for entry, other in others.items():
            if shared[entry] >= length + PAGE and shared[entry] > entry.table.length:
                other.marks.add(shared[entry])
                return False
        if (branch := max(shared.values(), default=0)) >= length + PAGE:
            job.marks.add(branch)  # Two requests have parted here, so a third may.
        if best and length:
            if best not in others:
                self.cache.touch(best)
            self.cache.trim(spare=best)
            while not (table := self._fork(best.table, length, to_extend=True)) and self.cache.entries[:1] not in (
                [],
                [best],
            ):
                self.cache.evict()
            job.table = table
        return True

    def _fork(self, table: PageTable, length: int, *, to_extend: bool) -> PageTable | None:
        fork, moves = self._pages.fork(table, length, to_extend=to_extend)
        try:
            if self._room.fit():
                self._room.copy(moves)
                return fork
        except BaseException:
            self._pages.release(fork)
            raise
        self._pages.release(fork)
        return None

    def _reserve(self, turn: ScheduledChunk) -> list[ScheduledChunk]:
        """The turn, unless its own job has had to give way."""
        job, table = turn.job, turn.table
        if pages_for(table.length + turn.count + len(job.draft)) > len(table.pages):
            self.cache.trim()
        while True:
            self._pages.reserve(table, turn.count + len(job.draft))
            if self._room.fit():
                break
            self._pages.unreserve(table)
            if job.draft:
                job.draft = []
            elif self.cache.evict() or self._room.reclaim():
                continue
            elif self.busy:
                self._must_drain = True
                return []
            else:
                self._preempt(youngest := self.running[-1])
                if youngest is job:
                    return []
        if job.draft and self._pages.recurrent:
            turn.before = self._fork(table, table.length, to_extend=False)
            job.draft = job.draft if turn.before else []
        return [turn]

    def _preempt(self, job: Job) -> None:
        self.preemptions += 1
        self._is_full = True
        self._send_back(job)
        if self.running:
            return
        # It was alone, but its pages may have lain scattered. It gets one more try, on a cache that is empty.
        if job is self._last_chance:
            job.fail(
                OutOfMemory(f"out of memory: there is no room for {len(job.tokens)} tokens. Use a smaller context.")
            )
            self._is_full = False
        self._last_chance, job.uses_cache = job, False

    def _send_back(self, job: Job) -> None:
        if job.table:
            self._pages.release(job.table)
            self.running.remove(job)
            self.waiting.appendleft(job)
            job.table, job.draft = None, []
