"""A lowered graph on its device: buffers filled, launches recorded. A step writes a table and replays."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from infer.backend import Device
from infer.buffers import Buffer
from infer.graph.lowering import Lowered, Segment, Slot
from infer.kernels import STEP
from infer.step import ROWS, head_table


class Program:
    """It owns the device. KV pages and step tables grow between steps, and the launches are then recorded again."""

    def __init__(self, lowered: Lowered, device: Device) -> None:
        self.lowered, self.device = lowered, device
        self.vocab = lowered.graph.logits.width
        self.page_counts = [0] * len(lowered.graph.windows)
        self._owned: dict[Hashable, Buffer] = {}
        self._replays: dict[tuple[str, int], Callable[[], None]] = {}
        self._checked = -1
        self.closed = False
        try:
            self._fill()
        except BaseException:
            self.close()
            raise

    def run(self, table: NDArray[np.int32]) -> None:
        """Pass a step's tokens through the body."""
        self._replay("body", self.lowered.body, table)

    def logits(self, rows: Sequence[int]) -> NDArray[np.float32]:
        """[rows, vocab], for rows of the last step. The result is good until the next call to this program."""
        most = max(self.lowered.head.launches)
        if len(rows) > most:
            logits = np.empty((len(rows), self.vocab), np.float32)
            for start in range(0, len(rows), most):
                logits[start : start + most] = self.logits(rows[start : start + most])
            return logits
        self._replay("head", self.lowered.head, head_table(rows))
        data = self._buffer(self.lowered.graph.logits).memory.read(4 * len(rows) * self.vocab)
        return data.view(np.float32).reshape(len(rows), self.vocab)

    def grow(self, kind: int, count: int) -> None:
        """Make room for `count` pages of a kind, keeping the present ones. Only one layer is ever held twice."""
        for cache, pages in self.lowered.pages.items():
            if cache.kind == kind and self._owned[cache].nbytes < count * pages.page_bytes:
                self._resize(cache, count * pages.page_bytes, keep=self.page_counts[kind] * pages.page_bytes)
        self.page_counts[kind] = count

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._replays.clear()
        while self._owned:
            self.device.pool.release(self._owned.popitem()[1])
        self.device.close()

    def _fill(self) -> None:
        lowered, pool = self.lowered, self.device.pool
        matrices = [(weight.stored, matrix) for weight, matrix in lowered.matrices.items()]
        self.device.prepare([launch for _, launches in lowered.choices.values() for launch in launches], matrices)
        self._owned.update(zip(lowered.matrices, self.device.store(matrices), strict=True))
        for constant in lowered.constants:
            self._owned[constant] = pool.acquire(4 * constant.width, constant.name)
            self._owned[constant].memory.write(constant.read())
        for index, nbytes in enumerate(lowered.buffer_sizes):
            self._owned[index] = pool.acquire(nbytes, "activations")
        for cache, pages in lowered.pages.items():
            self._owned[cache] = pool.acquire(pages.page_bytes, "the KV cache")
        for segment in ("body", "head"):
            self._owned[segment] = pool.acquire(4096, "the step table")

    def _resize(self, key: Hashable, nbytes: int, keep: int = 0) -> None:
        old, pool = self._owned[key], self.device.pool
        self._replays.clear()
        new = pool.acquire(nbytes, old.label)
        try:
            new.memory.copy_from(old.memory, keep)
            self._owned[key] = new
        finally:
            pool.release(old if self._owned[key] is new else new)
            pool.trim()

    def _replay(self, name: str, segment: Segment, table: NDArray[np.int32]) -> None:
        if table.nbytes > self._owned[name].nbytes:
            self._resize(name, 2 * table.nbytes)
        if self._checked != self.device.pool.releases:
            for buffer in self._owned.values():
                _ = buffer.memory  # A recording holds bare addresses, so a released buffer must be caught here.
            self._checked = self.device.pool.releases
        bucket = next(rows for rows in segment.launches if rows >= table[ROWS])
        if (name, bucket) not in self._replays:
            self._replays[name, bucket] = self._record(segment, bucket, self._owned[name])
        self._owned[name].memory.write(table)
        self._replays[name, bucket]()

    def _record(self, segment: Segment, bucket: int, table: Buffer) -> Callable[[], None]:
        def bind(argument: object) -> object:
            if not isinstance(argument, Slot):
                return argument
            return table if argument.key is STEP else self._buffer(argument.key)

        launches = [
            replace(launch, arguments=tuple(map(bind, launch.arguments))) for launch in segment.launches[bucket]
        ]
        return self.device.record(launches, table, bucket)

    def _buffer(self, key: Hashable) -> Buffer:
        return self._owned[self.lowered.buffer_of.get(key, key)]
