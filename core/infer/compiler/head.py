"""Cuts a graph into a body, which every token passes, and a head, for only the rows whose logits are wanted."""

from __future__ import annotations

from infer.graph.ir import Activation, ExternalInput, Graph, Input, KvCache, Node, State, inputs_of
from infer.ops import Select


def cut_head(graph: Graph) -> tuple[list[Node], list[Node]]:
    """The head is all that follows the last op to need other rows: the last layer's MLP too, not only the logits."""
    if graph.has_pooling:
        return _cut_at_selects(graph)
    end = 1 + max(i for i, node in enumerate(graph.nodes) if _needs_all_rows(node))
    body = list(graph.nodes[:end])
    rest = graph.nodes[end:]
    written = {output for node in body for output in node.outputs}
    selects = [Node.of(Select(), x) for x in inputs_of(rest, Activation) if x in written]
    selected: dict[Input, Input] = {node.inputs.x: node.outputs.out for node in selects}
    return body, selects + [Node(node.op, (selected.get(x, x) for x in node.inputs), node.outputs) for node in rest]


def _cut_at_selects(graph: Graph) -> tuple[list[Node], list[Node]]:
    """A pooling forward selects rows itself, so its head is all that depends on them."""
    head: dict[Node, None] = {}
    selected = set[Input]()
    for node in graph.nodes:
        if isinstance(node.op, Select) or not selected.isdisjoint(node.inputs):
            head[node] = None
            selected.update(node.outputs)
    return [node for node in graph.nodes if node not in head], list(head)


def _needs_all_rows(node: Node) -> bool:
    """Whether the node keeps state, or makes its output from the step's tokens or positions."""
    kinds = {type(source) for source in node.inputs}
    return bool(kinds & {KvCache, State, ExternalInput}) or Activation not in kinds
