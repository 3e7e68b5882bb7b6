"""All that a program has on one device: weights, activations, KV pages and step tables, and launches bound to them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from infer.backend import Part
from infer.buffers import Buffer
from infer.checkpoints import StoredTensor
from infer.compiler.lowering import Lowered
from infer.compiler.partitioning import Partition
from infer.compiler.segment import Slot
from infer.graph.ir import Node, Weight, inputs_of
from infer.kernels import STEP, Launch
from infer.ops import Experts
from infer.runtime.uploads import Bytes, ExpertCache, Streamer, host_copy
from infer.step import SLOTS
from infer.tensor import PAGE, InPlace

SPARE = 2**15
"""Bytes that the cache leaves for the step tables to grow into."""


class DeviceState:
    """KV pages, slots and step tables grow between steps, and the launches are then recorded again."""

    def __init__(self, lowered: Lowered, lender: DeviceState | None = None) -> None:
        """It may borrow the matrices of a holding with the same graph."""
        self.lowered, self.device = lowered, lowered.device
        self.segments = {"body": lowered.body, "head": lowered.head, "copies": lowered.copies}
        self.counts = dict.fromkeys(lowered.unit_bytes, 0)
        """How many pages of each kind there are, and how many slots."""
        self.expert_caches: dict[Node, ExpertCache] = {}
        self._owned: dict[Hashable, Buffer] = {}
        self._borrowed: dict[Hashable, Buffer] = {}
        if lender:
            self._borrowed.update(zip(lowered.matrices, map(lender.buffer, lender.lowered.matrices), strict=True))
        self._distinct = list({each.site: each for each in lowered.body.plans[lowered.body.max_rows]}.values())
        self._streamer, self._ahead = Streamer({}, {}), dict[Node, list[Weight]]()
        self._replays: dict[Hashable, list[Callable[[], None]]] = {}
        self._checked = -1
        self.in_place: list[StoredTensor] = []
        """The tensors that steps read from their files."""

    def fill(self) -> None:
        """If it fails, the caller closes it."""
        lowered, pool = self.lowered, self.device.pool
        own, staying = {} if self._borrowed else lowered.matrices, lowered.resident
        self.device.prepare(lowered.launches, [(weight.stored, matrix) for weight, matrix in own.items()])
        copies = {weight: self._host_copy(weight) for weight in own if weight not in staying}
        if resident := {weight: matrix for weight, matrix in own.items() if weight not in copies}:
            buffers = self.device.store([(weight.stored, matrix) for weight, matrix in resident.items()])
            self._owned.update(zip(resident, buffers, strict=True))
        self.in_place = [self._whole(weight).stored for weight in own if self._stays_in_file(weight)]
        self._make_room_for(copies)
        for constant in lowered.constants:
            self._owned[constant] = pool.acquire(4 * constant.width, constant.name)
            self._owned[constant].memory.write(constant.read())
        for index, nbytes in enumerate(lowered.buffer_sizes):
            self._owned[index] = pool.acquire(nbytes, "activations")
        for cache, pages in lowered.pages.items():
            self._owned[cache] = pool.acquire(pages.page_bytes, "the KV cache")
        for state, slots in lowered.states.items():
            self._owned[state] = pool.acquire(slots.slot_bytes, "recurrent state")
        for name in self.segments:
            self._owned[name] = pool.acquire(min(8192, self.device.info.limits.binding), "the step table")

    def close(self) -> None:
        self._replays.clear()
        while self._owned:
            self.device.pool.release(self._owned.popitem()[1])
        self._streamer = Streamer({}, {})  # The host's copies go too.
        self.expert_caches.clear()

    def buffer(self, key: Hashable) -> Buffer:
        return self._borrowed.get(key) or self._owned[self.lowered.buffer_of.get(key, key)]

    def set_tables(self, tables: Mapping[str, NDArray[np.int32]]) -> None:
        for name, table in tables.items():
            if table.nbytes > self._owned[name].nbytes:
                self._resize(name, max(min(2 * table.nbytes, self.device.info.limits.binding), table.nbytes))
        if self._checked != self.device.pool.releases:
            for buffer in self._owned.values():
                _ = buffer.memory  # A recording holds bare addresses, so a released buffer must be caught here.
            self._checked = self.device.pool.releases
        for name, table in tables.items():
            self._owned[name].memory.write(table)

    def run(self, partitions: tuple[Partition, ...], rows: Mapping[str, int]) -> None:
        """Submit legs as one, with the uploads that the first of them needs. `rows` are those of each segment."""
        key = (
            partitions,
            *(self.segments[partition.segment].bucket(rows[partition.segment]) for partition in partitions),
        )
        if (replays := self._replays.get(key)) is None:
            replays = self._replays[key] = [self.device.record(parts) for parts in self._submissions(partitions, rows)]

        def replay() -> None:
            for each in replays:
                each()

        if cache := self.expert_caches.get(node := partitions[0].nodes[0]):
            return cache.run(
                replay, self.buffer(node.inputs[1]), self.buffer(node.outputs[0]), rows[partitions[0].segment]
            )
        if node in self._ahead:
            self._streamer.upload(self._ahead[node])
        replay()

    def wait(self) -> None:
        self._owned["body"].memory.read(4)

    def most_rows(self, positions: int) -> int:
        """How many rows a step may have if they look back this far, so that no one node is too much to submit."""
        heaviest = max((planned.work(positions) for planned in self._distinct), default=0)
        return max(min(self.lowered.body.max_rows, self.device.info.limits.work // max(heaviest, 1)), 1)

    def has_room(self, counts: Mapping[int, int], *, promised: bool) -> bool:
        """For so many pages and slots. What was `promised` at load is refused only by a limit."""
        pool, info, units = self.device.pool, self.device.info, self.lowered.unit_bytes
        largest = max((counts[kind] * max(sizes) for kind, sizes in units.items()), default=0)
        if largest > info.limits.binding:
            return False
        if pool.limit is None and promised:
            return True
        # A device would sooner swap than refuse, so with no limit a fifth of its memory is left alone.
        limit = pool.limit or (info.memory or 2**62) * 4 // 5
        others = pool.in_use - sum(self._owned[held].nbytes for held in (*self.lowered.pages, *self.lowered.states))
        wanted = sum(max(counts[kind], 1) * sum(sizes) for kind, sizes in units.items())
        return not units or others + wanted + largest + SPARE <= limit  # One layer is held twice while it is copied.

    def resize_cache(self, kind: int, count: int) -> None:
        """Have `count` pages of a kind, or slots, keeping what is in them. Only one layer is ever held twice."""
        if kind not in self.counts:
            return
        lowered = self.lowered
        self._replays.clear()
        kept = self.counts[kind] = min(self.counts[kind], count)
        holders = lowered.states if kind == SLOTS else [cache for cache in lowered.pages if cache.kind == kind]
        for holder, unit in zip(holders, lowered.unit_bytes[kind], strict=True):
            if self._owned[holder].nbytes != max(count, 1) * unit:
                self._resize(holder, max(count, 1) * unit, keep=kept * unit)
        self.counts[kind] = count

    def _whole(self, weight: Weight) -> Weight:
        """All the experts, for the matrix of a cache of them."""
        return self.lowered.partitioned.stacks.get(weight, weight)

    def _stays_in_file(self, weight: Weight) -> bool:
        """A mapped file costs a device nothing. The host's copy of a matrix in place is the file too."""
        buffer = self._owned.get(weight)
        if buffer and (self.device.info.is_remote or not buffer.nbytes):
            return not buffer.nbytes
        return isinstance(self.lowered.matrices[weight].layout, InPlace)

    def _host_copy(self, weight: Weight) -> Bytes:
        """Of a streamed matrix, or of all the experts behind a cache. It never takes more room than their slots."""
        whole, matrix = self._whole(weight), self.lowered.matrices[weight]
        return host_copy(self.device, whole.stored, replace(matrix, rows=whole.width), matrix.rows)

    def _make_room_for(self, copies: Mapping[Weight, Bytes]) -> None:
        lowered, pool = self.lowered, self.device.pool
        for index, nbytes in enumerate(lowered.slot_sizes):
            self._owned["slot", index] = pool.acquire(nbytes, "a slot for streamed weights")
        slots = {weight: self._owned["slot", index] for weight, index in lowered.slot_of.items()}
        self._borrowed.update(slots.items())
        self._streamer = Streamer(copies, slots)
        for segment in (lowered.body, lowered.head):
            nodes = [node for node in segment.nodes if lowered.streamed_by(node)]
            for i, node in enumerate(nodes):
                self._ahead[node] = [weight for each in nodes[i : i + 2] for weight in lowered.streamed_by(each)]
            for node in filter(lowered.partitioned.has_cached_experts, segment.nodes):
                assert isinstance(node.op, Experts)
                for weight in (weights := inputs_of([node], Weight)):
                    self._owned[weight] = pool.acquire(lowered.matrices[weight].nbytes, "the cache of experts")
                stacks, (x, routing, *_) = [(copies[weight], self._owned[weight]) for weight in weights], node.inputs
                self.expert_caches[node] = ExpertCache(stacks, node.op.count, routing.width // 2, x.width)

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

    def _submissions(self, partitions: Iterable[Partition], rows: Mapping[str, int]) -> Iterator[list[Part]]:
        """The launches, cut wherever a submission could pass the device's bound with the cache as it is now."""
        positions, parts, work = max(self.counts.values(), default=0) * PAGE, list[Part](), 0
        for partition in partitions:
            segment, table, launches = self.segments[partition.segment], self._owned[partition.segment], list[Launch]()
            bucket = segment.bucket(rows[partition.segment])
            for run in segment.runs(partition.nodes, bucket):
                more = bucket * sum(segment.planned(node, bucket).work(positions) for node in run.nodes)
                if work and work + more > self.device.info.limits.work:
                    yield [*parts, Part(launches, table, bucket)]
                    parts, launches, work = [], [], 0
                launches += (self._bind(launch, table) for launch in run.launches)
                work += more
            parts.append(Part(launches, table, bucket))
        yield parts

    def _bind(self, launch: Launch, table: Buffer) -> Launch:
        def buffer(slot: Slot) -> Buffer:
            return table if slot.key is STEP else self.buffer(slot.key)

        return Launch(
            launch.code, tuple(buffer(a) if isinstance(a, Slot) else a for a in launch.arguments), launch.grid
        )
