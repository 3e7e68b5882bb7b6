"""All that a program has on one device: weights, activations, KV pages and step tables, and launches bound to them."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable, Mapping
from functools import partial

import numpy as np
from numpy.typing import NDArray

from infer.buffers import Buffer
from infer.checkpoints import StoredTensor
from infer.compiler.lowering import LoweredGraph
from infer.compiler.partitioning import Partition
from infer.compiler.segment import BufferRef, LaunchGroup, bind
from infer.graph.ir import KvCache, Node, State, Weight, inputs_of
from infer.kernels import STEP, Launch
from infer.ops import Experts, GatedMatMul, MatMul
from infer.runtime.expert_cache import ExpertCache
from infer.runtime.streaming import Bytes, WeightStreamer, host_copy
from infer.runtime.submissions import BoundGroup, Submitter
from infer.step import SLOTS
from infer.tensor import InPlace

STEP_TABLE_RESERVE = 2**15
"""The bytes that the KV cache leaves free for the step tables to grow into."""


class DeviceState:
    """Allocates the buffers of a lowered graph, and records and replays its launches.

    KV pages, state slots and step tables grow between steps, and the launches are then recorded again.
    """

    def __init__(
        self, lowered: LoweredGraph, weights_from: DeviceState | None = None, lender: DeviceState | None = None
    ) -> None:
        """It loads no matrices if it can share those of `weights_from`, which must have the same graph.

        A `lender` has another graph on the same device. It lends the matrices, caches and states that both graphs use.
        """
        self.lowered = lowered
        self.device = lowered.device
        self.segments = {"body": lowered.body, "head": lowered.head, "copies": lowered.copies}
        self.counts = dict.fromkeys(lowered.unit_bytes, 0)
        self.expert_caches: dict[Node, ExpertCache] = {}
        self.in_place: list[StoredTensor] = []
        """The tensors that steps read from their files."""
        self._owned: dict[Hashable, Buffer] = {}
        self._aliases: dict[Hashable, Buffer] = {}
        if weights_from:
            shared = map(weights_from.buffer, weights_from.lowered.matrices)
            self._aliases.update(zip(lowered.matrices, shared, strict=True))
        self._lender = lender
        self._borrowers = weakref.WeakSet[DeviceState]()
        if lender:
            lender._borrowers.add(self)
            self._aliases.update(lender._matrices_for(lowered))
        self._distinct_nodes = {
            bucket: list({each.site: each for each in plan}.values()) for bucket, plan in lowered.body.plans.items()
        }
        self._streamer = WeightStreamer({}, {})
        self._uploads_before: dict[Node, list[Weight]] = {}
        self._submitter = Submitter(self.device, self.wait)
        self._releases_checked = -1

    def fill(self) -> None:
        """Compile the kernels, load the weights and allocate the buffers. If this fails, the caller must `close`."""
        lowered = self.lowered
        pool = self.device.pool
        for constant in lowered.constants:
            self._owned[constant] = pool.acquire(4 * constant.width, constant.name)
            self._owned[constant].memory.write(constant.read())
        self._load_weights()  # A cache of experts takes over the buffer of their biases.
        for index, nbytes in enumerate(lowered.buffer_sizes):
            self._owned[index] = pool.acquire(nbytes, "activations")
        for cache, pages in () if self._lender else lowered.pages.items():
            self._owned[cache] = pool.acquire(pages.page_bytes, "the KV cache")
        for state, slots in () if self._lender else lowered.states.items():
            self._owned[state] = pool.acquire(slots.slot_bytes, "recurrent state")
        for name in self.segments:
            self._owned[name] = pool.acquire(min(8192, self.device.info.limits.binding), "the step table")
        if self._submitter.sizer.measures:
            self._probe_speed()

    def close(self) -> None:
        self._submitter.forget()
        while self._owned:
            self.device.pool.release(self._owned.popitem()[1])
        self._streamer = WeightStreamer({}, {})  # This frees the host's copies.
        self.expert_caches.clear()

    def buffer(self, key: Hashable) -> Buffer:
        if self._lender and isinstance(key, KvCache | State):  # It moves when it grows.
            return self._lender.buffer(key)
        return self._aliases.get(key) or self._owned[self.lowered.buffer_of.get(key, key)]

    def set_tables(self, tables: Mapping[str, NDArray[np.int32]]) -> None:
        for name, table in tables.items():
            if table.nbytes > self._owned[name].nbytes:
                self._resize(name, max(min(2 * table.nbytes, self.device.info.limits.binding), table.nbytes))
        if self._releases_checked != self.device.pool.releases:
            for buffer in self._owned.values():
                _ = buffer.memory  # A recording holds bare addresses, so a released buffer must be caught here.
            self._releases_checked = self.device.pool.releases
        for name, table in tables.items():
            self._owned[name].memory.write(table)
        if "body" in tables:
            self._submitter.note_depths(tables["body"])

    def run(self, partitions: tuple[Partition, ...], rows: Mapping[str, int]) -> None:
        """Replay partitions together, after the uploads that the first needs. `rows` has each segment's row count."""
        key = partitions, *(self.segments[each.segment].bucket(rows[each.segment]) for each in partitions)
        node = partitions[0].nodes[0]
        groups = partial(self._bound_groups, partitions, rows)
        # With a cache of experts, a replay may run only some of the choices, so its time would mislead.
        replay = partial(self._submitter.replay, key, groups, rows, may_time=node not in self.expert_caches)
        if node in self.expert_caches:
            buffers = self.buffer(node.inputs.routing), self.buffer(node.outputs[0])
            return self.expert_caches[node].run(replay, *buffers, rows[partitions[0].segment])
        if node in self._uploads_before:
            self._streamer.upload(self._uploads_before[node])
        replay()

    def wait(self) -> None:
        self._owned["body"].memory.read(4)

    def max_step_rows(self, positions: int) -> int:
        """How many rows may attend to so many positions in a step, before one node is too much work to submit."""

        def heaviest(bucket: int) -> int:
            return max((node.work(positions) for node in self._distinct_nodes[bucket]), default=0)

        return self._submitter.sizer.max_rows(list(self._distinct_nodes), heaviest)

    def head_buckets(self) -> list[int]:
        """The head's buckets, up to the most rows for which no node is too much work to submit."""
        plans = self.lowered.head.plans

        def heaviest(bucket: int) -> int:
            return max((node.work(0) for node in plans[bucket]), default=0)

        max_rows = self._submitter.sizer.max_rows(list(plans), heaviest)
        return sorted({min(bucket, max_rows) for bucket in plans})

    @property
    def cache_bytes(self) -> int:
        """What the KV pages and the recurrent state take at present."""
        return sum(self._owned[cache].nbytes for cache in (*self.lowered.pages, *self.lowered.states))

    def cache_fits(self, counts: Mapping[int, int], *, promised: bool) -> bool:
        pool = self.device.pool
        units = self.lowered.unit_bytes
        largest = max((counts[kind] * max(sizes) for kind, sizes in units.items()), default=0)
        if largest > self.device.info.limits.binding:
            return False
        if pool.limit is None and promised:
            return True
        # A device would sooner swap than refuse, so with no limit a fifth of its memory is left alone.
        limit = pool.limit or (self.device.info.memory or 2**62) * 4 // 5
        others = pool.in_use - self.cache_bytes
        wanted = sum(max(counts[kind], 1) * sum(sizes) for kind, sizes in units.items())
        # The largest buffer exists twice while it is copied.
        return not units or others + wanted + largest + STEP_TABLE_RESERVE <= limit

    def resize_cache(self, kind: int, count: int) -> None:
        if kind not in self.counts:
            return
        lowered = self.lowered
        self._submitter.forget()
        kept = self.counts[kind] = min(self.counts[kind], count)
        caches = lowered.states if kind == SLOTS else [cache for cache in lowered.pages if cache.kind == kind]
        for cache, unit in zip(caches, lowered.unit_bytes[kind], strict=True):
            if self._owned[cache].nbytes != max(count, 1) * unit:
                self._resize(cache, max(count, 1) * unit, keep=kept * unit)
        self.counts[kind] = count

    def _matrices_for(self, borrower: LoweredGraph) -> dict[Hashable, Buffer]:
        """The buffers here that hold matrices of another graph, in the layouts that it expects."""
        resident = [weight for weight in self.lowered.matrices if weight in self._owned]
        by_tensor = {weight.stored: weight for weight in resident}
        pairs = {weight: by_tensor[weight.stored] for weight in borrower.matrices if weight.stored in by_tensor}
        # A matrix that is too large for one buffer has been split alike in both graphs.
        shards = [weight for weight in borrower.matrices if weight.borrowed and weight not in pairs]
        for name in {shard.stored.name for shard in shards}:
            theirs, ours = ([each for each in side if each.stored.name == name] for side in (shards, resident))
            if [shard.width for shard in theirs] == [shard.width for shard in ours]:
                pairs.update(zip(theirs, ours, strict=True))
        alike = (weight for weight, own in pairs.items() if borrower.matrices[weight] == self.lowered.matrices[own])
        return {weight: self._owned[pairs[weight]] for weight in alike}

    def _load_weights(self) -> None:
        lowered = self.lowered
        full_stacks = lowered.partitioned.full_stacks
        matrices = {weight: matrix for weight, matrix in lowered.matrices.items() if weight not in self._aliases}
        stored = {weight: full_stacks.get(weight, weight).stored for weight in matrices}
        self.device.prepare(lowered.launches, [(weight.stored, matrix) for weight, matrix in matrices.items()])
        on_host = [weight for weight in matrices if weight in lowered.staging_of or weight in full_stacks]
        copies = {weight: host_copy(self.device, stored[weight], matrices[weight]) for weight in on_host}
        resident = [weight for weight in matrices if weight not in copies]
        if resident:
            buffers = self.device.store([(weight.stored, matrices[weight]) for weight in resident])
            self._owned.update(zip(resident, buffers, strict=True))
        self.in_place = [stored[weight] for weight in matrices if self._stays_in_file(weight)]
        self.in_place += self._lender.in_place if self._lender else ()
        self._start_streaming(copies)
        self._start_expert_caches(copies)

    def _stays_in_file(self, weight: Weight) -> bool:
        """A buffer that maps the file has a size of 0. The host's copy of a matrix in place is the file too."""
        buffer = self._owned.get(weight)
        if buffer and (self.device.info.is_remote or not buffer.nbytes):
            return not buffer.nbytes
        return isinstance(self.lowered.matrices[weight].layout, InPlace)

    def _start_streaming(self, copies: Mapping[Weight, Bytes]) -> None:
        lowered = self.lowered
        for index, nbytes in enumerate(lowered.staging_sizes):
            self._owned["staging", index] = self.device.pool.acquire(nbytes, "a slot for streamed weights")
        staging = {weight: self._owned["staging", index] for weight, index in lowered.staging_of.items()}
        self._aliases.update(staging.items())
        self._streamer = WeightStreamer(copies, staging)
        for segment in (lowered.body, lowered.head):
            nodes = list(filter(lowered.streamed_weights, segment.nodes))
            for i, node in enumerate(nodes):  # The next node's weights are uploaded ahead of time.
                self._uploads_before[node] = [w for each in nodes[i : i + 2] for w in lowered.streamed_weights(each)]

    def _start_expert_caches(self, copies: Mapping[Weight, Bytes]) -> None:
        for node in filter(self.lowered.partitioned.has_cached_experts, self.lowered.nodes):
            assert isinstance(node.op, Experts)
            stacks = []
            for weight in inputs_of([node], Weight):
                nbytes = self.lowered.matrices[weight].nbytes
                self._owned[weight] = self.device.pool.acquire(nbytes, "the cache of experts")
                stacks.append((copies[weight], self._owned[weight]))
            if node.inputs.biases:
                biases = self.lowered.partitioned.full_biases[node.inputs.biases].read()
                stacks.append((biases.view(np.uint8), self._owned[node.inputs.biases]))
            experts_per_token = node.inputs.routing.width // 2
            self.expert_caches[node] = ExpertCache(stacks, node.op.count, experts_per_token, node.inputs.x.width)

    def _resize(self, key: Hashable, nbytes: int, keep: int = 0) -> None:
        for state in (self, *self._borrowers):
            state._submitter.forget()
        old = self._owned[key]
        new = self.device.pool.acquire(nbytes, old.label)
        try:
            if keep:
                new.memory.copy_from(old.memory, keep)
            self._owned[key] = new
        finally:
            self.device.pool.release(old if self._owned[key] is new else new)
            self.device.pool.trim()

    def _probe_speed(self) -> None:
        """Time the largest product, so that the first step is already sized to the device."""
        body = self.lowered.body
        products = (node for node in body.nodes if isinstance(node.op, MatMul | GatedMatMul))
        node = max(products, key=lambda each: body.planned(each, body.max_rows).work(0), default=None)
        if node is None:
            return

        def seconds(rows: int) -> float:
            group = LaunchGroup((node,), body.planned(node, rows).launches)
            return self._submitter.seconds_for(self._bound_group("body", group, body.bucket(rows)), rows)

        self._submitter.sizer.probe(list(body.plans), lambda bucket: body.planned(node, bucket).work(0), seconds)

    def _bound_groups(self, partitions: Iterable[Partition], rows: Mapping[str, int]) -> list[BoundGroup]:
        groups: list[BoundGroup] = []
        for partition in partitions:
            segment = self.segments[partition.segment]
            bucket = segment.bucket(rows[partition.segment])
            groups += (self._bound_group(partition.segment, g, bucket) for g in segment.runs(partition.nodes, bucket))
        return groups

    def _bound_group(self, segment: str, group: LaunchGroup, bucket: int) -> BoundGroup:
        table = self._owned[segment]
        nodes = [self.segments[segment].planned(node, bucket) for node in group.nodes]
        return BoundGroup(segment, bucket, table, nodes, [self._bind(launch, table) for launch in group.launches])

    def _bind(self, launch: Launch, table: Buffer) -> Launch:
        return bind(launch, BufferRef, lambda ref: table if ref.key is STEP else self.buffer(ref.key))
