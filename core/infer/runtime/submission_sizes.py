"""How much work goes into one submission, so that no watchdog resets the GPU. This is policy, with no device or clock.

A watchdog allows 2 s or less, and GPUs differ a thousandfold in speed. So the limit starts small, and then follows
the measured times. Work is counted in multiply-adds. Each bucket of rows has kernels of its own, and so its own limit.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

TARGET_SECONDS = 0.1
START_WORK = 2**31
"""The limit before anything is measured. The smallest integrated GPUs do this much in about the target time."""

_CAUTION = 4
"""Work that has never been timed is submitted at the limit divided by this."""
_OVERHEAD_SECONDS = 0.005
"""A shorter time may be mostly the wait itself, so it shows only that the device is at least so fast."""
_CONFIRMATIONS = 2
"""How often a timing that changed the limit is repeated, since a first run may be slow for other reasons."""
_PROBE = "probe"


@dataclass(frozen=True)
class Timing:
    """The multiply-adds of one submission, and the seconds that it took."""

    work: int
    seconds: float


@dataclass(frozen=True)
class _LastTimed:
    size: int
    repeats_left: int


class SubmissionSizer:
    """Holds the limits on work, and says which runs to time. A `key` names a list of launches that is replayed.

    A key is timed when it first runs, and again whenever its size, the rows times their depth, has doubled. So steady
    decoding is never timed, and the limits change only a few times in a model's life.
    """

    def __init__(self, ceiling: int, *, measures: bool) -> None:
        """No limit is ever above the `ceiling`. Unless it `measures`, that is the only limit."""
        self._ceiling = ceiling
        self.measures = measures
        self._estimates: dict[int, dict[Hashable, int]] = {}
        """By bucket and key: the work that takes the target time."""
        self._lower_bounds: dict[int, int] = {}
        """By bucket: work that takes no more than the target time, going by runs too short for an estimate."""
        self._last_timed: dict[Hashable, _LastTimed] = {}
        self._unconfirmed: dict[int, Hashable] = {}
        """By bucket: a key whose one slow run has lowered the limit. The bucket's next timing replaces that one."""

    def limit(self, bucket: int, key: Hashable | None = None) -> int:
        """The most work for one submission in a bucket. It is less for a `key` that has never been timed."""
        if not self.measures:
            return self._ceiling
        caution = 1 if key is None or key in self._last_timed else _CAUTION
        return min(self._measured_limit(bucket) // caution, self._ceiling)

    def max_rows(self, buckets: Sequence[int], row_work: Callable[[int], int]) -> int:
        """The most rows for which one launch is within the limit. `row_work` gives a bucket's heaviest, for one row."""
        for smaller, bucket in reversed(list(itertools.pairwise([0, *buckets]))):
            rows = min(bucket, self.limit(bucket) // max(row_work(bucket), 1))
            if bucket in self._unconfirmed:  # Were it never to run again, a single stall would slow the model for good.
                rows = max(rows, smaller + 1)
            if rows > smaller:
                return rows
        return 1

    def probe(self, buckets: Sequence[int], row_work: Callable[[int], int], seconds: Callable[[int], float]) -> None:
        """Find first limits from one launch, which `seconds` times with more and more rows while that is safe."""
        for smaller, bucket in itertools.pairwise([0, *buckets]):
            work = row_work(bucket)
            rows = min(bucket, max(self.limit(bucket, _PROBE) // work, 1))
            if rows <= smaller:
                return
            self._learn(_PROBE, bucket, Timing(rows * work, seconds(rows)))

    def is_due(self, key: Hashable, bucket: int, size: int) -> bool:
        """Whether this run should be timed."""
        if not self.measures:
            return False
        last = self._last_timed.get(key)
        return last is None or last.repeats_left > 0 or size >= 2 * last.size or bucket in self._unconfirmed

    def observe(self, key: Hashable, bucket: int, size: int, timings: Sequence[Timing]) -> None:
        """Take the timings of a run that was due. There are none if it was too small to be worth the waits."""
        before = self.limit(bucket)
        replaced = self._unconfirmed.pop(bucket, _PROBE)
        if timings:
            self._estimates.get(bucket, {}).pop(replaced, None)
            self._learn(key, bucket, _slowest(timings))
        last = self._last_timed.get(key)
        if last is None or size >= 2 * last.size:
            last = _LastTimed(size, _CONFIRMATIONS + 1)
        after = self.limit(bucket)
        repeats_left = max(last.repeats_left - 1, 0) if after != before else 0
        self._last_timed[key] = _LastTimed(last.size, repeats_left)
        if after < before and repeats_left:
            self._unconfirmed[bucket] = key

    def _learn(self, key: Hashable, bucket: int, timing: Timing) -> None:
        exact = timing.work * TARGET_SECONDS / max(timing.seconds, 1e-6)
        work = 1 << round(math.log2(max(exact, 1)))  # A power of two, so that noise seldom changes it.
        estimates = self._estimates.setdefault(bucket, {})
        if timing.seconds >= _OVERHEAD_SECONDS:
            estimates[key] = work
        else:
            estimates.pop(key, None)
            self._lower_bounds[bucket] = max(work, self._lower_bounds.get(bucket, START_WORK))

    def _measured_limit(self, bucket: int) -> int:
        """A bucket that has never run takes the limit of the next smaller one."""
        known = max((each for each in self._estimates if each <= bucket), default=None)
        if known is None:
            return START_WORK
        return min(self._estimates[known].values(), default=self._lower_bounds.get(known, START_WORK))


def _slowest(timings: Sequence[Timing]) -> Timing:
    """The one with the least work a second. Brief ones are left out, since waiting is much of their time."""
    longest = max(timings, key=lambda timing: timing.seconds)
    telling = [timing for timing in timings if timing.seconds >= max(longest.seconds / 4, _OVERHEAD_SECONDS)]
    return min(telling, key=lambda timing: timing.work / timing.seconds, default=longest)


def cut(works: Sequence[int], limit: int) -> list[range]:
    """Consecutive runs of launches, each within the limit. A launch that is over it on its own gets its own run."""
    starts = [0]
    total = 0
    for index, work in enumerate(works):
        if total and work and total + work > limit:
            starts.append(index)
            total = 0
        total += work
    return [range(start, end) for start, end in itertools.pairwise([*starts, len(works)])]
