"""Gives each node a kernel, and works out what memory the result needs. Nothing is allocated or read here."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from infer.backend import Device
from infer.errors import InferError, format_bytes
from infer.graph.choice import Choice, choose
from infer.graph.cut import cut_head
from infer.graph.fusion import fuse
from infer.graph.ir import Activation, Cache, Constant, Given, Graph, Input, Node, State, Weight, inputs_of
from infer.graph.memory import Life, plan_memory
from infer.graph.split import split_weights
from infer.graph.stages import Stage, stages_of
from infer.kernels import STEP, Candidate, Launch, Operand, Site
from infer.ops import Copy, Embed, Interpolate, Pick
from infer.settings import Settings
from infer.step import SLOTS
from infer.tensor import Matrix, Pages, Rows, Scratch, Slots, Spec, Vector

HEAD_ROWS = 32
"""Most rows of logits that exist at once."""


@dataclass(frozen=True)
class Slot:
    """Stands for a buffer in a lowered launch: an input of the graph, a node's scratch, or the step table."""

    key: Hashable


@dataclass(frozen=True)
class Planned:
    """A node, for one bucket of rows."""

    site: Site[Any]
    launches: Sequence[Launch]
    slowness: int

    def work(self, positions: int) -> int:
        """For one row, in multiply-adds of a tiled kernel."""
        return int(self.slowness * self.site.op.work(self.site, positions))


@dataclass(frozen=True)
class Segment:
    """Nodes that read one step table."""

    nodes: Sequence[Node]
    plans: dict[int, list[Planned]]
    """For each bucket of rows, from the smallest."""

    @property
    def max_rows(self) -> int:
        return max(self.plans)

    def bucket(self, rows: int) -> int:
        return next(bucket for bucket in self.plans if bucket >= rows)


