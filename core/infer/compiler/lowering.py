"""Gives each node a kernel, and works out what memory the result needs. Nothing is allocated or read here."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from typing import Any

from infer.compiler.choice import Choice, choose
from infer.compiler.memory_plan import Life, plan_memory
from infer.compiler.merging import Merger
from infer.compiler.partitioning import PartitionedGraph, matrices_of, rows_that_fit
from infer.compiler.segment import Merged, Planned, Segment, Slot
from infer.graph.ir import Activation, Cache, Constant, ExternalInput, Input, Node, State, Weight, inputs_of
from infer.kernels import STEP, Candidate, Launch, Operand, Site
from infer.ops import Copy
from infer.step import SLOTS
from infer.tensor import Matrix, Pages, Rows, Scratch, Slots, Spec, Vector

HEAD_ROWS = 32
"""Most rows of logits that exist at once."""


class Lowered:
    """One device's part of an outline."""

    def __init__(
        self,
        partitioned: PartitionedGraph,
        number: int,
        candidates: Sequence[Candidate],
        best: Callable[[Site[Any]], Choice] | None = None,
    ) -> None:
        """`best` may put another kernel, with the same order within a KV page, in the usual one's place."""
        self.partitioned, self.number, self.device = partitioned, number, partitioned.devices[number]
        self.graph, self.settings = graph, settings = partitioned.graph, partitioned.settings
        self._candidates = candidates
        self._best = best or partial(choose, candidates=candidates, device=self.device.info)
        self.partitions = [partition for partition in partitioned.partitions if partition.device == number]
        body, head = (
            [n for partition in self.partitions if partition.segment == name for n in partition.nodes]
            for name in ("body", "head")
        )
        nodes = [*body, *head]
        self.matrices = matrices_of(nodes, self.device)
        # A sequence that is read whole keeps nothing between steps, so there is little to save by quantising it.
        kv_dtype = "f16" if graph.needs_whole_sequence and settings.kv_dtype != "f32" else settings.kv_dtype
        self.pages = {cache: Pages.of(kv_dtype, cache.width, cache.head_dim) for cache in inputs_of(nodes, Cache)}
        self.states = {state: Slots(state.width) for state in inputs_of(nodes, State)}
        self.givens = {given.name: given for given in inputs_of(nodes, ExternalInput)}
        self.constants = inputs_of(nodes, Constant)
        self.choices: dict[Site[Any], Choice] = {}
        self._lives: dict[Hashable, Life] = {}
        self._page_orders: dict[Cache | State, str] = {}
        self._merger = Merger(self.device.info.limits)

        # Rows that only the head reads still come from the body.
        from_body = [x for x in inputs_of(head, Activation) if partitioned.maker[x] not in partitioned.segments["head"]]
        self.body = self._segment(body, 0, settings.prefill_chunk, max((x.width for x in from_body), default=0))
        self.head = self._segment(head, len(body), min(self.body.max_rows, HEAD_ROWS))
        kinds: dict[Input, int] = {cache: cache.kind for cache in self.pages}
        kinds.update(dict.fromkeys(self.states, SLOTS))
        copies = [Node(Copy(kind), (held,), ()) for held, kind in kinds.items() if not graph.pools]
        moves = len(graph.windows) + 1
        self.copies = Segment(copies, {moves: [self._lower(node, 0, moves) for node in copies]})

        self._outlast_legs()
        # The head may run several times on one body's rows, and its results are read after it.
        for x in from_body:
            self._stretch(x, nbytes=4 * x.width * self.body.max_rows, last=len(nodes))
        for result in self._lives.keys() & {graph.result, partitioned.picks}:
            self._stretch(result, last=len(nodes))
        plan = plan_memory(list(self._lives.values()))
        self.buffer_sizes = plan.sizes
        self.buffer_of = dict(zip(self._lives, plan.buffer_of, strict=True))
        self.uploads = [weights for node in nodes if (weights := self.streamed_by(node))]
        """The streamed matrices, node by node."""
        self.slot_sizes, self.slot_of = self._plan_slots()

    @property
    def resident(self) -> dict[Weight, Matrix]:
        """The matrices that are stored once and stay."""
        stacks = self.partitioned.stacks
        return {w: matrix for w, matrix in self.matrices.items() if w not in self.slot_of and w not in stacks}

    @cached_property
    def unit_bytes(self) -> dict[int, list[int]]:
        """For each kind of page, and for slots: what one of them takes in each buffer."""
        units: dict[int, list[int]] = {}
        for cache, pages in self.pages.items():
            units.setdefault(cache.kind, []).append(pages.page_bytes)
        return units | ({SLOTS: [slots.slot_bytes for slots in self.states.values()]} if self.states else {})

    @property
    def launches(self) -> list[Launch]:
        """All that steps may submit: those of each site, unless it always runs merged, and the merged ones."""
        sites, merged = dict[Site[Any], None](), dict[Any, Launch]()
        for segment in (self.body, self.head, self.copies):
            for rows in segment.plans:
                for run in segment.runs(segment.nodes, rows):
                    if len(run.nodes) > 1:
                        merged.update({launch.code: launch for launch in run.launches})
                    else:
                        sites[segment.planned(run.nodes[0], rows).site] = None
        return [*(launch for site in sites for launch in self.choices[site].launches), *merged.values()]

    def streamed_by(self, node: Node) -> list[Weight]:
        streamed = self.partitioned.streamed if self.device.info.is_remote else ()  # The host may share a tied table.
        return [weight for weight in node.inputs if isinstance(weight, Weight) and weight in streamed]

    def _plan_slots(self) -> tuple[list[int], dict[Weight, int]]:
        """Two nodes' matrices are on the device at a time: those in use, and the next."""
        lives: dict[Weight, Life] = {}
        for time, weights in enumerate(self.uploads):
            for weight in weights:
                first = lives[weight].first if weight in lives else time - 1
                lives[weight] = Life(-(-self.matrices[weight].nbytes // 4) * 4, first, time)
        plan = plan_memory(list(lives.values()))
        return plan.sizes, dict(zip(lives, plan.buffer_of, strict=True))

    def _outlast_legs(self) -> None:
        """What a leg takes is there from its start, and what it gives until its end."""
        start = 0
        for partition in self.partitions:
            for x in partition.takes:
                self._stretch(x, first=start)
            start += len(partition.nodes)
            for x in partition.gives:
                self._stretch(x, last=start - 1)

    def _stretch(self, key: Hashable, nbytes: int = 0, first: int = 2**62, last: int = 0) -> None:
        life = self._lives.get(key, Life(0, first, last))
        self._lives[key] = Life(max(life.nbytes, nbytes), min(life.first, first), max(life.last, last))

    def _segment(self, nodes: Sequence[Node], start: int, wanted_rows: int, width: int = 0) -> Segment:
        """It takes fewer rows than are wanted if a grid, a buffer or rows of that `width` would be too large."""
        limits = self.device.info.limits
        choices, lives, max_rows = dict(self.choices), dict(self._lives), min(wanted_rows, limits.groups)
        buckets = [max_rows] if self.graph.needs_whole_sequence else self.device.buckets(max_rows)  # None decodes.
        plans = {rows: [self._lower(node, time, rows) for time, node in enumerate(nodes, start)] for rows in buckets}
        largest = max([4 * width * max_rows, *(life.nbytes for life in self._lives.values())])
        if largest <= limits.binding:
            return Segment(nodes, plans, self._merge(nodes, plans[1], start) if 1 in plans else {})
        self.choices, self._lives = choices, lives
        return self._segment(nodes, start, rows_that_fit(self.device, "activations", -(-largest // max_rows)), width)

    def _merge(self, nodes: Sequence[Node], plans: Sequence[Planned], start: int) -> dict[Node, Merged]:
        """All that merged nodes touch is alive at once, so no two of those things may share a buffer."""
        if not (self.settings.fuse and self.device.info.is_remote):
            return {}
        planned, times = dict(zip(nodes, plans, strict=True)), {node: time for time, node in enumerate(nodes, start)}
        runs = [
            run
            for partition in self.partitions
            if partition.nodes[0] in planned
            for run in self._merger.merge(partition.nodes, planned)
        ]
        for run in runs:
            for slot in run.launches[0].arguments:
                if isinstance(slot, Slot) and slot.key in self._lives:
                    self._stretch(slot.key, first=times[run.nodes[0]], last=times[run.nodes[-1]])
        return {run.nodes[0]: run for run in runs}

    def _lower(self, node: Node, time: int, max_rows: int) -> Planned:
        inputs = {Operand(f"in{i}", self._spec(source)): source for i, source in enumerate(node.inputs)}
        outputs = {Operand(f"out{i}", self._spec(output)): output for i, output in enumerate(node.outputs)}
        site = Site(node.op, tuple(inputs), tuple(outputs), max_rows, self.settings)
        if (choice := self.choices.get(site)) is None:
            choice = self.choices[site] = self._best(site)
        for cache in (source for source in node.inputs if isinstance(source, Cache | State) and node.outputs):
            # Every bucket, and every layer that shares the cache, must find its pages as the first has left them.
            if (
                order := self._page_orders.setdefault(cache, choice.candidate.page_order)
            ) != choice.candidate.page_order:
                agreeing = [candidate for candidate in self._candidates if candidate.page_order == order]
                choice = self.choices[site] = choose(site, agreeing, self.device.info)
        keys: dict[Operand[Any], Hashable] = {STEP: STEP, **inputs, **outputs}

        def slot(operand: Operand[Any]) -> Slot:
            key = keys.get(operand, (node, operand.name))
            if isinstance(operand.spec, Rows | Scratch):
                self._stretch(
                    key, operand.spec.row_bytes * max_rows, 0 if isinstance(key, ExternalInput) else time, time
                )
            return Slot(key)

        launches = [
            Launch(each.code, tuple(slot(a) if isinstance(a, Operand) else a for a in each.arguments), each.grid)
            for each in choice.launches
        ]
        return Planned(site, launches, choice.candidate)

    def _spec(self, source: Input) -> Spec:
        match source:
            case Activation() | ExternalInput():
                return Rows(source.width)
            case Constant():
                return Vector(source.width)
            case Weight():
                return self.matrices[source]
            case Cache():
                return self.pages[source]
            case State():
                return self.states[source]
