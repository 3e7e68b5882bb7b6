"""Cuts matrices that are larger than a device can bind into runs of rows, and stacks of experts by expert."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import replace

from infer.graph.ir import Activation, Graph, Input, Node, Weight
from infer.ops import Concatenate, Elementwise, Embed, Experts, MatMul, Op


def split_weights(graph: Graph, most_rows: Callable[[Node, Weight], int]) -> Graph:
    @functools.cache
    def pieces(weight: Weight, most: int) -> dict[int, Weight]:
        """By first row. A tied table is cut once, so it is still held once."""
        count = -(-weight.width // most)
        size = -(-weight.width // count)  # Equal pieces share their kernels.
        return {first: Weight(weight.stored.rows(first, first + size)) for first in range(0, weight.width, size)}

    nodes: list[Node] = []

    def add(op: Op, *inputs: Input) -> Activation:
        nodes.append(Node(op, inputs, tuple(map(Activation, op.widths(*(source.width for source in inputs))))))
        return nodes[-1].outputs[0]

    def join(op: Op, parts: list[Activation]) -> Activation:
        half = len(parts) // 2
        return add(op, join(op, parts[:half]), join(op, parts[half:])) if half else parts[0]

    def some_experts(node: Node, op: Experts, stacks: list[Weight]) -> list[Activation]:
        """Each piece gives zeros for the others' experts, so their sum is exact."""
        sizes = [stack.width // op.count for stack in stacks]
        most = max(min(most_rows(node, stack) // size for stack, size in zip(stacks, sizes, strict=True)), 1)
        parts = []
        for first in range(0, op.count, most):
            count = min(most, op.count - first)
            rows = (w.stored.rows(first * n, (first + count) * n) for w, n in zip(stacks, sizes, strict=True))
            parts.append(add(replace(op, first=first, count=count), *node.inputs[:2], *map(Weight, rows)))
        return parts

    for node in graph.nodes:
        too_large = any(isinstance(w, Weight) and w.width > most_rows(node, w) for w in node.inputs)
        # The pieces of a subclass's result might not join up as its parent's do.
        must_split = too_large and type(node.op) in (Embed, MatMul, Experts)
        match node.op, node.inputs:
            case Embed() as op, (Weight() as table,) if must_split:
                runs = pieces(table, most_rows(node, table)).items()
                join(Elementwise(operator.add), [add(replace(op, first=first), piece) for first, piece in runs])
            case MatMul(), (Activation() as x, Weight() as weight) if must_split:
                join(
                    Concatenate(),
                    [add(MatMul(), x, piece) for piece in pieces(weight, most_rows(node, weight)).values()],
                )
            case Experts() as op, (_, _, Weight() as gate, Weight() as up, Weight() as down) if must_split:
                join(Elementwise(operator.add), some_experts(node, op, [gate, up, down]))
            case _:
                nodes.append(node)
                continue
        nodes[-1] = replace(nodes[-1], outputs=node.outputs)
    return replace(graph, nodes=tuple(nodes))
