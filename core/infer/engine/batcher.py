"""Continuous batching. There is no thread of its own: whoever is waiting for a result takes the next step for all."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from infer.backend import DeviceLost
from infer.buffers import OutOfMemory
from infer.engine.engine import BatchEntry, Engine
from infer.engine.interrupts import uninterrupted
from infer.engine.job import Job
from infer.engine.multi_step import MultiStepDecode
from infer.engine.prefix_cache import PrefixCache
from infer.engine.scheduler import ScheduledChunk, Scheduler
from infer.engine.speculation import Speculator
from infer.errors import InferError
from infer.forking import repair_after_fork
from infer.settings import Settings


@dataclass(frozen=True)
class Load:
    """How busy a model is. The last five count from its start."""

    running: int
    waiting: int
    preemptions: int
    draft_tokens: int
    accepted_tokens: int
    expert_hits: int = 0
    """Chosen experts that were in the device's cache, counted once in a layer and step."""
    expert_misses: int = 0


@dataclass
class _Flight:
    """A batch whose results have not been taken."""

    turns: deque[ScheduledChunk]
    started: float
    feeds: Sequence[BatchEntry] = ()
    results: Callable[[], Any] = tuple


class Batcher:
    def __init__(self, engine: Engine, settings: Settings, speculator: Speculator | None = None) -> None:
        self.engine, self.speculator = engine, speculator
        units = engine.program.capacity.unit_bytes
        self.scheduler = Scheduler(engine, PrefixCache(engine.pages, units, settings.prefix_cache), settings.sequences)
        engine.evict = self.scheduler.cache.evict
        self._multi_step = MultiStepDecode(engine)
        self._arrived: deque[Job] = deque()
        self._flights: deque[_Flight] = deque()
        self._changed, self._leading = threading.Condition(), threading.Lock()
        repair_after_fork(self)

    def after_fork(self) -> None:
        """The parent's requests are answered in the parent, so the child spends no step on them."""
        self._changed = threading.Condition()
        self._leading = threading.Lock()
        for job in (*self.scheduler.running, *self.scheduler.waiting, *self._arrived):
            if not job.is_over:
                job.fail(InferError("the request was made before this process was forked. Make it again here."))

    @property
    def load(self) -> Load:
        queues = self.scheduler.running.copy(), (*self.scheduler.waiting.copy(), *self._arrived.copy())
        running, waiting = (sum(not job.is_over for job in jobs) for jobs in queues)
        drafts = (self.speculator.drafted, self.speculator.accepted) if self.speculator else (0, 0)
        return Load(running, waiting, self.scheduler.preemptions, *drafts, *self.engine.program.expert_counts())

    @contextmanager
    def submitted(self, jobs: Sequence[Job]) -> Iterator[None]:
        """Inside, the jobs take part in every step. Leaving takes no lock, so the garbage collector may do it."""
        try:
            self._arrived.extend(jobs)
            yield
        finally:
            for job in jobs:
                job.is_over = True

    def finish(self, jobs: Sequence[Job]) -> None:
        with self.submitted(jobs):
            for job in jobs:
                self.wait(job)
                job.raise_error()

    def wait(self, job: Job, has_news: Callable[[], object] = bool) -> None:
        """Until the job is over, or has news."""
        while not (job.is_over or has_news()):
            if not self._lead():
                with self._changed:
                    if self._leading.locked() and not (job.is_over or has_news()):
                        self._changed.wait()

    def _lead(self) -> bool:
        """Take a step, unless another thread is doing so."""
        leading = self._leading
        with uninterrupted():
            if not leading.acquire(blocking=False):
                return False
            try:
                self.step()
            finally:
                leading.release()
                with self._changed:
                    self._changed.notify_all()
        return True

    def step(self) -> None:
        """Start a batch, and finish the oldest unless the program can take one more and there may be jobs for it."""
        with self.engine.turn():
            try:
                has_started = self._start()
                if self._flights and not (has_started and len(self._flights) < self.engine.program.depth):
                    self._finish_oldest()
            except BaseException:
                while self._flights:
                    self._abandon(self._flights.pop().turns)
                raise
            finally:
                self.scheduler.retire()

    def _start(self) -> bool:
        started, scheduler = time.perf_counter(), self.scheduler
        while self._arrived:
            scheduler.waiting.append(self._arrived.popleft())
        free = [job for job in scheduler.running if not (job.is_over or job in scheduler.busy)]
        depth = max((len(job.tokens) for job in (*scheduler.running, *self._next_up())), default=0)
        rows = self.engine.room(depth)
        if self.speculator:
            self.speculator.draft(free)
        else:
            self._multi_step.draft(free, rows)
        turns = deque(scheduler.plan(rows, self.engine.program.depth))
        self._flights.append(flight := _Flight(turns, started))
        if not all(self._has_images(turn) for turn in turns):
            self._look_alone()
            return False
        for turn in [turn for turn in turns if turn.job.is_over]:
            turns.remove(turn)
            scheduler.abandon(turn)
        if not turns:
            self._flights.pop()
            return False
        is_burst = not self.speculator and self._multi_step.agree(turns)
        flight.feeds = list(map(self._feed, turns))
        flight.results = self._multi_step.start(turns, flight.feeds) if is_burst else self.engine.start(flight.feeds)
        return True

    def _abandon(self, turns: deque[ScheduledChunk]) -> None:
        while turns:
            self.scheduler.abandon(turns.pop())

    def _has_images(self, turn: ScheduledChunk) -> bool:
        """Runs the tower on those that the turn reaches. False if it has no room."""
        if turn.job.media:
            with _blamed_on(turn.job):
                try:
                    list(turn.job.media.rows_of(range(turn.table.length, turn.table.length + turn.count)))
                except OutOfMemory:
                    return False
        return True

    def _look_alone(self) -> None:
        """The newest batch's images get all the memory. The tower keeps none of it that a request then needs."""
        needy = [turn.job for turn in self._flights[-1].turns]
        self._abandon(self._flights.pop().turns)
        while self._flights:
            self._finish_oldest()
        for job in needy:
            self.scheduler.clear()
            self.engine.growth.shed()
            while self.engine.reclaim():
                pass
            if job.media and not job.is_over:
                with _blamed_on(job):
                    list(job.media.rows_of(range(job.prompt_tokens)))

    def _next_up(self) -> Sequence[Job]:
        return [self.scheduler.waiting[0]] if self.scheduler.waiting else ()

    def _finish_oldest(self) -> None:
        """Each turn is taken off the queue when it is settled."""
        flight = self._flights[0]
        turns, rows, first, counted = flight.turns, flight.results(), 0, []
        for feed in flight.feeds:
            turn, job, accepted = turns[0], turns[0].job, 0
            was_prefill, known = len(job.tokens) <= job.prompt_tokens, len(job.tokens)
            if feed.wanted:
                with _blamed_on(job):
                    accepted = job.take(rows[first : first + feed.wanted])
            first += feed.wanted
            if self.speculator and job.draft:
                self.speculator.judge(job, accepted)
            self.scheduler.settle(turn, accepted)
            turns.popleft()
            counted.append((job.timings, was_prefill, turn.count if was_prefill else len(job.tokens) - known))
        seconds = time.perf_counter() - self._flights.popleft().started
        self._multi_step.time(flight.feeds, seconds)
        for timings, was_prefill, count in counted:
            if was_prefill:
                timings.prefill_tokens, timings.prefill_s = timings.prefill_tokens + count, timings.prefill_s + seconds
            else:
                timings.decode_tokens, timings.decode_s = timings.decode_tokens + count, timings.decode_s + seconds

    def _feed(self, turn: ScheduledChunk) -> BatchEntry:
        job, start, end = turn.job, turn.table.length, turn.table.length + turn.count
        wanted = max(end - max(start, job.first_wanted), 0) + len(job.draft)
        picks = job.picks(self.engine.width) if wanted and self.engine.has_top_k else ()
        return BatchEntry(turn.table, job.tokens[start:end] + job.draft, wanted, picks, job.media)


@contextmanager
def _blamed_on(job: Job) -> Iterator[None]:
    """What goes wrong with one job ends it, and is raised to its own caller."""
    try:
        yield
    except DeviceLost:
        raise
    except Exception as error:
        job.fail(error)
    except BaseException:
        job.fail(InferError("the request was interrupted. Make it again."))
        raise
