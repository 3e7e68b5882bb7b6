"""Saves launches in a step of one row, where a GPU spends longer on starting a small kernel than on running it.

A *small* node has one workgroup and keeps no state: a norm, a gate, a choice of experts. A *product* multiplies its
input by matrices. Among neighbouring nodes of these two kinds, each product runs as early as its inputs allow, and
those that do not depend on each other share a launch, as a router and a shared expert do. The small nodes that they
wait for become the launch's prologue if every workgroup can afford to repeat them, or else one launch of their own.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from infer.backend import Limits
from infer.compiler.kernel_choice import exceeded_limit
from infer.compiler.segment import BufferRef, LaunchGroup, LoweredNode
from infer.graph.ir import Input, Node
from infer.kernels import STEP, Launch, PerRows
from infer.lang import Kernel
from infer.lang.inline import Call, can_inline, inline
from infer.tensor import Matrix, Rows, Vector

_MAX_PROLOGUE_READS = 5
"""The bytes that a prologue may read, as a multiple of the product's input. A sum and two norms read four."""
_MAX_SMALL_NODES = 6
_MAX_PRODUCTS = 3
_MAX_SHARED = 32 << 10
"""The workgroup memory that a merged product may have. With more, a core holds fewer workgroups than its grid needs."""

MergedKernels = dict[Hashable, Kernel | None]
"""The merges that have been tried, so that a model's body and its head share their kernels."""


