"""What lowering produces: launches for each bucket of row counts, with references in place of buffers."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from infer.compiler.kernel_choice import KernelChoice
from infer.graph.ir import Node
from infer.kernels import Candidate, Launch, Operand, Site


@dataclass(frozen=True)
class BufferRef:
    """Stands for a buffer that is not allocated yet: a tensor of the graph, a node's scratch, or the step table."""

    key: Hashable


@dataclass(frozen=True, eq=False)
class LoweredNode:
    """A node's kernel and launches, for one bucket."""

    node: Node
    site: Site[Any]
    choice: KernelChoice
    tensors: Mapping[Operand[Any], Hashable]
    """What each operand of the site stands for in this node."""

    @property
    def candidate(self) -> Candidate:
        return self.choice.candidate

    @cached_property
    def launches(self) -> Sequence[Launch]:
        """They are made when they are first wanted, since few steps are of all the buckets."""
        return [bind(each, Operand, lambda operand: BufferRef(self.key_of(operand))) for each in self.choice.launches]

    def key_of(self, operand: Operand[Any]) -> Hashable:
        """The key of an operand's buffer. One that the site does not have is the node's own scratch."""
        return self.tensors.get(operand) or (self.node, operand.name)

    def work(self, positions: int) -> int:
        """The cost of one row that attends to so many positions, in multiply-adds of a tiled kernel."""
        return int(self.candidate.slowness * self.site.op.work(self.site, positions))


@dataclass(frozen=True)
class LaunchGroup:
    """One node, or neighbours whose kernels are merged, with the launches that run them."""

    nodes: tuple[Node, ...]
    launches: Sequence[Launch]


@dataclass(frozen=True)
class Segment:
    """One device's lowered nodes that read the same step table: its body, its head, or its copies of pages."""

    nodes: Sequence[Node]
    plans: dict[int, list[LoweredNode]]
    """The lowered nodes by bucket, from the smallest. A bucket is the most rows that its launches take."""
    merged: Mapping[Node, LaunchGroup] = field(default_factory=dict)
    """The merged launches for steps of one row, by the first of their nodes."""

    @property
    def max_rows(self) -> int:
        return max(self.plans)

    @cached_property
    def _index(self) -> dict[Node, int]:
        return {node: i for i, node in enumerate(self.nodes)}

    def bucket(self, rows: int) -> int:
        return next(bucket for bucket in self.plans if bucket >= rows)

    def planned(self, node: Node, rows: int) -> LoweredNode:
        return self.plans[self.bucket(rows)][self._index[node]]

    def runs(self, nodes: Sequence[Node], rows: int) -> Iterator[LaunchGroup]:
        """The launches of consecutive nodes. A merged launch is used only if all of its nodes are among them."""
        merged = self.merged if self.bucket(rows) == 1 else {}
        start = 0
        while start < len(nodes):
            group = merged.get(nodes[start])
            if not (group and start + len(group.nodes) <= len(nodes)):
                group = LaunchGroup((nodes[start],), self.planned(nodes[start], rows).launches)
            yield group
            start += len(group.nodes)


def bind(launch: Launch, kind: type, resolve: Callable[[Any], object]) -> Launch:
    """The same launch, with `resolve(argument)` in place of each argument of this type."""
    arguments = [resolve(each) if isinstance(each, kind) else each for each in launch.arguments]
    return Launch(launch.code, tuple(arguments), launch.grid)
