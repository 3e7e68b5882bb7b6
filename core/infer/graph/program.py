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
from infer.errors import UsageError
from infer.graph.holding import Holding
from infer.graph.ir import Activation, Node
from infer.graph.lowering import Lowered
from infer.graph.outline import Leg
from infer.graph.placement import AWAY
from infer.graph.relay import Relay
from infer.graph.runnable import Answer, Capacity, Floats, Order, Runnable
from infer.graph.segment import Planned
from infer.step import ROWS, Draws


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
        host: Runnable | None = None,
        lender: Holding | None = None,
        *,
        has_own_device: bool = False,
    ) -> None:
        """It owns the devices, unless it is a guest on its host's. A guest may borrow the same graph's matrices."""
        self.outline, self.graph, self._host = parts[0].outline, parts[0].graph, host
        self._owns_devices = has_own_device or not host
        self.holdings = {lowered.number: Holding(lowered, lender) for lowered in parts}
        self.lowered, self.device = parts[0], parts[0].device
        """The first."""
        self.capacity = Capacity.of_all(list(map(_capacity, parts)))
        self.counts = dict.fromkeys(self.capacity.unit_bytes, 0)
        self.carried: dict[Activation, Floats] = {}
        """What the legs of the last step have handed on."""
        self.closed, self.guests = False, set[Program]()
        if host:
            host.guests.add(self)
        self._legs = [leg for leg in self.outline.legs if leg.device in self.holdings]
        self._legs += [Leg(each.number, "copies", tuple(each.copies.nodes)) for each in parts if each.copies.nodes]
        self._routes: dict[tuple[str, ...], list[tuple[Leg, ...]]] = {}
        self._watcher: Callable[[Stop], None] | None = None
        self._relay: Relay | None = None
        try:
            for holding in self.holdings.values():
                holding.fill()
            self._files = FileWatch(tensor for each in self.holdings.values() for tensor in each.in_place)
            if len(self.holdings) == 1 and not host and AWAY not in self.outline.placement.tiers:
                self._relay = Relay.of(holding)
        except BaseException:
            self.close()
            raise

    def guest_device(self, *, is_large: bool) -> Device:
        host = self.outline.placement.host
        return self.outline.devices[host] if is_large and host is not None else self.device

    def start(self, order: Order) -> Callable[[], list[Answer]]:
        self._check_files()
        for name, row, values in order.given:
            self._give(name, row, values)
        if not order.heads:
            self.run(body=order.body)
        answers = list[Answer]()
        for head in order.heads:
            self.run(**({} if answers else {"body": order.body}), head=head.table)
            rows, logits, picks = int(head.table[ROWS]), None, None
            if head.picks and self.outline.picks:
                picks = self.read(self.outline.picks, rows).copy()
            if head.logits:
                logits = self.read(self.graph.result, rows)
            answers.append((logits.copy() if logits is not None and len(order.heads) > 1 else logits, picks))
        self._check_files()  # A file may have changed while the step read it.
        return lambda: answers

    def can_burst(self, rows: int) -> bool:
        return bool(self._relay and not self._watcher and rows <= self.lowered.head.max_rows and self._relay.ready())

    def start_burst(
        self, bodies: Sequence[NDArray[np.int32]], head: NDArray[np.int32], draws: Sequence[Draws]
    ) -> Callable[[], tuple[Floats, list[list[int]]]]:
        """Submit a step for each body, whose tokens the device chooses from the last one's picks."""
        relay = self._relay
        assert relay
        (holding,), rows = self.holdings.values(), dict.fromkeys(("body", "head"), len(draws))
        holding.set_tables({"body": bodies[0], "head": head})
        for step in range(len(bodies)):
            for legs in self._route(tuple(rows)):
                holding.run(legs, rows)
            if step + 1 < len(bodies):
                holding.set_tables({"body": bodies[step + 1]})
            relay.hand_on(step, draws)

        def results() -> tuple[Floats, list[list[int]]]:
            picks_and_tokens = relay.read(len(bodies), len(draws))
            self._check_files()
            return picks_and_tokens

        return results

    def copy(self, table: NDArray[np.int32]) -> None:
        self.run(copies=table)

    def run(self, **tables: NDArray[np.int32]) -> None:
        """Replay the `body`, the `head`, or both. The head continues the last body. Or make `copies`."""
        rows = {name: int(table[ROWS]) for name, table in tables.items()}
        for holding in self.holdings.values():
            holding.set_tables(tables)
        for legs in self._route(tuple(tables)):
            holding = self.holdings[legs[0].device]
            for x in legs[0].takes:
                holding.buffer(x).memory.write(self.carried[x])
            if self._watcher:
                self._run_watched(holding, legs, tables, self._watcher)
            else:
                holding.run(legs, rows)
            for x in legs[-1].gives:
                self.carried[x] = self.read(x, rows[legs[-1].segment]).copy()

    @contextmanager
    def watched(self, watcher: Callable[[Stop], None]) -> Iterator[None]:
        """Inside, steps run the same kernels on the same buffers, but a node at a time, so that none is merged."""
        self._watcher = watcher
        try:
            yield
        finally:
            self._watcher = None

    def only(self, task: str) -> Holding:
        """For a task that is about one device, with all the weights on it."""
        if len(self.holdings) > 1 or self.outline.streamed or self.outline.stacks:
            raise UsageError(
                f"{task} needs the whole model on one device. Leave out layer_split, cpu_experts and expert_cache, "
                "or use a smaller model of the same family."
            )
        return self.holdings[self.lowered.number]

    def wait(self) -> None:
        for holding in self.holdings.values():
            holding.wait()

    def write(self, activation: Activation, values: Floats) -> None:
        self._holder(activation).buffer(activation).memory.write(np.ascontiguousarray(values, np.float32))

    def read(self, activation: Activation, rows: int) -> Floats:
        """[rows, width]. It is good until the next run."""
        data = self._holder(activation).buffer(activation).memory.read(4 * rows * activation.width)
        return data.view(np.float32).reshape(rows, activation.width)

    def has_room(self, counts: Mapping[int, int], promised: bool) -> bool:
        return all(holding.has_room(counts, promised=promised) for holding in self.holdings.values())

    def resize_cache(self, kind: int, count: int) -> None:
        self.counts[kind] = min(self.counts.get(kind, 0), count)
        for holding in self.holdings.values():
            holding.resize_cache(kind, count)
        self.counts[kind] = count

    def most_rows(self, positions: int) -> int:
        if self._takes_whole_sequences:
            return self.capacity.body_buckets[-1]
        return min(holding.most_rows(positions) for holding in self.holdings.values())

    @cached_property
    def _takes_whole_sequences(self) -> bool:
        return self.graph.needs_whole_sequence

    def expert_counts(self) -> tuple[int, int]:
        caches = [cache.lodgers for holding in self.holdings.values() for cache in list(holding.expert_caches.values())]
        return sum(cache.hits for cache in caches), sum(cache.misses for cache in caches)

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        with ExitStack() as each_device:
            for device in self.outline.devices.values():
                each_device.callback(device.close if self._owns_devices else device.pool.trim)
            if self._relay:
                self._relay.close()
            for holding in self.holdings.values():
                holding.close()
            for guest in list(self.guests):
                guest.close()
            if self._host:
                self._host.guests.discard(self)

    def _check_files(self) -> None:
        """Without its weights a program is as lost as without its device, and so is all that it has cached."""
        try:
            self._files.check()
        except FileChanged as error:
            raise DeviceLost(str(error)) from error

    def _holder(self, activation: Activation) -> Holding:
        return self.holdings[self.outline.device_of[self.outline.maker[activation]]]

    def _give(self, name: str, row: int, values: Floats) -> None:
        for holding in self.holdings.values():
            if given := holding.lowered.givens.get(name):
                holding.buffer(given).memory.write(np.ascontiguousarray(values, np.float32), 4 * row * given.width)

    def _route(self, segments: tuple[str, ...]) -> list[tuple[Leg, ...]]:
        """The legs of some segments. The body's last and the head's first are submitted as one if they can be."""
        if segments not in self._routes:
            route = list[tuple[Leg, ...]]()
            for leg in (leg for leg in self._legs if leg.segment in segments):
                if route and self._runs_on(route[-1][-1], leg):
                    route[-1] += (leg,)
                else:
                    route.append((leg,))
            self._routes[segments] = route
        return self._routes[segments]

    def _runs_on(self, before: Leg, leg: Leg) -> bool:
        uploads = self.outline.streamed or self.outline.stacks
        return before.device == leg.device and not (before.gives or leg.takes or uploads)

    @cached_property
    def _alone(self) -> dict[Node, tuple[Leg]]:
        return {node: (Leg(leg.device, leg.segment, (node,)),) for leg in self._legs for node in leg.nodes}

    def _run_watched(
        self,
        holding: Holding,
        legs: Sequence[Leg],
        tables: Mapping[str, NDArray[np.int32]],
        watcher: Callable[[Stop], None],
    ) -> None:
        for leg in legs:
            table, rows = tables[leg.segment], int(tables[leg.segment][ROWS])
            for node in leg.nodes:
                run = partial(holding.run, self._alone[node], {leg.segment: rows})
                planned = holding.segments[leg.segment].planned(node, rows)
                watcher(Stop(node, planned, leg.segment == "head", table, run))


def _capacity(lowered: Lowered) -> Capacity:
    units = {kind: sum(sizes) for kind, sizes in lowered.unit_bytes.items()}
    return Capacity(list(lowered.body.plans), list(lowered.head.plans), units, lowered.outline.picks is not None)
