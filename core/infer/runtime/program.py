"""A lowered graph on its devices. A step writes its tables, and replays each leg with what the others hand it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from infer.backend import Device, DeviceLost
from infer.checkpoints.mapped import FileChanged
from infer.checkpoints.watch import FileWatch
from infer.compiler.device_map import AWAY
from infer.compiler.lowering import Lowered
from infer.compiler.partitioning import Partition
from infer.compiler.segment import Planned
from infer.errors import UsageError
from infer.graph.ir import Activation, Node
from infer.runtime.device_state import DeviceState
from infer.runtime.executor import Capacity, Executor, Floats, HeadOutput, StepInputs
from infer.runtime.multi_step import TokenFeeder
from infer.step import ROWS, SamplingParams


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
    depth = 1

    def __init__(
        self,
        parts: Sequence[Lowered],
        host: Executor | None = None,
        lender: DeviceState | None = None,
        *,
        has_own_device: bool = False,
    ) -> None:
        """It owns the devices, unless it is a guest on its host's. A guest may borrow the same graph's matrices."""
        self.partitioned, self.graph, self._host = parts[0].partitioned, parts[0].graph, host
        self._owns_devices = has_own_device or not host
        self.device_states = {lowered.number: DeviceState(lowered, lender) for lowered in parts}
        self.lowered, self.device = parts[0], parts[0].device
        """The first."""
        self.capacity = Capacity.of_all(list(map(_capacity, parts)))
        self.counts = dict.fromkeys(self.capacity.unit_bytes, 0)
        self.carried: dict[Activation, Floats] = {}
        """What the legs of the last step have handed on."""
        self.closed, self.auxiliaries = False, set[Program]()
        if host:
            host.auxiliaries.add(self)
        self._partitions = [
            partition for partition in self.partitioned.partitions if partition.device in self.device_states
        ]
        self._partitions += [
            Partition(each.number, "copies", tuple(each.copies.nodes)) for each in parts if each.copies.nodes
        ]
        self._routes: dict[tuple[str, ...], list[tuple[Partition, ...]]] = {}
        self._watcher: Callable[[Stop], None] | None = None
        self._relay: TokenFeeder | None = None
        try:
            for device_state in self.device_states.values():
                device_state.fill()
            self._files = FileWatch(tensor for each in self.device_states.values() for tensor in each.in_place)
            if len(self.device_states) == 1 and not host and AWAY not in self.partitioned.placement.tiers:
                self._relay = TokenFeeder.of(device_state)
        except BaseException:
            self.close()
            raise

    def auxiliary_device(self, *, is_large: bool) -> Device:
        host = self.partitioned.placement.host
        return self.partitioned.devices[host] if is_large and host is not None else self.device

    def start(self, order: StepInputs) -> Callable[[], list[HeadOutput]]:
        self._check_files()
        for name, row, values in order.given:
            self._give(name, row, values)
        if not order.heads:
            self.run(body=order.body)
        answers = list[HeadOutput]()
        for head in order.heads:
            self.run(**({} if answers else {"body": order.body}), head=head.table)
            rows, logits, picks = int(head.table[ROWS]), None, None
            if head.picks and self.partitioned.picks:
                picks = self.read(self.partitioned.picks, rows).copy()
            if head.logits:
                logits = self.read(self.graph.result, rows)
            answers.append((logits.copy() if logits is not None and len(order.heads) > 1 else logits, picks))
        self._check_files()  # A file may have changed while the step read it.
        return lambda: answers

    def can_multi_step(self, rows: int) -> bool:
        return bool(self._relay and not self._watcher and rows <= self.lowered.head.max_rows and self._relay.ready())

    def start_multi_step(
        self, bodies: Sequence[NDArray[np.int32]], head: NDArray[np.int32], sampling_params: Sequence[SamplingParams]
    ) -> Callable[[], tuple[Floats, list[list[int]]]]:
        """Submit a step for each body, whose tokens the device chooses from the last one's picks."""
        relay = self._relay
        assert relay
        (device_state,), rows = self.device_states.values(), dict.fromkeys(("body", "head"), len(sampling_params))
        device_state.set_tables({"body": bodies[0], "head": head})
        for step in range(len(bodies)):
            for partitions in self._route(tuple(rows)):
                device_state.run(partitions, rows)
            if step + 1 < len(bodies):
                device_state.set_tables({"body": bodies[step + 1]})
            relay.hand_on(step, sampling_params)

        def results() -> tuple[Floats, list[list[int]]]:
            picks_and_tokens = relay.read(len(bodies), len(sampling_params))
            self._check_files()
            return picks_and_tokens

        return results

    def copy(self, table: NDArray[np.int32]) -> None:
        self.run(copies=table)

    def run(self, **tables: NDArray[np.int32]) -> None:
        """Replay the `body`, the `head`, or both. The head continues the last body. Or make `copies`."""
        rows = {name: int(table[ROWS]) for name, table in tables.items()}
        for device_state in self.device_states.values():
            device_state.set_tables(tables)
        for partitions in self._route(tuple(tables)):
            device_state = self.device_states[partitions[0].device]
            for x in partitions[0].takes:
                device_state.buffer(x).memory.write(self.carried[x])
            if self._watcher:
                self._run_watched(device_state, partitions, tables, self._watcher)
            else:
                device_state.run(partitions, rows)
            for x in partitions[-1].gives:
                self.carried[x] = self.read(x, rows[partitions[-1].segment]).copy()

    @contextmanager
    def watched(self, watcher: Callable[[Stop], None]) -> Iterator[None]:
        """Inside, steps run the same kernels on the same buffers, but a node at a time, so that none is merged."""
        self._watcher = watcher
        try:
            yield
        finally:
            self._watcher = None

    def only(self, task: str) -> DeviceState:
        """For a task that is about one device, with all the weights on it."""
        if len(self.device_states) > 1 or self.partitioned.streamed or self.partitioned.stacks:
            raise UsageError(
                f"{task} needs the whole model on one device. Leave out layer_split, cpu_experts and expert_cache, "
                "or use a smaller model of the same family."
            )
        return self.device_states[self.lowered.number]

    def wait(self) -> None:
        for device_state in self.device_states.values():
            device_state.wait()

    def write(self, activation: Activation, values: Floats) -> None:
        self._holder(activation).buffer(activation).memory.write(np.ascontiguousarray(values, np.float32))

    def read(self, activation: Activation, rows: int) -> Floats:
        """[rows, width]. It is good until the next run."""
        data = self._holder(activation).buffer(activation).memory.read(4 * rows * activation.width)
        return data.view(np.float32).reshape(rows, activation.width)

    def has_room(self, counts: Mapping[int, int], promised: bool) -> bool:
        return all(device_state.has_room(counts, promised=promised) for device_state in self.device_states.values())

    def resize_cache(self, kind: int, count: int) -> None:
        self.counts[kind] = min(self.counts.get(kind, 0), count)
        for device_state in self.device_states.values():
            device_state.resize_cache(kind, count)
        self.counts[kind] = count

    def most_rows(self, positions: int) -> int:
        if self._takes_whole_sequences:
            return self.capacity.body_buckets[-1]
        return min(device_state.most_rows(positions) for device_state in self.device_states.values())

    @cached_property
    def _takes_whole_sequences(self) -> bool:
        return self.graph.needs_whole_sequence

    def expert_counts(self) -> tuple[int, int]:
        caches = [
            cache.lru
            for device_state in self.device_states.values()
            for cache in list(device_state.expert_caches.values())
        ]
        return sum(cache.hits for cache in caches), sum(cache.misses for cache in caches)

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        with ExitStack() as each_device:
            for device in self.partitioned.devices.values():
                each_device.callback(device.close if self._owns_devices else device.pool.trim)
            if self._relay:
                self._relay.close()
            for device_state in self.device_states.values():
                device_state.close()
            for auxiliary in list(self.auxiliaries):
                auxiliary.close()
            if self._host:
                self._host.auxiliaries.discard(self)

    def _check_files(self) -> None:
        """Without its weights a program is as lost as without its device, and so is all that it has cached."""
        try:
            self._files.check()
        except FileChanged as error:
            raise DeviceLost(str(error)) from error

    def _holder(self, activation: Activation) -> DeviceState:
        return self.device_states[self.partitioned.device_of[self.partitioned.maker[activation]]]

    def _give(self, name: str, row: int, values: Floats) -> None:
        for device_state in self.device_states.values():
            if given := device_state.lowered.givens.get(name):
                device_state.buffer(given).memory.write(np.ascontiguousarray(values, np.float32), 4 * row * given.width)

    def _route(self, segments: tuple[str, ...]) -> list[tuple[Partition, ...]]:
        """The legs of some segments. The body's last and the head's first are submitted as one if they can be."""
        if segments not in self._routes:
            route = list[tuple[Partition, ...]]()
            for partition in (partition for partition in self._partitions if partition.segment in segments):
                if route and self._runs_on(route[-1][-1], partition):
                    route[-1] += (partition,)
                else:
                    route.append((partition,))
            self._routes[segments] = route
        return self._routes[segments]

    def _runs_on(self, before: Partition, partition: Partition) -> bool:
        uploads = self.partitioned.streamed or self.partitioned.stacks
        return before.device == partition.device and not (before.gives or partition.takes or uploads)

    @cached_property
    def _alone(self) -> dict[Node, tuple[Partition]]:
        return {
            node: (Partition(partition.device, partition.segment, (node,)),)
            for partition in self._partitions
            for node in partition.nodes
        }

    def _run_watched(
        self,
        device_state: DeviceState,
        partitions: Sequence[Partition],
        tables: Mapping[str, NDArray[np.int32]],
        watcher: Callable[[Stop], None],
    ) -> None:
        for partition in partitions:
            table, rows = tables[partition.segment], int(tables[partition.segment][ROWS])
            for node in partition.nodes:
                run = partial(device_state.run, self._alone[node], {partition.segment: rows})
                planned = device_state.segments[partition.segment].planned(node, rows)
                watcher(Stop(node, planned, partition.segment == "head", table, run))


def _capacity(lowered: Lowered) -> Capacity:
    units = {kind: sum(sizes) for kind, sizes in lowered.unit_bytes.items()}
    return Capacity(list(lowered.body.plans), list(lowered.head.plans), units, lowered.partitioned.picks is not None)
