"""Adds low-rank updates to a graph: `x @ w` becomes `x @ w + (x @ a) @ b`, from ordinary ops."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from infer.checkpoints import StoredTensor
from infer.graph.ir import Activation, Graph, Input, Node, Origin, Weight, inputs_of
from infer.lang import Float
from infer.ops import Elementwise, Embed, MatMul, Op


@dataclass(frozen=True)
class LowRank:
    """The update of one use of a matrix. Either factor may include the adapter's scale."""

    first: StoredTensor
    """It is [rank, inputs] for a product, and a table of [vocab, rank] for a lookup."""
    second: StoredTensor
    """It is [outputs, rank]."""


def add_update(base: Float, update: Float) -> Float:
    """A sum that has a function of its own, by which the names of activations know it."""
    return base + update


def with_updates(graph: Graph, update_for: Callable[[Node, Weight], LowRank | None]) -> Graph:
    """The graph with each update that `update_for` gives. It may give one only for a `MatMul` or an `Embed`.

    An update works in the model's own basis, and so lies outside the transforms of a matrix that is stored in another.
    The first lookup and the last product of the graph stay those of the base, as a multi-token head expects.
    """
    producer = {output: node for node in graph.nodes for output in node.outputs}
    nodes: list[Node] = []
    looked_up: dict[Input, tuple[LowRank, Weight]] = {}
    """The updates of lookups whose rows are yet to be transformed."""

    def add(op: Op, *inputs: Input) -> Activation:
        nodes.append(Node.of(op, *inputs))
        return nodes[-1].outputs[0]

    def add_product(node: Node, update: LowRank, weight: Weight) -> None:
        x = producer[node.inputs.x].inputs[0] if weight.wrapping else node.inputs.x
        first, second = _factors(update, weight)
        delta = add(MatMul(), add(MatMul(), x, first), second)
        nodes.append(Node(Elementwise(add_update), (add(node.op, *node.inputs), delta), node.outputs))

    def add_lookup(node: Node, update: LowRank, weight: Weight) -> None:
        rows = add(node.op, *node.inputs)
        first, second = _factors(update, weight)
        delta = add(MatMul(), add(Embed(first.stored.shape[1]), first), second)
        nodes.append(Node(Elementwise(add_update), (rows, delta), node.outputs))

    for node in graph.nodes:
        updates = [(update, weight) for weight in inputs_of([node], Weight) if (update := update_for(node, weight))]
        if node.inputs and node.inputs[0] in looked_up:
            add_lookup(node, *looked_up.pop(node.inputs[0]))
        elif not updates:
            nodes.append(node)
        elif isinstance(node.op, MatMul):
            add_product(node, *updates[0])
        elif node.inputs.table.wrapping:
            looked_up[node.outputs[0]] = updates[0]
            nodes.append(node)
        else:
            add_lookup(node, *updates[0])
    return replace(graph, nodes=tuple(nodes))


def _factors(update: LowRank, base: Weight) -> tuple[Weight, Weight]:
    """They are placed with the base matrix's layer."""
    origin = base.origin
    assert origin
    first = Weight(update.first, origin=Origin(f"{origin.entry}_lora_a", origin.layer))
    return first, Weight(update.second, origin=Origin(f"{origin.entry}_lora_b", origin.layer))
