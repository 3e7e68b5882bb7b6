"""Graph passes, which rewrite nodes before kernels are chosen. Fusions are passes, and plugins can add their own."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from infer.errors import InferError
from infer.graph.ir import Activation, Constant, Input, Node, Weight, inputs_of
from infer.ops import Elementwise, Op

__all__ = ["Activation", "Constant", "GraphPass", "GraphView", "Node", "Replacement", "Weight"]


@dataclass(frozen=True)
class Replacement:
    """`nodes` take the place of the node that a pass was given, and the `absorbed` nodes are removed."""

    nodes: Sequence[Node]
    absorbed: Sequence[Node] = ()


class GraphView:
    """Tells a pass who writes and reads each activation. It shows the graph as it was when the pass began."""

    def __init__(self, nodes: Sequence[Node], kept: Collection[Activation], max_bindings: int) -> None:
        self.kept = frozenset(kept)
        """The activations that are read after all of these nodes have run."""
        self.max_bindings = max_bindings
        """The most buffers that one kernel can bind on every device."""
        self._producers: dict[Input, Node] = {output: node for node in nodes for output in node.outputs}
        self._readers: defaultdict[Input, list[Node]] = defaultdict(list)
        for node in nodes:
            for source in node.inputs:
                self._readers[source].append(node)

    def producer(self, source: Input) -> Node | None:
        return self._producers.get(source)

    def readers(self, source: Input) -> Sequence[Node]:
        return tuple(self._readers[source])

    def absorbable(self, source: Input, op: type[Op]) -> Node | None:
        """The producer of `source`, if its op is exactly of this class and only one reader needs its result."""
        node = self.producer(source)
        has_one_use = len(self._readers[source]) == 1 and source not in self.kept
        return node if node and has_one_use and type(node.op) is op and len(node.outputs) == 1 else None


@dataclass(frozen=True)
class GraphPass:
    """A rewrite that is offered each node in turn. Passes run by `order`, and then by `name`."""

    name: str
    order: int
    rewrite: Callable[[Node, GraphView], Replacement | None]


def run_passes(
    passes: Iterable[GraphPass], nodes: list[Node], kept: Collection[Activation], max_bindings: int
) -> list[Node]:
    """Rewrite the nodes with every pass, and check the result of each."""
    written = {output for node in nodes for output in node.outputs}
    available = set(inputs_of(nodes, Activation)) - written
    kept = written.intersection(kept)
    view = GraphView(nodes, kept, max_bindings)
    for graph_pass in sorted(passes, key=lambda each: (each.order, each.name)):
        try:
            rewritten = _rewrite(graph_pass, nodes, view)
            if rewritten != nodes:
                _check_data_flow(rewritten, available, kept)
                view = GraphView(rewritten, kept, max_bindings)
        except Exception as error:
            raise InferError(
                f"the graph pass {graph_pass.name!r} failed: {error}. Mend or uninstall its plugin, or turn fuse off."
            ) from error
        nodes = rewritten
    return nodes


def _rewrite(graph_pass: GraphPass, nodes: Sequence[Node], view: GraphView) -> list[Node]:
    replaced: dict[Node, Sequence[Node]] = {}
    checked: set[tuple[type[Op], int]] = set()
    for node in nodes:
        replacement = None if node in replaced else graph_pass.rewrite(node, view)
        if replacement is None:
            continue
        _check_replacement(node, replacement, checked)
        # Of two matches that overlap, the first wins.
        if replaced.keys().isdisjoint(replacement.absorbed):
            replaced.update(dict.fromkeys(replacement.absorbed, ()))
            replaced[node] = replacement.nodes
    return [new for node in nodes for new in replaced.get(node, (node,))]


def _check_replacement(old: Node, replacement: Replacement, checked: set[tuple[type[Op], int]]) -> None:
    """`checked` holds each class of op with the numbers of operands that it is known to take."""
    if not isinstance(replacement, Replacement):
        raise TypeError(f"it returned a {type(replacement).__name__}, not a Replacement or None")
    for node in replacement.nodes:
        # A native kernel would read a missing operand from anywhere.
        if (type(node.op), len(node.inputs)) not in checked:
            inspect.signature(node.op.compute).bind(None, *node.inputs)
            checked.add((type(node.op), len(node.inputs)))
        if isinstance(node.op, Elementwise):
            inspect.signature(node.op.formula).bind(*node.inputs, *node.op.constants)
        computed = tuple(node.op.widths(*(source.width for source in node.inputs)))
        declared = tuple(output.width for output in node.outputs)
        if computed != declared or not declared:
            raise ValueError(f"its {type(node.op).__name__} computes widths {computed} for outputs of {declared}")
    if set(old.outputs).difference(*(node.outputs for node in replacement.nodes)):
        raise ValueError(f"its replacement for {type(old.op).__name__} does not write that node's outputs")


def _check_data_flow(nodes: Sequence[Node], available: Iterable[Activation], kept: Collection[Activation]) -> None:
    written = set(available)
    for node in nodes:
        if not written.issuperset([source for source in node.inputs if isinstance(source, Activation)]):
            raise ValueError(f"{type(node.op).__name__} reads an activation that is absorbed, or not yet written")
        if not written.isdisjoint(node.outputs):
            raise ValueError(f"{type(node.op).__name__} writes an activation that another node has written")
        written.update(node.outputs)
    if not written.issuperset(kept):
        raise ValueError("it absorbs an activation that must be kept")
