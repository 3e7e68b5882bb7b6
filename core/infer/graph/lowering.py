"""Gives each node a kernel, and works out what memory the result needs. Nothing is allocated or read here."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from infer.backend import Device, DeviceInfo
from infer.errors import InferError
from infer.graph.cut import cut_head
from infer.graph.fusion import fuse
from infer.graph.ir import Activation, Cache, Constant, Graph, Input, Node, Weight, inputs_of
from infer.graph.memory import Life, plan_memory
from infer.kernels import STEP, Candidate, Launch, Operand, Site
from infer.lang import Element
from infer.ops import Embed, Op
from infer.settings import Settings
from infer.tensor import Matrix, Pages, Rows, Scratch, Spec, Vector

HEAD_ROWS = 32
"""Most rows of logits that exist at once."""


@dataclass(frozen=True)
class Slot:
    """Stands for a buffer in a lowered launch: an input of the graph, a node's scratch, or the step table."""

    key: Hashable


@dataclass(frozen=True)
class Segment:
    """Nodes that are replayed together."""

    nodes: Sequence[Node]
    launches: dict[int, list[Launch]]
    """For each bucket of rows, from the smallest."""


class Lowered:
    def __init__(self, graph: Graph, device: Device, candidates: Sequence[Candidate], settings: Settings) -> None:
        self.graph, self._device, self._candidates, self._settings = graph, device, candidates, settings
        multiplied = set(inputs_of((node for node in graph.nodes if not isinstance(node.op, Embed)), Weight))
        self.matrices = {
            weight: Matrix(rows, columns, device.layout(weight.stored.format, multiplied=weight in multiplied))
            for weight in inputs_of(graph.nodes, Weight)
            for rows, columns in [weight.stored.shape]
        }
        self.pages = {cache: Pages(cache.width, Element(settings.kv_dtype)) for cache in inputs_of(graph.nodes, Cache)}
        self.constants = inputs_of(graph.nodes, Constant)
        self.choices: dict[Site[Any], tuple[Candidate, Sequence[Launch]]] = {}
        self._lives: dict[Hashable, Life] = {}

        body, head = cut_head(graph)
        if settings.fuse:
            body, head = fuse(body, inputs_of(head, Activation)), fuse(head, [graph.logits])
        self.body = self._segment(body, 0, settings.prefill_chunk)
        self.head = self._segment(head, len(body), min(settings.prefill_chunk, HEAD_ROWS))
        # The head may run several times on one body's rows, and its logits are read after it.
        for node in head:
            for source in node.inputs:
                if source in self._lives and self._lives[source].first < len(body):
                    self._use(source, 0, len(body) + len(head))
        self._use(graph.logits, 0, len(body) + len(head))
        plan = plan_memory(list(self._lives.values()))
        self.buffer_sizes = plan.sizes
        self.buffer_of = dict(zip(self._lives, plan.buffer_of, strict=True))

    @property
    def fixed_bytes(self) -> int:
        """Device memory for all but the KV cache."""
        weights = sum(matrix.nbytes for matrix in self.matrices.values())
        return weights + sum(4 * constant.width for constant in self.constants) + sum(self.buffer_sizes)

    def _segment(self, nodes: Sequence[Node], start: int, max_rows: int) -> Segment:
        return Segment(
            nodes,
            {
                rows: [launch for time, node in enumerate(nodes, start) for launch in self._lower(node, time, rows)]
                for rows in self._device.buckets(max_rows)
            },
        )

    def _lower(self, node: Node, time: int, max_rows: int) -> list[Launch]:
        inputs = {Operand(f"in{i}", self._spec(source)): source for i, source in enumerate(node.inputs)}
        outputs = {Operand(f"out{i}", self._spec(output)): output for i, output in enumerate(node.outputs)}
        site = Site(node.op, tuple(inputs), tuple(outputs), max_rows, self._settings)
        if site not in self.choices:
            candidate = choose(site, self._candidates, self._device.info)
            self.choices[site] = candidate, candidate.plan(site)
        keys: dict[Operand[Any], Hashable] = {STEP: STEP, **inputs, **outputs}

        def slot(operand: Operand[Any]) -> Slot:
            key = keys.get(operand, (node, operand.name))
            if isinstance(operand.spec, Rows | Scratch):
                self._use(key, operand.spec.row_bytes * max_rows, time)
            return Slot(key)

        return [
            replace(launch, arguments=tuple(slot(a) if isinstance(a, Operand) else a for a in launch.arguments))
            for launch in self.choices[site][1]
        ]

    def _spec(self, source: Input) -> Spec:
        match source:
            case Activation():
                return Rows(source.width)
            case Constant():
                return Vector(source.width)
            case Weight():
                return self.matrices[source]
            case Cache():
                return self.pages[source]

    def _use(self, key: Hashable, nbytes: int, time: int) -> None:
        life = self._lives.get(key, Life(0, time, time))
        self._lives[key] = Life(max(life.nbytes, nbytes), min(life.first, time), max(life.last, time))


def choose(site: Site[Any], candidates: Sequence[Candidate], device: DeviceInfo) -> Candidate:
    for candidate in sorted(candidates, key=lambda candidate: (-candidate.rank, candidate.name)):
        if isinstance(site.op, candidate.op or Op) and candidate.needs <= device.features and candidate.accepts(site):
            return candidate
    raise InferError(f"the {device.backend} backend has no kernel for {site.op} on {device.name}. Try --backend cpu.")
