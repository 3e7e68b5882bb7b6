"""Times decode and prefill through the steps that users' requests take, in about a second each."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np

from infer.buffers import OutOfMemory
from infer.engine.batcher import Batcher
from infer.engine.engine import BatchEntry, Engine
from infer.engine.generation import Generation
from infer.engine.options import greedy
from infer.engine.pages import PageTable
from infer.errors import InferError
from infer.model.stepping import fill
from infer.tensor import PAGE
from infer.tools.bench import measure
from infer.tools.timing import random_tokens

_ROUNDS = 3
_ROUND_STEPS = 32
_ROUND_SECONDS = 0.25
"""A round of decode ends after so many steps or so long, whichever comes first."""
_MOST_TOKENS = 512
_PREFILL_SECONDS = 3.0
_COMPARED_TOKENS = 96
_COMPARED_STREAMS = 9


@dataclass(frozen=True)
class DecodeTiming:
    """The median of a few rounds of greedy decode."""

    tokens_per_s: float
    host_ms: float
    """The processor time of the submitting thread, for a step. It includes waiting where a driver spins."""
    depth: float
    """The mean over the steps that were timed."""


def decode(batcher: Batcher, streams: int, depth: int) -> DecodeTiming:
    engine = batcher.engine
    _check_context(engine, depth + _MOST_TOKENS + 1)
    with sequences(engine, streams, depth, room=_MOST_TOKENS // 2) as tables:
        jobs = []
        for number, table in enumerate(tables):
            job = Generation([number + 1] * (depth + 1), greedy(_MOST_TOKENS), engine.context, None)
            job.uses_cache = False
            job.table = engine.pages.fork(table, depth, to_extend=False)[0]
            jobs.append(job)

    def length() -> float:
        return statistics.mean(len(job.tokens) for job in jobs)

    def take_round() -> DecodeTiming:
        first = length()
        started = time.perf_counter()
        processor_started = time.thread_time()

        def is_enough() -> bool:
            steps = length() - first
            return steps >= _ROUND_STEPS or (steps >= 1 and time.perf_counter() - started >= _ROUND_SECONDS)

        batcher.wait(jobs[0], is_enough)
        seconds = time.perf_counter() - started
        for job in jobs:
            job.raise_error()
        steps = length() - first
        host_ms = 1000 * (time.thread_time() - processor_started) / steps
        return DecodeTiming(streams * steps / seconds, host_ms, first + steps / 2)

    with batcher.submitted(jobs):
        take_round()  # This records the step.
        rounds = [take_round() for _ in range(_ROUNDS)]
    while batcher.scheduler.running:  # This ends the steps that were queued, and frees the pages.
        batcher.step()
    return sorted(rounds, key=lambda each: each.tokens_per_s)[_ROUNDS // 2]


def prefill(batcher: Batcher, tokens: int) -> float:
    """Tokens a second, in the best of a few runs. A device that takes seconds for the first gets no other."""
    _check_context(batcher.engine, tokens + 2)
    with sequences(batcher.engine, 1, 0, room=tokens + 1):
        pass
    times: list[float] = []
    while len(times) <= _ROUNDS and sum(times) < _PREFILL_SECONDS:
        times.append(measure(batcher, None, prompt=tokens, tokens=0).prefill_s)
    return tokens / min(times)


def disagreement(engine: Engine) -> dict[str, float]:
    """How far one token's logits differ from its prefill's, as a root mean square in standard deviations.

    Prefill, one stream and several streams each have kernels of their own. Unrelated logits differ by about 1.4.
    """
    *start, last = random_tokens(_COMPARED_TOKENS, engine.width)

    def logits(streams: int, shared: int) -> np.ndarray:
        with ExitStack() as held:
            tables = [held.enter_context(engine.sequence()) for _ in range(streams)]
            for table in tables:
                fill(engine, table, start[:shared])
            with engine.step([BatchEntry(table, [*start[shared:], last]) for table in tables]) as rows:
                return np.array(rows, np.float64)

    expected = logits(1, max(_COMPARED_TOKENS - engine.token_budget(0), 0))
    differences = {}
    for streams in (1, min(_COMPARED_STREAMS, engine.token_budget(_COMPARED_TOKENS))):
        error = logits(streams, len(start)) - expected
        differences[str(streams)] = float(np.sqrt(np.mean(error**2, axis=1)).max() / expected.std())
    if not np.isfinite(list(differences.values())).all():
        raise InferError("the logits are not finite.")
    return differences


@contextmanager
def sequences(engine: Engine, count: int, depth: int, room: int = 0) -> Iterator[list[PageTable]]:
    """Sequences that hold `depth` tokens, in a cache that need not grow for `room` more.

    Every page is a copy of one that is computed. They are read as slowly as any, and made in a moment.
    """
    with ExitStack() as held:
        source, *tables = (held.enter_context(engine.sequence()) for _ in range(1 + count))
        if depth:
            fill(engine, source, random_tokens(PAGE, engine.width))
        with engine.locked():
            for table in tables:
                engine.pages.reserve(table, depth + room)
            engine.growth.grow()
            for table in tables:
                engine.pages.commit(table, depth)
                engine.pages.unreserve(table)
                for page in table.pages[:, 0].tolist():
                    engine.copy([(0, int(source.pages[0, 0]), page)])
            engine.program.wait()
        yield tables


def _check_context(engine: Engine, tokens: int) -> None:
    if tokens > engine.context:
        raise OutOfMemory(f"this needs a context of {tokens} tokens, and the device's memory allows {engine.context}.")
