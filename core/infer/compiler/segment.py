"""What lowering makes of a run of nodes: launches for each bucket of rows, with slots in place of buffers."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from infer.graph.ir import Node
from infer.kernels import Candidate, Launch, Site


@dataclass(frozen=True)
class Slot:
    """Stands for a buffer in a lowered launch: an input of the graph, a node's scratch, or the step table."""

    key: Hashable


@dataclass(frozen=True)
class Planned:
    """A node, for one bucket of rows."""

    site: Site[Any]
    launches: Sequence[Launch]
    candidate: Candidate

    def work(self, positions: int) -> int:
        """For one row, in multiply-adds of a tiled kernel."""
        return int(self.candidate.slowness * self.site.op.work(self.site, positions))


@dataclass(frozen=True)
class Merged:
    """Neighbouring nodes, and launches that do the work of them all."""

    nodes: tuple[Node, ...]
    launches: Sequence[Launch]


@dataclass(frozen=True)
class Segment:
    """Nodes that read one step table."""

    nodes: Sequence[Node]
    plans: dict[int, list[Planned]]
    """For each bucket of rows, from the smallest."""
    merged: Mapping[Node, Merged] = field(default_factory=dict)
    """For steps of one row, by the first of their nodes."""

    @property
    def max_rows(self) -> int:
        return max(self.plans)

    @cached_property
    def index(self) -> dict[Node, int]:
        return {node: i for i, node in enumerate(self.nodes)}

    def bucket(self, rows: int) -> int:
        return next(bucket for bucket in self.plans if bucket >= rows)

    def planned(self, node: Node, rows: int) -> Planned:
        return self.plans[self.bucket(rows)][self.index[node]]

    def runs(self, nodes: Sequence[Node], rows: int) -> Iterator[Merged]:
        """The launches of some neighbouring nodes. Only nodes that are all among them are merged."""
        at, has_one_row = 0, self.bucket(rows) == 1
        while at < len(nodes):
            run = self.merged.get(nodes[at]) if has_one_row else None
            if not (run and at + len(run.nodes) <= len(nodes)):
                run = Merged((nodes[at],), self.planned(nodes[at], rows).launches)
            yield run
            at += len(run.nodes)
