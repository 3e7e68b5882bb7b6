"""Joins the graphs of a model and of its multi-token head.

A head with a KV cache of its own needs keys and values for every token, drafted or not. So the nodes that make them
go into the model's own graph. The head's cache is then one more layer's: it is paged, shared, preempted and overwritten
with the others, and stays whole through steps that make no draft.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from infer.graph.ir import Constant, ExternalInput, Graph, Input, Node, State, Weight, inputs_of
from infer.graph.target import HIDDEN, UnfitTarget, embedding_node, final_hidden_state
from infer.ops import Angles, Attend, Convolve, Overlay, Slice


def has_own_cache(head: Graph) -> bool:
    return any(map(_stores_keys, head.nodes))


def check_head(head: Graph, model: Graph) -> None:
    """Raises `UnfitTarget` unless the head can draft for the model."""
    assert head.hidden
    width = final_hidden_state(model).width
    if head.result.width != model.result.width:
        raise UnfitTarget(f"it has a vocabulary of {head.result.width}, and the model one of {model.result.width}")
    if head.hidden.width != width:
        raise UnfitTarget(f"its hidden state has {head.hidden.width} values, and the model's has {width}")
    if head.windows != model.windows or inputs_of(head.nodes, State):
        raise UnfitTarget("it has recurrent state, or a sliding window that the model lacks")
    if len({node.op.stores for node in head.nodes if isinstance(node.op, Attend)}) > 1:
        raise UnfitTarget("it attends both to keys of its own and to the model's")


def drafting_graph(head: Graph) -> Graph:
    """The head as it runs. One that only reads keys stands a position early, so it rotates by its coordinates."""
    if has_own_cache(head):
        return head

    def by_coordinates(node: Node) -> Node:
        if not isinstance(node.op, Angles) or node.op.axes:
            return node
        return Node(replace(node.op, axes=(0,) * node.inputs.frequencies.width), node.inputs, node.outputs)

    return replace(head, nodes=tuple(map(by_coordinates, head.nodes)))


def target_graph(model: Graph, head: Graph) -> Graph:
    """The model's graph, which now also gives its hidden state and fills the head's KV cache."""
    hidden = final_hidden_state(model)
    if not has_own_cache(head):
        return replace(model, hidden=hidden)
    width = hidden.width
    # A convolution delays the hidden state by one token, and carries it from step to step. The first token gets zeros.
    taps = Constant("a delay of one token", 2 * width, lambda: np.array([1, 0], np.float32).repeat(width))
    delay = Node.of(Convolve(2), hidden, taps, State(hidden.width))
    embedded = embedding_node(model).outputs.out
    overlays = (node for node in model.nodes if isinstance(node.op, Overlay) and node.inputs.x is embedded)
    given: dict[Input, Input] = {
        ExternalInput(HIDDEN, hidden.width): delay.outputs.out,
        embedding_node(head).outputs.out: next((node.outputs.out for node in overlays), embedded),
    }
    # Every token now has a hidden state. This copy is of only the rows whose logits are wanted.
    wanted = Node.of(Slice(0, hidden.width), hidden)
    at = 1 + next(index for index, node in enumerate(model.nodes) if hidden in node.outputs)
    nodes = (*model.nodes[:at], delay, *_cache_writers(head, given), wanted, *model.nodes[at:])
    return replace(model, nodes=nodes, hidden=wanted.outputs.out)


def _cache_writers(head: Graph, given: dict[Input, Input]) -> list[Node]:
    """The head's nodes that its keys and values depend on, reading what is `given` in place of its inputs."""
    needed = set[Input]()
    nodes = []
    for node in reversed(head.nodes):
        if not given.keys().isdisjoint(node.outputs):
            continue
        if needed.isdisjoint(node.outputs):
            if not _stores_keys(node):
                continue
            node = _only_storing(node)
        nodes.append(node)
        needed.update(node.inputs)

    def source_in_model(source: Input) -> Input:
        if source not in given and isinstance(source, Weight | Constant):
            given[source] = replace(source, origin=None)  # It is placed with the output matrix, and is no layer.
        return given.get(source, source)

    return [Node(node.op, map(source_in_model, node.inputs), node.outputs) for node in reversed(nodes)]


def _stores_keys(node: Node) -> bool:
    return isinstance(node.op, Attend) and node.op.stores


def _only_storing(node: Node) -> Node:
    """An attention that needs no queries and does next to no work: each key attends to itself alone."""
    assert isinstance(node.op, Attend)
    others = (source for source in node.inputs[1:] if source is not node.inputs.sinks)
    return Node.of(replace(node.op, heads=node.op.kv_heads, window=1, sinks=False), node.inputs.k, *others)
