"""Continuous batching. There is no thread of its own: whoever is waiting for a result takes the next step for all."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from infer.backend import DeviceLost
from infer.buffers import OutOfMemory
from infer.engine.engine import Engine, Feed
from infer.engine.interrupts import uninterrupted
from infer.engine.job import Job
from infer.engine.prefixes import PrefixCache
from infer.engine.scheduler import Scheduler, Turn
from infer.engine.speculation import Speculator
from infer.errors import InferError
from infer.settings import Settings


@dataclass(frozen=True)
class Load:
    """How busy a model is. The last three count from its start."""

    running: int
    waiting: int
    preemptions: int
    draft_tokens: int
    accepted_tokens: int


class Batcher:
    def __init__(self, engine: Engine, settings: Settings, speculator: Speculator | None = None) -> None:
        self.engine, self.speculator = engine, speculator
        units = {kind: sum(sizes) for kind, sizes in engine.program.lowered.unit_bytes.items()}
        self.scheduler = Scheduler(engine, PrefixCache(engine.pages, units, settings.prefix_cache), settings.sequences)
        engine.evict = self.scheduler.cache.evict
        self._arrived: deque[Job] = deque()
        self._changed, self._leading = threading.Condition(), threading.Lock()

    @property
    def load(self) -> Load:
        queues = self.scheduler.running.copy(), (*self.scheduler.waiting.copy(), *self._arrived.copy())
        running, waiting = (sum(not job.is_over for job in jobs) for jobs in queues)
        drafts = (self.speculator.drafted, self.speculator.accepted) if self.speculator else (0, 0)
        return Load(running, waiting, self.scheduler.preemptions, *drafts)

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
        with uninterrupted():
            if not self._leading.acquire(blocking=False):
                return False
            try:
                self.step()
            finally:
                self._leading.release()
                with self._changed:
                    self._changed.notify_all()
        return True

    def step(self) -> None:
        started, scheduler = time.perf_counter(), self.scheduler
        with self.engine.turn():
            while self._arrived:
                scheduler.waiting.append(self._arrived.popleft())
            if self.speculator:
                self.speculator.draft([job for job in scheduler.running if not job.is_over])
            depth = max((len(job.tokens) for job in (*scheduler.running, *self._next_up())), default=0)
            open_turns, needy = deque(scheduler.plan(self.engine.room(depth))), []
            try:
                if all(self._has_images(turn) for turn in open_turns):
                    self._run(open_turns, started)
                else:
                    needy = [turn.job for turn in open_turns]
            finally:
                for turn in reversed(open_turns):
                    scheduler.abandon(turn)
                scheduler.retire()
            for job in needy:
                self._look_alone(job)

    def _has_images(self, turn: Turn) -> bool:
        """Runs the tower on those that the turn reaches. False if it has no room."""
        if turn.job.media:
            with _blamed_on(turn.job):
                try:
                    list(turn.job.media.rows_of(range(turn.table.length, turn.table.length + turn.count)))
                except OutOfMemory:
                    return False
        return True

    def _look_alone(self, job: Job) -> None:
        """The tower gets all the memory that there is, and keeps none of it that a request then needs."""
        self.scheduler.clear()
        self.engine.growth.shed()
        while self.engine.reclaim():
            pass
        if job.media and not job.is_over:
            with _blamed_on(job):
                list(job.media.rows_of(range(job.prompt_tokens)))

    def _next_up(self) -> Sequence[Job]:
        return [self.scheduler.waiting[0]] if self.scheduler.waiting else ()

    def _run(self, turns: deque[Turn], started: float) -> None:
        """Each turn is taken off the queue when it is settled."""
        feeds = []
        for turn in list(turns):
            if turn.job.is_over:
                turns.remove(turn)
                self.scheduler.abandon(turn)
            else:
                feeds.append(self._feed(turn))
        rows, first = self.engine.run(feeds) if feeds else (), 0
        counted = []
        for feed in feeds:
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
        seconds = time.perf_counter() - started
        for timings, was_prefill, count in counted:
            if was_prefill:
                timings.prefill_tokens, timings.prefill_s = timings.prefill_tokens + count, timings.prefill_s + seconds
            else:
                timings.decode_tokens, timings.decode_s = timings.decode_tokens + count, timings.decode_s + seconds

    def _feed(self, turn: Turn) -> Feed:
        job, start, end = turn.job, turn.table.length, turn.table.length + turn.count
        wanted = max(end - max(start, job.first_wanted), 0) + len(job.draft)
        picks = job.picks(self.engine.program.width) if wanted and self.engine.can_pick else ()
        return Feed(turn.table, job.tokens[start:end] + job.draft, wanted, picks, job.media)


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
