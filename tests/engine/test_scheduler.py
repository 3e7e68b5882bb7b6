"""The scheduler, driven on a make-believe device whose pages and slots hold the tokens themselves."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from infer.engine.job import Job
from infer.engine.pages import PageAllocator, most_pages
from infer.engine.prefix_cache import PrefixCache
from infer.engine.scheduler import Scheduler
from infer.step import SLOTS
from infer.tensor import PAGE

CONTEXT = 400


class Device:
    """A page holds, for each position, all the tokens up to it. So does a slot, for the last."""

    def __init__(self, windows, recurrent, chunk, spare):
        self.pages, self.windows, self.held = PageAllocator(windows, recurrent=recurrent), windows, {}
        self.limit = sum(most_pages(window, CONTEXT, chunk) for window in windows) + recurrent + spare

    def fit(self):
        self.pages.shrink()
        return sum(self.pages.extent.values()) <= self.limit

    def reclaim(self):
        return False

    def copy(self, moves):
        for kind, source, target in moves:
            self.held[kind, target] = self.held[kind, source].copy()

    def run(self, table, tokens):
        """Writes the tokens from the table's length on, and checks all that they would read."""
        assert all(number < self.pages.extent[kind] for kind, number in table.places()) and self.fit()
        start, prefixes = table.length, np.cumsum(np.array(tokens) * np.arange(1, len(tokens) + 1) ** 2).tolist()
        if self.pages.recurrent:
            assert start == 0 or self.held[SLOTS, table.slot] == [start, prefixes[start - 1]]
            self.held[SLOTS, table.slot] = [len(tokens), prefixes[-1]]
        for kind, window in enumerate(self.windows):
            for position in range(max(start - window + 1, 0) if window else 0, len(tokens)):
                page = self.held.setdefault((kind, int(table.pages[position // PAGE, kind])), {})
                if position >= start:
                    page[position % PAGE] = prefixes[position]
                assert page[position % PAGE] == prefixes[position]


class Scripted(Job):
    def __init__(self, script, prompt, marks):
        super().__init__(script[:prompt])
        self.script = script
        self.branch_points |= {mark % prompt for mark in marks}

    @property
    def first_wanted(self):
        return len(self.tokens) - 1

    def take_rows(self, rows):
        accepted = next((n for n, token in enumerate(self.draft) if token == 9), len(self.draft))
        self.tokens = self.script[: len(self.tokens) + accepted + 1]
        self.is_over |= len(self.tokens) == len(self.script)
        return accepted


@st.composite
def jobs(draw):
    """Their texts are alike up to some point."""
    prompt, reply, turn, way = draw(st.tuples(*(st.integers(1, most) for most in (300, 100, 300, 3))))
    script = [1 if position < turn else 1 + way for position in range(prompt + reply)]
    return Scripted(script, prompt, draw(st.lists(st.integers(0, 300), max_size=2)))


@settings(deadline=None, max_examples=150, derandomize=True)
@given(
    windows=st.lists(st.none() | st.integers(1, 130), max_size=2, unique=True),
    recurrent=st.booleans(),
    chunk=st.sampled_from([7, 64, 150]),
    spare=st.sampled_from([0, 3, 100]),
    budget=st.sampled_from([0, 4, 1000]),
    most=st.integers(1, 5),
    arrivals=st.lists(st.tuples(st.integers(0, 60), jobs(), st.none() | st.integers(0, 40)), min_size=1, max_size=7),
    steps=st.sampled_from([1, 1, 2, 3]),
    seed=st.integers(0, 9),
)
def test_every_job_reads_its_own_past_and_ends_and_nothing_leaks(
    windows, recurrent, chunk, spare, budget, most, arrivals, steps, seed
):
    device, rng = Device(windows, recurrent, chunk, spare), np.random.default_rng(seed)
    cache = PrefixCache(device.pages, dict.fromkeys(device.pages.extent, 1), budget)
    scheduler, time, flights = Scheduler(device, cache, most), 0, []
    while flights or not all(job.is_over for _, job, _ in arrivals):
        assert time < 10_000
        for start, job, patience in arrivals:
            if time == start:
                scheduler.waiting.append(job)
            job.is_over |= patience is not None and time == start + patience
        for job in (job for job in scheduler.running if job not in scheduler.in_flight):
            guess = job.script[len(job.tokens) : -1][: rng.integers(0, 6)]
            job.draft = [9 if rng.random() < 0.2 else token for token in guess]

        turns = scheduler.plan(chunk, steps)
        assert sum(turn.count + len(turn.job.draft) for turn in turns) <= chunk and len(scheduler.running) <= most
        for turn in turns:
            device.run(turn.table, turn.job.tokens[: turn.table.length + turn.count] + turn.job.draft)
        flights += [turns] * bool(turns)
        if rng.random() < 0.005:
            while flights:
                for turn in reversed(flights.pop()):
                    scheduler.abandon(turn)
        elif flights and (not turns or len(flights) == steps):
            for turn in flights.pop(0):
                is_wanted = turn.table.length + turn.count == len(turn.job.tokens)
                scheduler.settle(turn, turn.job.take_rows(None) if is_wanted else 0)
        time += 1

    for _, job, patience in arrivals:
        assert job.error is None and (patience is not None or job.tokens == job.script)
    scheduler.retire()
    while cache.evict():
        pass
    assert (device.pages.in_use, scheduler.running, list(scheduler.waiting)) == (0, [], [])


def test_a_prompt_fills_what_the_decoding_jobs_leave_of_a_step():
    device = Device([None], False, 32, 100)
    scheduler = Scheduler(device, PrefixCache(device.pages, {0: 1}, 0), 8)
    scheduler.waiting += [Scripted([1] * 200, prompt, []) for prompt in (2, 100, 3)]
    counts = []
    for _ in range(4):
        turns = scheduler.plan(32)
        counts.append([turn.count for turn in turns])
        for turn in turns:
            scheduler.settle(
                turn, turn.job.take_rows(None) if turn.table.length + turn.count == len(turn.job.tokens) else 0
            )
    assert counts == [[2, 30], [1, 31], [1, 31], [1, 8, 3]]
