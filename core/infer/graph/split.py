"""Cuts matrices that are larger than a device can bind into runs of rows, for look-ups as well as products."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import replace

from infer.graph.ir import Activation, Graph, Node, Weight
from infer.ops import Concatenate, Elementwise, Embed, MatMul, Op


def split_weights(graph: Graph, most_rows: Callable[[Weight], int]) -> Graph:
    @functools.cache
    def pieces(weight: Weight) -> dict[int, Weight]:
        """By first row. A tied table is cut once, so it is still held once."""
        count = -(-weight.width // most_rows(weight))
        size = -(-weight.width // count)  # Equal pieces share their kernels.
        return {first: Weight(weight.stored.rows(first, first + size)) for first in range(0, weight.width, size)}

    nodes: list[Node] = []

    def add(op: Op, *inputs: Activation | Weight) -> Activation:
        nodes.append(Node(op, inputs, tuple(map(Activation, op.widths(*(source.width for source in inputs))))))
        return nodes[-1].outputs[0]

    def join(op: Op, parts: list[Activation]) -> Activation:
        half = len(parts) // 2
        return add(op, join(op, parts[:half]), join(op, parts[half:])) if half else parts[0]

    for node in graph.nodes:
        match node.op, node.inputs:
            case Embed() as op, (Weight() as table,) if table.width > most_rows(table):
                rows = [add(replace(op, first=first), piece) for first, piece in pieces(table).items()]
                join(Elementwise(operator.add), rows)
            case MatMul(), (Activation() as x, Weight() as weight) if weight.width > most_rows(weight):
                join(Concatenate(), [add(MatMul(), x, piece) for piece in pieces(weight).values()])
            case _:
                nodes.append(node)
        nodes[-1] = replace(nodes[-1], outputs=node.outputs)
    return replace(graph, nodes=tuple(nodes))
