"""A compiled model on its devices. A step writes its tables and replays each partition in turn."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from infer.backend import Device, DeviceLost
from infer.buffers import Buffer
from infer.checkpoints.mapped import FileChanged
from infer.checkpoints.watch import FileWatch
from infer.compiler.device_map import OTHER_PROCESS
from infer.compiler.lowering import LoweredGraph
from infer.compiler.partitioning import Partition
from infer.compiler.segment import LoweredNode
from infer.errors import UsageError
from infer.graph.ir import Activation, Node
from infer.ops.sample import MASKS
from infer.runtime.device_state import DeviceState
from infer.runtime.executor import Capacity, Executor, Floats, HeadInputs, HeadOutput, StepInputs
from infer.runtime.multi_step import TokenFeeder
from infer.step import ROWS, SLOTS


@dataclass(frozen=True)
class Breakpoint:
    """A watched step, paused before one of its nodes. The watcher must call `run` to run that node."""

    node: Node
    planned: LoweredNode
    in_head: bool
    table: NDArray[np.int32]
    run: Callable[[], None]

    @property
    def rows(self) -> int:
        return int(self.table[ROWS])


class Program:
    """The `Executor` for this process's devices. It holds a `DeviceState` for each, and moves activations between."""

    max_in_flight = 1

    def __init__(
        self,
        parts: Sequence[LoweredGraph],
        primary: Executor | None = None,
        weights_from: DeviceState | None = None,
        *,
        has_own_device: bool = False,
        lender: DeviceState | None = None,
        is_adapter: bool = False,
    ) -> None:
        """A program closes its devices, unless it is an auxiliary that runs on a device of its `primary`."""
        self.lowered = parts[0]
        self.device = parts[0].device
        self.graph = parts[0].graph
        self.partitioned = parts[0].partitioned
        self.device_states = {lowered.number: DeviceState(lowered, weights_from, lender) for lowered in parts}
        self.transferred: dict[Activation, Floats] = {}
        """The activations that passed from one device to another in the latest step."""
        self.closed = False
        self.auxiliaries = set[Program]()
        self._primary = primary
        self._owns_devices = has_own_device or not primary
        self._needs_whole_sequence = self.graph.needs_whole_sequence
        self._partitions = [each for each in self.partitioned.partitions if each.device in self.device_states]
        self._partitions += [Partition(p.number, "copies", tuple(p.copies.nodes)) for p in parts if p.copies.nodes]
        self._groups: dict[tuple[str, ...], list[tuple[Partition, ...]]] = {}
        self._watcher: Callable[[Breakpoint], None] | None = None
        self._feeder: TokenFeeder | None = None
        if primary:
            primary.auxiliaries.add(self)
        try:
            for state in self.device_states.values():
                state.fill()
            # Filling measures a device's speed, on which the head's rows depend.
            self.capacity = Capacity.of_all(list(map(_capacity, self.device_states.values())))
            self.cache_counts = dict.fromkeys(self.capacity.unit_bytes, 0)
            self._files = FileWatch(tensor for state in self.device_states.values() for tensor in state.in_place)
            decodes = not primary or is_adapter
            if len(parts) == 1 and decodes and OTHER_PROCESS not in self.partitioned.placement.layer_devices:
                self._feeder = TokenFeeder.of(state)
        except BaseException:
            self.close()
            raise

    def auxiliary_device(self, *, is_large: bool) -> Device:
        host = self.partitioned.placement.host
        return self.partitioned.devices[host] if is_large and host is not None else self.device

    def start(self, inputs: StepInputs) -> Callable[[], list[HeadOutput]]:
        self._check_files()
        for name, row, values in inputs.external:
            self._write_external(name, row, values)
        if not inputs.heads:
            self.run(body=inputs.body)
        outputs: list[HeadOutput] = []
        for index, head in enumerate(inputs.heads):
            if index:  # The last run's results are about to be overwritten.
                logits, tokens = self._read_head(inputs.heads[index - 1])
                outputs.append((None if logits is None else logits.copy(), tokens))
            if head.masks is not None:
                self._write_external(MASKS, 0, head.masks)
            body = {} if index else {"body": inputs.body}  # The body is submitted with the first head.
            self.run(**body, head=head.table)

        def finish() -> list[HeadOutput]:
            last = list(map(self._read_head, inputs.heads[-1:]))
            self._check_files()  # A file may have changed while the step read it.
            return outputs + last

        return finish

    def can_multi_step(self, rows: int) -> bool:
        if not self._feeder or self._watcher:
            return False
        return rows <= self.capacity.head_buckets[-1] and self._feeder.try_allocate()

    def start_multi_step(
        self, body: NDArray[np.int32], head: NDArray[np.int32], steps: int
    ) -> Callable[[], list[list[int]]]:
        """Submit decode steps, from the tables of the first. The function gives each row's sampled tokens."""
        feeder = self._feeder
        assert feeder
        (state,) = self.device_states.values()
        rows = dict.fromkeys(("body", "head"), int(head[ROWS]))
        state.set_tables({"body": body, "head": head})
        for _ in range(steps):
            for partitions in self._partition_groups(tuple(rows)):
                state.run(partitions, rows)
            feeder.advance()

        def finish() -> list[list[int]]:
            tokens = feeder.read(steps, rows["head"])
            self._check_files()
            return tokens

        return finish

    def copy(self, table: NDArray[np.int32]) -> None:
        self.run(copies=table)

    def run(self, **tables: NDArray[np.int32]) -> None:
        """Replay the segments whose tables are given: `body`, `head` or `copies`. A head continues the last body."""
        rows = {name: int(table[ROWS]) for name, table in tables.items()}
        for state in self.device_states.values():
            state.set_tables(tables)
        for partitions in self._partition_groups(tuple(tables)):
            state = self.device_states[partitions[0].device]
            for x in partitions[0].receives:
                state.buffer(x).memory.write(self.transferred[x])
            if self._watcher:
                for partition in partitions:
                    self._run_watched(partition, tables[partition.segment], self._watcher)
            else:
                state.run(partitions, rows)
            for x in partitions[-1].sends:
                self.transferred[x] = self.read(x, rows[partitions[-1].segment]).copy()

    @contextmanager
    def with_breakpoints(self, watcher: Callable[[Breakpoint], None]) -> Iterator[None]:
        """Pause steps before each node. They run the same kernels on the same buffers, but no launches are merged."""
        self._watcher = watcher
        try:
            yield
        finally:
            self._watcher = None

    def only(self, task: str) -> DeviceState:
        """The state of the one device that holds all the weights. If there is none, the error names the `task`."""
        if len(self.device_states) > 1 or self.partitioned.uploads_weights:
            raise UsageError(
                f"{task} needs the whole model on one device. Leave out layer_split, cpu_experts and expert_cache, "
                "or use a smaller model of the same family."
            )
        return self.device_states[self.lowered.number]

    def wait(self) -> None:
        for state in self.device_states.values():
            state.wait()

    def write(self, activation: Activation, values: Floats) -> None:
        self._buffer(activation).memory.write(np.ascontiguousarray(values, np.float32))

    def read(self, activation: Activation, rows: int) -> Floats:
        """An activation as [rows, width]. The array is valid until the next run."""
        data = self._buffer(activation).memory.read(4 * rows * activation.width)
        return data.view(np.float32).reshape(rows, activation.width)

    def cache_buffers(self) -> list[tuple[int, Buffer, int]]:
        """Each buffer of KV pages or of slots: their kind, the buffer, and the bytes of one. Resizing replaces them."""
        found = []
        for state in self.device_states.values():
            lowered = state.lowered
            found += [(cache.kind, state.buffer(cache), pages.page_bytes) for cache, pages in lowered.pages.items()]
            found += [(SLOTS, state.buffer(each), slots.slot_bytes) for each, slots in lowered.states.items()]
        return found

    def cache_fits(self, counts: Mapping[int, int], promised: bool) -> bool:
        return all(state.cache_fits(counts, promised=promised) for state in self.device_states.values())

    def resize_cache(self, kind: int, count: int) -> None:
        # This stays true if a device fails part of the way.
        self.cache_counts[kind] = min(self.cache_counts.get(kind, 0), count)
        for state in self.device_states.values():
            state.resize_cache(kind, count)
        self.cache_counts[kind] = count

    def max_step_rows(self, positions: int) -> int:
        if self._needs_whole_sequence:
            return self.capacity.body_buckets[-1]
        return min(state.max_step_rows(positions) for state in self.device_states.values())

    def expert_counts(self) -> tuple[int, int]:
        lrus = [cache.lru for state in self.device_states.values() for cache in list(state.expert_caches.values())]
        return sum(lru.hits for lru in lrus), sum(lru.misses for lru in lrus)

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        with ExitStack() as cleanup:
            for device in self.partitioned.devices.values():
                cleanup.callback(device.close if self._owns_devices else device.pool.trim)
            if self._feeder:
                self._feeder.close()
            for auxiliary in list(self.auxiliaries):  # They go first, since they may have borrowed buffers.
                auxiliary.close()
            for state in self.device_states.values():
                state.close()
            if self._primary:
                self._primary.auxiliaries.discard(self)

    def _check_files(self) -> None:
        """A changed weight file counts as a lost device, since the KV cache can no longer be trusted either."""
        try:
            self._files.check()
        except FileChanged as error:
            raise DeviceLost(str(error)) from error

    def _read_head(self, head: HeadInputs) -> HeadOutput:
        rows = int(head.table[ROWS])
        logits = self.read(self.graph.result, head.logit_rows) if head.logit_rows else None
        if head.logit_rows == rows:
            return logits, []
        assert self.partitioned.sampled
        return logits, self.read(self.partitioned.sampled, rows)[head.logit_rows :, 0].astype(int).tolist()

    def _buffer(self, activation: Activation) -> Buffer:
        return self.device_states[self.partitioned.device_of[self.partitioned.producer[activation]]].buffer(activation)

    def _write_external(self, name: str, row: int, values: Floats) -> None:
        for state in self.device_states.values():
            external = state.lowered.external_inputs.get(name)
            if external:
                state.buffer(external).memory.write(np.ascontiguousarray(values, np.float32), 4 * row * external.width)

    def _partition_groups(self, segments: tuple[str, ...]) -> list[tuple[Partition, ...]]:
        """The partitions of some segments, grouped where they can be submitted together, as a body and head can."""
        if segments not in self._groups:
            groups: list[tuple[Partition, ...]] = []
            for partition in (each for each in self._partitions if each.segment in segments):
                if groups and self._can_join(groups[-1][-1], partition):
                    groups[-1] += (partition,)
                else:
                    groups.append((partition,))
            self._groups[segments] = groups
        return self._groups[segments]

    def _can_join(self, first: Partition, second: Partition) -> bool:
        needs_host = first.sends or second.receives or self.partitioned.uploads_weights
        return first.device == second.device and not needs_host

    @cached_property
    def _single_nodes(self) -> dict[Node, Partition]:
        """A partition for each node alone. They are kept because recordings are looked up by partition."""
        return {node: Partition(each.device, each.segment, (node,)) for each in self._partitions for node in each.nodes}

    def _run_watched(
        self, partition: Partition, table: NDArray[np.int32], watcher: Callable[[Breakpoint], None]
    ) -> None:
        state = self.device_states[partition.device]
        rows = int(table[ROWS])
        for node in partition.nodes:
            run = partial(state.run, (self._single_nodes[node],), {partition.segment: rows})
            lowered_node = state.segments[partition.segment].planned(node, rows)
            watcher(Breakpoint(node, lowered_node, partition.segment == "head", table, run))


def _capacity(state: DeviceState) -> Capacity:
    lowered = state.lowered
    units = {kind: sum(sizes) for kind, sizes in lowered.unit_bytes.items()}
    return Capacity(list(lowered.body.plans), state.head_buckets(), units, lowered.partitioned.sampled is not None)
