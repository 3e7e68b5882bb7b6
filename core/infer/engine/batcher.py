"""Continuous batching. There is no thread of its own: whoever is waiting for a result takes the next step for all."""

from __future__ import annotations

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from infer.backend import DeviceLost
from infer.buffers import OutOfMemory
from infer.engine.engine import BatchEntry, Engine
from infer.engine.interrupts import uninterrupted
from infer.engine.job import Job
from infer.engine.multi_step import MultiStepDecode
from infer.engine.prefix_cache import PrefixCache
from infer.engine.scheduler import ScheduledChunk, Scheduler
from infer.engine.speculation import Speculation
from infer.errors import InferError, UsageError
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
class _InFlight:
    """A batch whose results have not been taken."""

    chunks: deque[ScheduledChunk]
    started: float
    wanted: Sequence[int] = ()
    """How many rows of the results belong to each chunk."""
    results: Callable[[], Any] = tuple
    is_ahead: bool = False
    """Whether it was left running when a call to `step` returned."""
    is_speculative: bool = False
    """Whether any drafts are the speculator's, and not the blanks of multi-step decode."""


class Batcher:
    """Joins the scheduler to the engine. Each step plans a batch, runs it, and hands every job its rows."""

    def __init__(self, engine: Engine, settings: Settings, speculator: Speculation | None = None) -> None:
        self.engine = engine
        self.speculator = speculator
        cache = PrefixCache(engine.pages, engine.program.capacity.unit_bytes, settings.prefix_cache)
        self.scheduler = Scheduler(engine, cache, settings.sequences, engine.program.graph.long_after)
        engine.evict = cache.evict
        self._multi_step = MultiStepDecode(engine)
        self._is_deterministic = settings.deterministic
        self._arrived: deque[Job] = deque()
        self._in_flight: deque[_InFlight] = deque()
        self._changed = threading.Condition()
        self._leading = threading.Lock()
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

    def finish(self, jobs: Sequence[Job], cancel: threading.Event | None = None) -> None:
        """Runs the jobs to their ends. Once `cancel` is set, it stops after the present step and raises."""
        if not isinstance(cancel, threading.Event | None):
            raise UsageError(f"cancel cannot be {cancel!r:.80}: it should be a threading.Event.")
        is_cancelled = cancel.is_set if cancel else bool
        with self.submitted(jobs):
            for job in jobs:
                self.wait(job, is_cancelled)
                job.raise_error()
                if is_cancelled():
                    raise InferError("the request was cancelled. Make it again.")

    def wait(self, job: Job, should_return: Callable[[], object] = bool) -> None:
        """Takes steps, or waits for those of other threads, until the job is over or `should_return` says so."""
        while not (job.is_over or should_return()):
            if not self._lead():
                with self._changed:
                    if self._leading.locked() and not (job.is_over or should_return()):
                        self._changed.wait()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Inside, no step is running, and the device is this thread's."""
        with self.engine.locked():
            while self._in_flight:
                self._finish_oldest()
            yield

    def store_prefixes(self) -> None:
        """Hand the prefix cache to its store, if it has one and the device still works."""
        cache = self.scheduler.cache
        if cache.store:
            with suppress(InferError), self.paused():
                self.scheduler.retire()
                cache.store.save(cache.entries)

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
        with self.engine.locked():
            max_in_flight = self.engine.program.max_in_flight
            try:
                has_started = len(self._in_flight) < max_in_flight and self._start()
                if self._in_flight and not (has_started and len(self._in_flight) < max_in_flight):
                    self._finish_oldest(may_run_ahead=True)
            except BaseException:
                while self._in_flight:
                    self._abandon(self._in_flight.pop().chunks)
                raise
            finally:
                self.scheduler.retire()

    def _start(self) -> bool:
        started = time.perf_counter()
        chunks, is_speculative = self._plan()
        step = _InFlight(chunks, started, is_speculative=is_speculative)
        self._in_flight.append(step)
        if not all(map(self._encode_images, chunks)):
            self._encode_images_alone()
            return False
        for chunk in [chunk for chunk in chunks if chunk.job.is_over]:
            chunks.remove(chunk)
            self.scheduler.abandon(chunk)
        if not chunks:
            self._in_flight.pop()
            return False
        if not is_speculative and self._multi_step.trim_drafts(chunks):
            step.results = self._multi_step.start(chunks)
            step.wanted = [1 + len(chunk.job.draft) for chunk in chunks]
        else:
            if self.speculator and is_speculative:
                self.speculator.complete(chunks)
            batch = [self._entry_for(chunk, keeps_hidden=is_speculative) for chunk in chunks]
            step.results = self.engine.start(batch)
            step.wanted = [entry.wanted for entry in batch]
        return True

    def _plan(self) -> tuple[deque[ScheduledChunk], bool]:
        """The next batch, and whether it is the speculator's."""
        scheduler = self.scheduler
        while self._arrived:
            scheduler.waiting.append(self._arrived.popleft())
        if self.engine.has_had_adapters:
            self._fail_orphans()
            scheduler.next_turn()
        ready = [job for job in scheduler.running if not (job.is_over or job in scheduler.in_flight)]
        ready = [job for job in ready if job.adapter == scheduler.adapter]
        candidates = (*scheduler.running, *itertools.islice(scheduler.waiting, 1))
        budget = self.engine.token_budget(max((len(job.tokens) for job in candidates), default=0))
        is_speculative = self.speculator is not None and self.speculator.draft(ready)
        if not is_speculative:
            self._multi_step.draft(ready)
        chunks = scheduler.plan(budget, self.engine.program.max_in_flight, drafts_take_rows=is_speculative)
        return deque(chunks), is_speculative

    def _fail_orphans(self) -> None:
        for job in (*self.scheduler.running, *self.scheduler.waiting):
            if job.adapter not in self.engine.programs and not job.is_over:
                job.fail(InferError("the adapter is closed. Load it again."))

    def _abandon(self, chunks: deque[ScheduledChunk]) -> None:
        while chunks:
            self.scheduler.abandon(chunks.pop())

    def _encode_images(self, chunk: ScheduledChunk) -> bool:
        """Runs the vision tower on the images that the chunk reaches. Returns False if it is out of memory."""
        if chunk.job.media:
            with _BlamedOn(chunk.job):
                try:
                    list(chunk.job.media.rows_of(range(chunk.table.length, chunk.table.length + chunk.count)))
                except OutOfMemory:
                    return False
        return True

    def _encode_images_alone(self) -> None:
        """The newest batch's images get all the memory. The tower keeps none of it that a request then needs."""
        jobs = [chunk.job for chunk in self._in_flight[-1].chunks]
        self._abandon(self._in_flight.pop().chunks)
        while self._in_flight:
            self._finish_oldest()
        for job in jobs:
            self.scheduler.clear()
            self.engine.growth.shrink()
            while self.engine.reclaim():
                pass
            if job.media and not job.is_over:
                with _BlamedOn(job):
                    list(job.media.rows_of(range(job.prompt_tokens)))

    def _finish_oldest(self, *, may_run_ahead: bool = False) -> None:
        """Takes a batch's results. On a GPU the next batch then runs while this one's text is made and read."""
        step = self._in_flight[0]
        jobs = [chunk.job for chunk in step.chunks]
        try:
            self._take_results(step)
            if may_run_ahead and not step.is_speculative and self._should_run_ahead(jobs) and self._start():
                self._in_flight[-1].is_ahead = True
        finally:
            for job in jobs:
                with _BlamedOn(job):
                    job.write_text()

    def _should_run_ahead(self, jobs: Sequence[Job]) -> bool:
        """Whether replies go on, and the next step can be submitted at once: no vision tower comes first."""
        if not self.engine.has_sampler:
            return False
        if not any(len(job.tokens) > job.prompt_tokens + 1 and not job.is_over for job in jobs):
            return False  # A first token goes out at once, since the next step may need a new recording.
        others = (*self.scheduler.running, *self.scheduler.waiting, *self._arrived.copy())
        has_images = any(job.media and len(job.tokens) == job.prompt_tokens for job in others)
        return not has_images and self.engine.can_multi_step(1)

    def _take_results(self, step: _InFlight) -> None:
        """Each chunk leaves the step once it is settled, so that an error abandons only the others."""
        if step.is_ahead:  # The time for which nobody asked for its results is not the model's.
            step.started = max(step.started, time.perf_counter() - self._multi_step.expected_seconds)
        rows = step.results()
        was_decode = all(chunk.count == 1 for chunk in step.chunks)
        lengths = {len(chunk.job.draft) for chunk in step.chunks}
        first = 0
        prefilled: list[Job] = []
        decoded: list[Job] = []
        for wanted in step.wanted:
            job = step.chunks[0].job
            (prefilled if len(job.tokens) <= job.prompt_tokens else decoded).append(job)
            self._settle(step.chunks[0], rows[first : first + wanted], is_speculative=step.is_speculative)
            step.chunks.popleft()
            first += wanted
        seconds = time.perf_counter() - self._in_flight.popleft().started
        length, steps = (max(lengths), 1) if step.is_speculative else (0, 1 + max(lengths))
        if not length:
            self._multi_step.record_time(seconds, steps, was_decode=was_decode)
        is_timed = not (step.is_ahead and length)  # Its start was only estimated, from steps without drafts.
        if self.speculator and was_decode and not prefilled and len(lengths) == 1 and is_timed:
            self.speculator.record_round(decoded, length, seconds, steps)
        for job in prefilled:
            job.timings.prefill_s += seconds
        for job in decoded:
            job.timings.decode_s += seconds

    def _settle(self, chunk: ScheduledChunk, rows: Any, *, is_speculative: bool) -> None:
        job = chunk.job
        length = len(job.tokens)
        accepted = 0
        if len(rows):
            with _BlamedOn(job):
                accepted = job.take_rows(rows)
        if self.speculator and is_speculative and job.draft:
            self.speculator.record_outcome(job, accepted)
        self.scheduler.settle(chunk, accepted)
        if length <= job.prompt_tokens:
            job.timings.prefill_tokens += chunk.count
        else:
            job.timings.decode_tokens += len(job.tokens) - length

    def _entry_for(self, chunk: ScheduledChunk, *, keeps_hidden: bool) -> BatchEntry:
        job = chunk.job
        start = chunk.table.length
        end = start + chunk.count
        wanted = max(end - max(start, job.first_wanted), 0) + len(job.draft)
        tokens = job.tokens[start:end] + job.draft
        drafted = len(job.draft) if chunk.is_logged else 0
        entry = partial(BatchEntry, chunk.table, tokens, media=job.media, drafted=drafted, keeps_hidden=keeps_hidden)
        entry = partial(entry, second_text=job.second_text, first_pooled=job.first_pooled, adapter=job.adapter)
        if not (wanted and self.engine.has_sampler):
            return entry(wanted)
        with _BlamedOn(job):
            return entry(wanted, job.sampling_requests(deterministic=self._is_deterministic))
        return entry(0)  # The job has failed.


class _BlamedOn:
    """Inside, what goes wrong with one job ends it, and is raised to its own caller."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if error is None or isinstance(error, DeviceLost):
            return False
        if isinstance(error, Exception):
            self._job.fail(error)
            return True
        self._job.fail(InferError("the request was interrupted. Make it again."))
        return False
