"""Cuts a graph into a body, which every token passes, and a head, for only the rows whose logits are wanted."""

from __future__ import annotations

from dataclasses import replace

from infer.graph.ir import Activation, Cache, ExternalInput, Graph, Input, Node, State, inputs_of
from infer.ops import Select


def cut_head(graph: Graph) -> tuple[list[Node], list[Node]]:
    """The head is all that follows the last op to need other rows: the last layer's MLP too, not only the logits."""
    if graph.pools:
        return _cut_at_selections(graph)
    last = max(i for i, node in enumerate(graph.nodes) if _needs_the_step(node))
    body, rest = list(graph.nodes[: last + 1]), graph.nodes[last + 1 :]
    made = {output for node in body for output in node.outputs}
    live = [source for source in inputs_of(rest, Activation) if source in made]
    selects = [Node(Select(), (source,), (Activation(source.width),)) for source in live]
    chosen: dict[Input, Input] = {node.inputs[0]: node.outputs[0] for node in selects}
    return body, selects + [replace(node, inputs=tuple(chosen.get(i, i) for i in node.inputs)) for node in rest]


def _cut_at_selections(graph: Graph) -> tuple[list[Node], list[Node]]:
    """The forward has said which rows go on, so the head is all that stems from them."""
    body, head, selected = list[Node](), list[Node](), set[Input]()
    for node in graph.nodes:
        is_head = isinstance(node.op, Select) or not selected.isdisjoint(node.inputs)
        (head if is_head else body).append(node)
        selected.update(node.outputs if is_head else ())
    return body, head


def _needs_the_step(node: Node) -> bool:
    """Whether it keeps state, or makes its output from the step's tokens or positions."""
    kinds = {type(source) for source in node.inputs}
    return bool(kinds & {Cache, State, ExternalInput}) or Activation not in kinds