class LaunchMerger:
    """Merges the kernels of neighbouring nodes. Layers with the same kernels and wiring share the merged kernel."""

    def __init__(
        self, limits: Limits, lowered_nodes: Mapping[Node, LoweredNode], reads: Iterable[Input], kernels: MergedKernels
    ) -> None:
        """`reads` has an activation once for each time that any node, or the host, reads it."""
        self._limits = limits
        self._lowered = lowered_nodes
        self._reads = Counter(reads)
        self._kernels = kernels

    def merge(self, nodes: Sequence[Node]) -> Iterator[LaunchGroup]:
        """The groups of one partition. Each has consecutive nodes, which its launches may run in another order."""
        for is_movable, run in itertools.groupby(nodes, lambda node: self._is_small(node) or self._is_product(node)):
            if is_movable:
                neighbours = list(run)
                groups = _consecutive(neighbours, self._schedule(neighbours))
                yield from (group for group in groups if len(group.nodes) > 1)

    def _schedule(self, nodes: Sequence[Node]) -> Iterator[LaunchGroup]:
        """A product's stage is the length of the longest chain of products that it waits for."""
        ready: dict[Input, int] = {}
        stages: dict[int, list[Node]] = {}
        for node in nodes:
            stage = max((ready.get(source, 0) for source in node.inputs), default=0)
            if self._is_product(node):
                stages.setdefault(stage, []).append(node)
            ready.update(dict.fromkeys(node.outputs, stage + self._is_product(node)))
        waiting = [node for node in nodes if not self._is_product(node)]
        for _, products in sorted(stages.items()):
            while products:
                together = self._longest_prefix(products[:_MAX_PRODUCTS], side_by_side=True).nodes
                small = _needed_by(together, waiting)
                yield from self._with_inputs(together, small)
                waiting = [node for node in waiting if node not in small]
                products = products[len(together) :]
        yield from self._chains(waiting)

    def _with_inputs(self, products: Sequence[Node], small: Sequence[Node]) -> list[LaunchGroup]:
        """The fewest launches, and among those the one with the shortest prologue."""
        whole = self._try_merge(small, products) if self._can_repeat(small, products) else None
        if whole:
            return [whole]
        options = []
        for start in range(len(small), 0, -1):
            last = self._try_merge(small[start:], products) if self._can_repeat(small[start:], products) else None
            if last:
                options.append([*self._chains(small[:start]), last])
                if len(options[-1]) == 2:
                    break
        return min(options, key=len)

    def _chains(self, small: Sequence[Node]) -> Iterator[LaunchGroup]:
        while small:
            group = self._longest_prefix(small[:_MAX_SMALL_NODES], side_by_side=False)
            yield group
            small = small[len(group.nodes) :]

    def _longest_prefix(self, nodes: Sequence[Node], *, side_by_side: bool) -> LaunchGroup:
        prefixes = (nodes[:end] for end in range(len(nodes), 0, -1))
        splits = (([], prefix) if side_by_side else (prefix[:-1], prefix[-1:]) for prefix in prefixes)
        return next(filter(None, itertools.starmap(self._try_merge, splits)))

    def _try_merge(self, producers: Sequence[Node], consumers: Sequence[Node]) -> LaunchGroup | None:
        """Only a consumer's first launch is merged, and its others follow. One node alone never fails."""
        nodes = (*producers, *consumers)
        if len(nodes) == 1:
            return LaunchGroup(nodes, self._lowered[nodes[0]].launches)
        firsts = [self._lowered[node].launches[0] for node in nodes]
        rest = [launch for node in consumers for launch in self._lowered[node].launches[1:]]
        arguments: list[Any] = list(dict.fromkeys(argument for each in firsts for argument in each.arguments))
        calls = [Call(each.code, tuple(map(arguments.index, each.arguments)), _groups(each)) for each in firsts]

        results = {arguments.index(BufferRef(x)): x for node in producers for x in node.outputs}
        reads = Counter(source for node in nodes for source in node.inputs)
        later = {argument for launch in rest for argument in launch.arguments}
        unwanted = frozenset(n for n, x in results.items() if reads[x] == self._reads[x] and arguments[n] not in later)

        key = tuple(calls), len(producers), unwanted
        if key not in self._kernels:
            parts = calls[: len(producers)], calls[len(producers) :]
            lengths: dict[Hashable, int] = {n: x.width for n, x in results.items()}
            kernel = inline(*parts, lengths, unwanted) if can_inline(*parts) else None
            limits = self._limits
            if self._is_product(consumers[0]):
                limits = replace(limits, shared=min(limits.shared, _MAX_SHARED))
            self._kernels[key] = kernel if kernel and not exceeded_limit(kernel, limits) else None
        kernel = self._kernels[key]
        if kernel is None:
            return None
        keys: list[Any] = [memory.key for memory in kernel.parameters]
        grid = sum(call.groups for call in calls[len(producers) :]), 1
        return LaunchGroup(nodes, [Launch(kernel, tuple(arguments[n] for n in keys), grid), *rest])

    def _is_small(self, node: Node) -> bool:
        lowered = self._lowered[node]
        if len(lowered.launches) != 1 or not all(isinstance(each.spec, Rows | Vector) for each in lowered.site.inputs):
            return False
        (launch,) = lowered.launches
        operands = (STEP, *node.inputs, *node.outputs)
        has_scratch = any(isinstance(each, BufferRef) and each.key not in operands for each in launch.arguments)
        writes_all = all(BufferRef(x) in launch.arguments for x in node.outputs)
        return _is_one_row(launch) and _groups(launch) == 1 and writes_all and not has_scratch

    def _is_product(self, node: Node) -> bool:
        lowered = self._lowered[node]
        x, *others = [operand.spec for operand in lowered.site.inputs] or [None]
        is_stateless = all(isinstance(spec, Rows | Vector | Matrix) for spec in others)
        has_matrix = any(isinstance(spec, Matrix) for spec in others)
        has_launch = bool(lowered.launches) and _is_one_row(lowered.launches[0])
        return isinstance(x, Rows) and is_stateless and has_matrix and has_launch

    def _can_repeat(self, prologue: Sequence[Node], products: Sequence[Node]) -> bool:
        """Whether the prologue is cheap enough to run in every workgroup. What it passes on to itself costs nothing."""
        sites = [self._lowered[node].site for node in prologue]
        written = {x for node in prologue for x in node.outputs}
        within = [x for node in prologue for x in (*node.inputs, *node.outputs) if x in written]
        read = sum(site.op.traffic(site, 1, 0) for site in sites) - sum(4 * x.width for x in within)
        widest = max(node.inputs[0].width for node in products)
        return len(prologue) <= _MAX_SMALL_NODES and read <= _MAX_PROLOGUE_READS * 4 * widest


def _needed_by(readers: Sequence[Node], nodes: Sequence[Node]) -> list[Node]:
    """Those of the nodes, in order, that the readers depend on."""
    wanted = {source for node in readers for source in node.inputs}
    needed = []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            needed.append(node)
            wanted.update(node.inputs)
    return needed[::-1]


def _consecutive(nodes: Sequence[Node], schedule: Iterable[LaunchGroup]) -> Iterator[LaunchGroup]:
    """Join the groups of a schedule until each has nodes that are consecutive in the graph."""
    done: set[Node] = set()
    launches: list[Launch] = []
    for group in schedule:
        done.update(group.nodes)
        launches += group.launches
        if done.issuperset(nodes[: len(done)]):
            yield LaunchGroup(tuple(nodes[: len(done)]), launches)
            nodes = nodes[len(done) :]
            done = set()
            launches = []


def _groups(launch: Launch) -> int:
    return 1 if isinstance(launch.grid[0], PerRows) else launch.grid[0]


def _is_one_row(launch: Launch) -> bool:
    return isinstance(launch.code, Kernel) and (launch.grid[1] == 1 or isinstance(launch.grid[1], PerRows))
