"""Times each launch of a step, so closely that a kernel of ten microseconds is not lost in the host's overhead.

A kernel is submitted many times at once, on the weights of each layer in turn, so that no cache holds them. The time
of an empty submission is taken off. Where an op has several launches, a later one may need what an earlier has left,
so each is timed as what it adds to those before it.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from benchmarks.devices.speed import sequences
from infer.backend import Part
from infer.compiler.segment import BufferRef, LaunchGroup, bind
from infer.engine.engine import BatchEntry, Engine
from infer.kernels import STEP
from infer.runtime.device_state import DeviceState
from infer.tools.kernel_plan import formats_of, roles_of
from infer.tools.timing import random_tokens

SHOWN = 10
_SUBMISSION_SECONDS = 0.01
"""Long beside the host's overhead, and short beside any watchdog."""
_MOST_REPEATS = 512
_TRIES = 3


@dataclass(frozen=True)
class LaunchTiming:
    """One kernel, in all the layers that launch it alike."""

    role: str
    kernel: str
    count: int
    seconds: float
    """Of one launch."""
    bytes: int
    """The least that its op must move. The op's slowest launch is charged with all of it, and its others with none."""
    multiply_adds: int


@dataclass(frozen=True)
class StepProfile:
    """The launches that take most of one step."""

    rows: int
    launches: int
    seconds: float
    """The sum over all its launches."""
    slowest: Sequence[LaunchTiming]


def slowest_launches(engine: Engine, streams: int, tokens: int, depth: int) -> StepProfile:
    """For a step in which so many streams each add so many tokens, or as many as a step takes."""
    tokens = min(tokens, max(engine.token_budget(depth) // streams, 1))
    state = engine.local.only("timing launches")
    ids = random_tokens(tokens, engine.width)
    rows = {"body": streams * tokens, "head": min(streams, state.lowered.head.max_rows)}
    timings: list[LaunchTiming] = []
    # The step leaves its tables on the device, for the launches that are timed.
    with sequences(engine, streams, depth, tokens) as tables, engine.step([BatchEntry(each, ids) for each in tables]):
        for segment, count in rows.items():
            timings += _time_segment(state, segment, count, streams * (depth + tokens), depth + tokens / 2)
    timings.sort(key=lambda each: -each.count * each.seconds)
    total = sum(each.count * each.seconds for each in timings)
    return StepProfile(rows["body"], sum(each.count for each in timings), total, timings[:SHOWN])


def _time_segment(state: DeviceState, name: str, rows: int, cached: int, context: float) -> Iterator[LaunchTiming]:
    """The step reads `cached` positions in all, and its rows each attend to `context` of them, on average."""
    segment = state.segments[name]
    table = state.buffer(name)
    alike: dict[object, list[LaunchGroup]] = {}
    for group in segment.runs(segment.nodes, rows):
        alike.setdefault(tuple((launch.code, launch.grid) for launch in group.launches), []).append(group)

    def resolve(reference: BufferRef) -> object:
        return table if reference.key is STEP else state.buffer(reference.key)

    def record(groups: Sequence[LaunchGroup], first_launches: int, repeats: int) -> Callable[[], None]:
        repeated = itertools.islice(itertools.cycle(groups), repeats)
        launches = [bind(each, BufferRef, resolve) for group in repeated for each in group.launches[:first_launches]]
        return state.device.record([Part(launches, table, segment.bucket(rows))])

    for groups in alike.values():
        seconds = seconds_of_each(partial(record, groups), state.wait, len(groups[0].launches))
        sites = [segment.planned(node, rows).site for node in groups[0].nodes]
        moved = sum(site.op.traffic(site, rows, cached) for site in sites)
        work = rows * sum(site.op.work(site, math.ceil(context)) for site in sites)
        roles = "+".join(roles_of(state.lowered, node) for node in groups[0].nodes)
        role = " ".join(filter(None, [roles, *map(formats_of, sites)]))
        for number, launch in enumerate(groups[0].launches):
            charged = (moved, work) if number == seconds.index(max(seconds)) else (0, 0)
            yield LaunchTiming(role, launch.code.name, len(groups), seconds[number], *charged)


def seconds_of_each(
    record: Callable[[int, int], Callable[[], None]],
    wait: Callable[[], None],
    launches: int,
    clock: Callable[[], float] = time.perf_counter,
) -> list[float]:
    """`record(n, repeats)` gives a submission that runs the first n of an op's launches so many times."""

    def best(submit: Callable[[], None]) -> float:
        times = []
        for _ in range(_TRIES):
            started = clock()
            submit()
            wait()
            times.append(clock() - started)
        return min(times)

    once = best(record(launches, 1))
    repeats = min(math.ceil(_SUBMISSION_SECONDS / max(once - best(lambda: None), 1e-6)), _MOST_REPEATS)
    if repeats < 4:  # The op is so slow that the overhead is lost in it.
        overhead = best(lambda: None)
        totals = [max(best(record(n, 1)) - overhead, 0) for n in range(1, launches + 1)]
    else:
        # Submitting once has the same overhead as submitting many times.
        totals = [(best(record(n, repeats)) - best(record(n, 1))) / (repeats - 1) for n in range(1, launches + 1)]
    return [max(total - before, 0.0) for before, total in itertools.pairwise([0.0, *totals])]
