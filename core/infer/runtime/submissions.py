"""Records a device's launches as submissions of a safe length, replays them, and now and then times them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from infer.backend import Device, Limits, Part
from infer.buffers import Buffer
from infer.compiler.segment import LoweredNode
from infer.kernels import Launch
from infer.runtime.submission_sizes import START_WORK, SubmissionSizer, Timing, cut
from infer.step import HEADER, POSITION, RECORD, ROWS

_SHALLOW = 512
"""Smaller depths count as this one, since attention is then a small part of a step."""
_WORTH_TIMING = START_WORK // 8


@dataclass(frozen=True)
class BoundGroup:
    """Launches that are never cut apart, bound to their buffers, with the nodes that they compute."""

    segment: str
    bucket: int
    table: Buffer
    nodes: Sequence[LoweredNode]
    launches: Sequence[Launch]

    def row_work(self, positions: int) -> int:
        return sum(node.work(positions) for node in self.nodes)


@dataclass
class _Recording:
    """Groups of launches, where they are cut into submissions, and the function that submits each."""

    groups: Sequence[BoundGroup]
    cuts: Sequence[range] = ()
    replays: Sequence[Callable[[], None]] = ()
    cut_for: tuple[int, int] | None = None
    """The limit on work and the depth that the cuts were made for."""


class Submitter:
    """Keeps a recording for each list of launches. One is recorded again only if its cuts must move."""

    def __init__(self, device: Device, wait: Callable[[], None]) -> None:
        """`wait` returns once the device has run all that was submitted."""
        info = device.info
        self._device = device
        self._wait = wait
        self._is_limited = info.limits.work < Limits.work
        self.sizer = SubmissionSizer(info.limits.work, measures=self._is_limited and info.kind == "gpu")
        self._recordings: dict[Hashable, _Recording] = {}
        self._mean_depth = 0
        self._deepest = _SHALLOW
        """A power of two that no row so far has been deeper than."""

    def forget(self) -> None:
        """Drop the recordings, because a buffer is about to move."""
        self._recordings.clear()

    def note_depths(self, body_table: NDArray[np.int32]) -> None:
        """Take from a step's table how many positions its rows attend to."""
        if self._is_limited:
            positions = body_table[HEADER + POSITION :: RECORD][: body_table[ROWS]].tolist()
            self._mean_depth = sum(positions) // max(len(positions), 1) + 1
            self._deepest = max(self._deepest, 1 << max(positions, default=0).bit_length())

    def replay(
        self,
        key: Hashable,
        groups: Callable[[], Sequence[BoundGroup]],
        rows: Mapping[str, int],
        *,
        may_time: bool = True,
    ) -> None:
        """Submit the launches that `key` names, which `groups` gives the first time. `rows` has each segment's."""
        recording = self._recordings.get(key)
        if recording is None:
            recording = self._recordings[key] = _Recording(groups())
        if not recording.groups:
            return
        first = recording.groups[0]
        self._fit(recording, self.sizer.limit(first.bucket, key))
        size = rows[first.segment] * max(self._mean_depth, _SHALLOW)
        if may_time and self.sizer.is_due(key, first.bucket, size):
            self.sizer.observe(key, first.bucket, size, self._replay_timed(recording, rows))
        else:
            for replay in recording.replays:
                replay()

    def seconds_for(self, group: BoundGroup, rows: int) -> float:
        """Time one group on whatever its buffers hold. It must read nothing from its table but the number of rows."""
        header = np.zeros(HEADER, np.int32)
        header[ROWS] = rows
        group.table.memory.write(header)
        replay = self._record([group])
        self._wait()
        return min(self._timed(replay) for _ in range(2))  # A driver may finish compiling at the first.

    def _fit(self, recording: _Recording, limit: int) -> None:
        if recording.cut_for == (limit, self._deepest):
            return
        cuts = cut([group.bucket * group.row_work(self._deepest) for group in recording.groups], limit)
        if cuts != recording.cuts:
            recording.replays = [self._record(recording.groups[each.start : each.stop]) for each in cuts]
            recording.cuts = cuts
        recording.cut_for = limit, self._deepest

    def _record(self, groups: Sequence[BoundGroup]) -> Callable[[], None]:
        parts = []
        for (table, bucket), members in itertools.groupby(groups, lambda group: (group.table, group.bucket)):
            parts.append(Part([launch for group in members for launch in group.launches], table, bucket))
        return self._device.record(parts)

    def _replay_timed(self, recording: _Recording, rows: Mapping[str, int]) -> list[Timing]:
        works = [rows[group.segment] * group.row_work(self._mean_depth) for group in recording.groups]
        if sum(works) < _WORTH_TIMING:
            for replay in recording.replays:
                replay()
            return []
        self._wait()
        submissions = zip(recording.cuts, recording.replays, strict=True)
        return [Timing(sum(works[each.start : each.stop]), self._timed(replay)) for each, replay in submissions]

    def _timed(self, replay: Callable[[], None]) -> float:
        started = perf_counter()
        replay()
        self._wait()
        return perf_counter() - started
