"""A lowered graph on its device: buffers filled, launches recorded. A step writes its tables and replays."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from infer.backend import Device, Part
from infer.buffers import Buffer
from infer.graph.ir import Activation, Node
from infer.graph.lowering import Lowered, Planned, Slot
from infer.kernels import STEP, Launch
from infer.step import ROWS, SLOTS
from infer.tensor import PAGE

Run = tuple[tuple[str, int], ...]
"""Segments that are replayed together, each with its bucket."""


@dataclass(frozen=True)
class Stop:
    """A node of a watched step. It has not run yet, and the watcher must `run` it."""

    node: Node
    planned: Planned
    in_head: bool
    table: NDArray[np.int32]
    run: Callable[[], None]

    @property
    def rows(self) -> int:
        return int(self.table[ROWS])


class Program:
    """KV pages, slots and step tables grow between steps, and the launches are then recorded again."""

    def __init__(
        self, lowered: Lowered, device: Device, host: Program | None = None, *, borrows_weights: bool = False
    ) -> None:
        """It owns the device, unless it is a guest. A guest with the graph of its host may borrow the matrices."""
        self.lowered, self.device, self._host = lowered, device, host
        self.width = lowered.graph.result.width
        self.takes_whole_sequences = lowered.graph.needs_whole_sequence
        self._guests: set[Program] = set()
        if host:
            host._guests.add(self)
        self.counts = dict.fromkeys(lowered.unit_bytes, 0)
        """How many pages of each kind there are, and how many slots."""
        self.closed = False
        self._segments = {"body": lowered.body, "head": lowered.head, "copies": lowered.copies}
        self._owned: dict[Hashable, Buffer] = {}
        self._borrowed: dict[Hashable, Buffer] = {}
        if host and borrows_weights:
            self._borrowed.update(zip(lowered.matrices, map(host._buffer, host.lowered.matrices), strict=True))
        self._replays: dict[Hashable, list[Callable[[], None]]] = {}
        self._watcher: Callable[[Stop], None] | None = None
        self._checked = -1
        try:
            self._fill()
        except BaseException:
            self.close()
            raise

    def run(self, **tables: NDArray[np.int32]) -> None:
        """Replay the `body`, the `head`, or both as one. The head continues the last body. Or make `copies`."""
        for name, table in tables.items():
            if table.nbytes > self._owned[name].nbytes:
                self._resize(name, max(min(2 * table.nbytes, self.device.info.limits.binding), table.nbytes))
        if self._checked != self.device.pool.releases:
            for buffer in self._owned.values():
                _ = buffer.memory  # A recording holds bare addresses, so a released buffer must be caught here.
            self._checked = self.device.pool.releases
        run = tuple((name, self._segments[name].bucket(int(table[ROWS]))) for name, table in tables.items())
        if self._watcher:
            return self._run_watched(run, tables, self._watcher)
        if run not in self._replays:
            self._replays[run] = [self.device.record(parts) for parts in self._submissions(run)]
        for name, table in tables.items():
            self._owned[name].memory.write(table)
        for replay in self._replays[run]:
            replay()

    @contextmanager
    def watched(self, watcher: Callable[[Stop], None]) -> Iterator[None]:
        """Inside, steps run the same launches on the same buffers, but a node at a time."""
        self._watcher = watcher
        try:
            yield
        finally:
            self._watcher = None

    def wait(self) -> None:
        """Until all that was submitted has run."""
        self._owned["body"].memory.read(4)

    def write(self, activation: Activation, values: NDArray[np.float32]) -> None:
        self._buffer(activation).memory.write(np.ascontiguousarray(values, np.float32))

    def give(self, name: str, row: int, values: NDArray[np.float32]) -> None:
        """Write some rows of a `Given`, for the next run of the body."""
        given = self.lowered.givens[name]
        self._buffer(given).memory.write(np.ascontiguousarray(values, np.float32), 4 * row * given.width)

    def read(self, result: Activation, rows: int) -> NDArray[np.float32]:
        """[rows, width] of what the head has made. It is good until the next run."""
        return self._buffer(result).memory.read(4 * rows * result.width).view(np.float32).reshape(rows, result.width)

    def resize_cache(self, kind: int, count: int) -> None:
        """Have `count` pages of a kind, or slots, keeping what is in them. Only one layer is ever held twice."""
        self._replays.clear()
        kept = self.counts[kind] = min(self.counts[kind], count)
        holders = (
            self.lowered.states if kind == SLOTS else [cache for cache in self.lowered.pages if cache.kind == kind]
        )
        for holder, unit in zip(holders, self.lowered.unit_bytes[kind], strict=True):
            if self._owned[holder].nbytes != max(count, 1) * unit:
                self._resize(holder, max(count, 1) * unit, keep=kept * unit)
        self.counts[kind] = count

    def most_rows(self, positions: int) -> int:
        """How many rows a step may have if they look back this far, so that no one node is too much to submit."""
        if self.takes_whole_sequences:
            return self.lowered.body.max_rows
        heaviest = max(planned.work(positions) for planned in self._distinct)
        return max(min(self.lowered.body.max_rows, self.device.info.limits.work // max(heaviest, 1)), 1)

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._replays.clear()
        while self._owned:
            self.device.pool.release(self._owned.popitem()[1])
        for guest in list(self._guests):
            guest.close()
        if self._host:
            self._host._guests.discard(self)
            self.device.pool.trim()
        else:
            self.device.close()

    def _fill(self) -> None:
        lowered, pool = self.lowered, self.device.pool
        self._distinct = list({each.site: each for each in lowered.body.plans[lowered.body.max_rows]}.values())
        own = {} if self._borrowed else lowered.matrices
        matrices = [(weight.stored, matrix) for weight, matrix in own.items()]
        self.device.prepare([launch for choice in lowered.choices.values() for launch in choice.launches], matrices)
        self._owned.update(zip(own, self.device.store(matrices) if own else (), strict=True))
        for constant in lowered.constants:
            self._owned[constant] = pool.acquire(4 * constant.width, constant.name)
            self._owned[constant].memory.write(constant.read())
        for index, nbytes in enumerate(lowered.buffer_sizes):
            self._owned[index] = pool.acquire(nbytes, "activations")
        for cache, pages in lowered.pages.items():
            self._owned[cache] = pool.acquire(pages.page_bytes, "the KV cache")
        for state, slots in lowered.states.items():
            self._owned[state] = pool.acquire(slots.slot_bytes, "recurrent state")
        for name in self._segments:
            self._owned[name] = pool.acquire(min(8192, self.device.info.limits.binding), "the step table")

    def _resize(self, key: Hashable, nbytes: int, keep: int = 0) -> None:
        old, pool = self._owned[key], self.device.pool
        self._replays.clear()
        new = pool.acquire(nbytes, old.label)
        try:
            if keep:
                new.memory.copy_from(old.memory, keep)
            self._owned[key] = new
        finally:
            pool.release(old if self._owned[key] is new else new)
            pool.trim()

    def _run_watched(self, run: Run, tables: dict[str, NDArray[np.int32]], watcher: Callable[[Stop], None]) -> None:
        for name, bucket in run:
            segment, table = self._segments[name], self._owned[name]
            if (key := ("by node", name, bucket)) not in self._replays:
                launches = ([self._bind(each, table) for each in plan.launches] for plan in segment.plans[bucket])
                self._replays[key] = [self.device.record([Part(each, table, bucket)]) for each in launches]
            table.memory.write(tables[name])
            for node, planned, replay in zip(segment.nodes, segment.plans[bucket], self._replays[key], strict=True):
                watcher(Stop(node, planned, name == "head", tables[name], replay))

    def _submissions(self, run: Run) -> Iterator[list[Part]]:
        """The launches, cut wherever a submission could pass the device's bound with the cache as it is now."""
        positions, parts, work = max(self.counts.values(), default=0) * PAGE, list[Part](), 0
        for name, bucket in run:
            table, launches = self._owned[name], list[Launch]()
            for planned in self._segments[name].plans[bucket]:
                more = bucket * planned.work(positions)
                if work and work + more > self.device.info.limits.work:
                    yield [*parts, Part(launches, table, bucket)]
                    parts, launches, work = [], [], 0
                launches += (self._bind(launch, table) for launch in planned.launches)
                work += more
            parts.append(Part(launches, table, bucket))
        yield parts

    def _bind(self, launch: Launch, table: Buffer) -> Launch:
        def buffer(slot: Slot) -> Buffer:
            return table if slot.key is STEP else self._buffer(slot.key)

        return Launch(
            launch.code, tuple(buffer(a) if isinstance(a, Slot) else a for a in launch.arguments), launch.grid
        )

    def _buffer(self, key: Hashable) -> Buffer:
        return self._borrowed.get(key) or self._owned[self.lowered.buffer_of.get(key, key)]