class Lowered:
    def __init__(
        self,
        graph: Graph,
        device: Device,
        candidates: Sequence[Candidate],
        settings: Settings,
        prefer: Callable[[Site[Any], Choice], Choice] = lambda site, usual: usual,
    ) -> None:
        """`prefer` may put another kernel, with the same order within a KV page, in the usual one's place."""
        self._device, self._candidates, self._prefer = device, candidates, prefer
        self.as_written, self.settings = graph, settings
        self._limits = device.info.limits
        whole = self._matrices(graph)
        self.graph = graph = split_weights(graph, lambda weight: self._most_rows(weight, whole[weight]))
        self.matrices = self._matrices(graph)
        # A sequence that is read whole keeps nothing between steps, so there is little to save by quantising it.
        kv_dtype = "f16" if graph.needs_whole_sequence and settings.kv_dtype != "f32" else settings.kv_dtype
        self.pages = {cache: Pages.of(kv_dtype, cache.width, cache.head_dim) for cache in inputs_of(graph.nodes, Cache)}
        self.states = {state: Slots(state.width) for state in inputs_of(graph.nodes, State)}
        self.givens = {given.name: given for given in inputs_of(graph.nodes, Given)}
        self.constants = inputs_of(graph.nodes, Constant)
        self.choices: dict[Site[Any], Choice] = {}
        self._lives: dict[Hashable, Life] = {}
        self._page_orders: dict[Cache | State, str] = {}

        body, head = cut_head(graph)
        if settings.fuse:
            # A product binds its input, the step table and up to two buffers of scratch, then two for each matrix.
            widest = max((self._limits.bindings - 4) // 2, 1)
            body, head = fuse(body, inputs_of(head, Activation), widest), fuse(head, [graph.result], widest)
        self.picks = Activation(*Pick().widths()) if device.info.is_remote and not graph.pools else None
        if self.picks:
            head.append(Node(Pick(), (graph.result,), (self.picks,)))
        self.body = self._segment(body, 0, settings.prefill_chunk)
        self.head = self._segment(head, len(body), min(self.body.max_rows, HEAD_ROWS))
        kinds: dict[Input, int] = {cache: cache.kind for cache in self.pages}
        kinds.update(dict.fromkeys(self.states, SLOTS))
        copies, moves = [Node(Copy(kind), (held,), ()) for held, kind in kinds.items()], len(graph.windows) + 1
        self.copies = Segment(copies, {moves: [self._lower(node, 0, moves) for node in copies if not graph.pools]})
        # The head may run several times on one body's rows, and its results are read after it.
        from_body = (x for x in inputs_of(head, Activation) if self._lives[x].first < len(body))
        for kept in (*from_body, graph.result):
            self._lives[kept] = replace(self._lives[kept], last=len(body) + len(head))
        plan = plan_memory(list(self._lives.values()))
        self.buffer_sizes = plan.sizes
        self.buffer_of = dict(zip(self._lives, plan.buffer_of, strict=True))

    @property
    def fixed_bytes(self) -> int:
        """Device memory for all but the KV cache, with the recurrent state of one sequence."""
        weights = sum(matrix.nbytes for matrix in self.matrices.values())
        floats = sum(constant.width for constant in self.constants) + sum(state.width for state in self.states)
        return weights + 4 * floats + sum(self.buffer_sizes)

    @cached_property
    def stages(self) -> dict[Activation, Stage]:
        """Those that fusion has absorbed are not among what is `made`."""
        return stages_of(self.as_written)

    @property
    def made(self) -> list[Activation]:
        return [output for node in (*self.body.nodes, *self.head.nodes) for output in node.outputs]

    @cached_property
    def unit_bytes(self) -> dict[int, list[int]]:
        """For each kind of page, and for slots: what one of them takes in each buffer."""
        units: dict[int, list[int]] = {}
        for cache, pages in self.pages.items():
            units.setdefault(cache.kind, []).append(pages.page_bytes)
        return units | ({SLOTS: [slots.slot_bytes for slots in self.states.values()]} if self.states else {})

    def _matrices(self, graph: Graph) -> dict[Weight, Matrix]:
        multiplied = set(inputs_of((n for n in graph.nodes if not isinstance(n.op, Embed | Interpolate)), Weight))
        return {
            weight: Matrix(rows, columns, self._device.layout(weight.stored.format, multiplied=weight in multiplied))
            for weight in inputs_of(graph.nodes, Weight)
            for rows, columns in [weight.stored.shape]
        }

    def _most_rows(self, weight: Weight, matrix: Matrix) -> int:
        return self._rows_that_fit(weight.stored.name, matrix.layout.nbytes(1, matrix.columns))

    def _rows_that_fit(self, name: str, row_bytes: int) -> int:
        if row_bytes > self._limits.binding:
            raise InferError(
                f"a row of {name} takes {format_bytes(row_bytes)}, and a buffer of {self._device.info.name} holds "
                f"{format_bytes(self._limits.binding)}. Try --backend cpu."
            )
        return self._limits.binding // row_bytes

    def _segment(self, nodes: Sequence[Node], start: int, wanted_rows: int) -> Segment:
        """It takes fewer rows than are wanted if a buffer or a grid would otherwise be too large."""
        choices, lives, max_rows = dict(self.choices), dict(self._lives), min(wanted_rows, self._limits.groups)
        buckets = [max_rows] if self.graph.needs_whole_sequence else self._device.buckets(max_rows)  # None decodes.
        plans = {rows: [self._lower(node, time, rows) for time, node in enumerate(nodes, start)] for rows in buckets}
        largest = max(life.nbytes for life in self._lives.values())
        if largest <= self._limits.binding:
            return Segment(nodes, plans)
        self.choices, self._lives = choices, lives
        return self._segment(nodes, start, self._rows_that_fit("activations", -(-largest // max_rows)))

    def _lower(self, node: Node, time: int, max_rows: int) -> Planned:
        inputs = {Operand(f"in{i}", self._spec(source)): source for i, source in enumerate(node.inputs)}
        outputs = {Operand(f"out{i}", self._spec(output)): output for i, output in enumerate(node.outputs)}
        site = Site(node.op, tuple(inputs), tuple(outputs), max_rows, self.settings)
        if (choice := self.choices.get(site)) is None:
            choice = self.choices[site] = self._prefer(site, choose(site, self._candidates, self._device.info))
        for cache in (source for source in node.inputs if isinstance(source, Cache | State) and node.outputs):
            # Every bucket, and every layer that shares the cache, must find its pages as the first has left them.
            if (
                order := self._page_orders.setdefault(cache, choice.candidate.page_order)
            ) != choice.candidate.page_order:
                agreeing = [candidate for candidate in self._candidates if candidate.page_order == order]
                choice = self.choices[site] = choose(site, agreeing, self._device.info)
        keys: dict[Operand[Any], Hashable] = {STEP: STEP, **inputs, **outputs}

        def slot(operand: Operand[Any]) -> Slot:
            key = keys.get(operand, (node, operand.name))
            if isinstance(operand.spec, Rows | Scratch):
                life = self._lives.get(key, Life(0, 0 if isinstance(key, Given) else time, time))
                nbytes = max(life.nbytes, operand.spec.row_bytes * max_rows)
                self._lives[key] = Life(nbytes, min(life.first, time), max(life.last, time))
            return Slot(key)

        launches = [
            Launch(each.code, tuple(slot(a) if isinstance(a, Operand) else a for a in each.arguments), each.grid)
            for each in choice.launches
        ]
        return Planned(site, launches, choice.candidate.slowness)

    def _spec(self, source: Input) -> Spec:
        match source:
            case Activation() | Given():
                return Rows(source.width)
            case Constant():
                return Vector(source.width)
            case Weight():
                return self.matrices[source]
            case Cache():
                return self.pages[source]
            case State():
                return self.states[source]
