"""Fits weights into a device's buffers. A matrix that is too large is split by rows, and a stack by experts."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from infer.backend import Device
from infer.errors import InferError, format_bytes
from infer.formats.base import Format, check_description
from infer.graph.ir import Activation, Constant, Graph, Input, Node, Weight, inputs_of
from infer.ops import Concatenate, Elementwise, Embed, Experts, Interpolate, MatMul, Op
from infer.tensor import Matrix


def split_weights(graph: Graph, max_rows: Callable[[Node, Weight], int]) -> Graph:
    """Replace each node whose weight has more than `max_rows` by a node for each shard, and join their results."""
    nodes: list[Node] = []

    @functools.cache  # A tied embedding table is split once, so it is still stored once.
    def shards(weight: Weight, limit: int) -> dict[int, Weight]:
        count = -(-weight.width // limit)
        size = -(-weight.width // count)  # Equal shards share their kernels.
        return {
            first: Weight(weight.stored.rows(first, first + size), borrowed=weight.borrowed)
            for first in range(0, weight.width, size)
        }

    def add(op: Op, *inputs: Input) -> Activation:
        nodes.append(Node.of(op, *inputs))
        return nodes[-1].outputs[0]

    def join(op: Op, parts: list[Activation]) -> Activation:
        half = len(parts) // 2
        return add(op, join(op, parts[:half]), join(op, parts[half:])) if half else parts[0]

    def expert_shards(node: Node, op: Experts) -> list[Activation]:
        """Each shard gives zeros for the experts of the others, so their sum is exact."""
        stacks = [(stack, stack.width // op.count) for stack in node.inputs if isinstance(stack, Weight)]
        limit = max(min(max_rows(node, stack) // rows for stack, rows in stacks), 1)
        parts = []
        for first in range(0, op.count, limit):
            count = min(limit, op.count - first)
            weights = (
                Weight(stack.stored.rows(first * rows, (first + count) * rows), borrowed=stack.borrowed)
                for stack, rows in stacks
            )
            biases = [biases_of_experts(node.inputs.biases, op.count, first, count)] if node.inputs.biases else []
            shard = replace(op, first=first, count=count)
            parts.append(add(shard, node.inputs.x, node.inputs.routing, *weights, *biases))
        return parts

    for node in graph.nodes:
        too_large = any(isinstance(w, Weight) and w.width > max_rows(node, w) for w in node.inputs)
        # The shards of a subclass's result might not join up as its parent's do.
        must_split = too_large and type(node.op) in (Embed, MatMul, Experts)
        match node.op, node.inputs:
            case Embed() as op, (Weight() as table,) if must_split:
                parts = shards(table, max_rows(node, table))
                join(Elementwise(operator.add), [add(replace(op, first=row), shard) for row, shard in parts.items()])
            case MatMul(), (Activation() as x, Weight() as weight) if must_split:
                parts = shards(weight, max_rows(node, weight))
                join(Concatenate(), [add(MatMul(), x, shard) for shard in parts.values()])
            case Experts() as op, _ if must_split:
                join(Elementwise(operator.add), expert_shards(node, op))
            case _:
                nodes.append(node)
                continue
        nodes[-1] = Node(nodes[-1].op, nodes[-1].inputs, node.outputs)
    return replace(graph, nodes=tuple(nodes))


def biases_of_experts(biases: Constant, experts: int, first: int, count: int) -> Constant:
    """The part of the biases of a stack of `experts` that belongs to `count` of them, from number `first`."""
    run = biases.width // experts
    return biases.map(lambda values: values[first * run : (first + count) * run], count * run)


def multiplied_weights(nodes: Sequence[Node]) -> set[Weight]:
    """The weights that need the layout for products. The others only have rows looked up."""
    multiplied = set(inputs_of((node for node in nodes if not isinstance(node.op, Embed | Interpolate)), Weight))
    return multiplied | {weight for weight in inputs_of(nodes, Weight) if weight.borrowed == "multiplied"}


def matrices_of(nodes: Sequence[Node], device: Device) -> dict[Weight, Matrix]:
    """The shape and layout that each of the nodes' weights has on a device."""
    multiplied = multiplied_weights(nodes)

    @functools.cache
    def matrix(format: Format, shape: tuple[int, ...], is_multiplied: bool) -> Matrix:
        check_description(format)
        rows, columns = shape
        return Matrix(rows, columns, device.layout(format, multiplied=is_multiplied))

    weights = inputs_of(nodes, Weight)
    return {weight: matrix(weight.stored.format, weight.stored.shape, weight in multiplied) for weight in weights}


def check_bindable(node: Node, matrices: Mapping[Weight, Matrix], device: Device) -> None:
    binding = device.info.limits.binding
    for weight in inputs_of([node], Weight):
        if matrices[weight].nbytes > binding:
            raise InferError(
                f"{weight.stored.name} takes {format_bytes(matrices[weight].nbytes)}, a buffer of {device.info.name} "
                f"holds {format_bytes(binding)}, and the op {type(node.op).__name__} cannot take it in pieces. "
                "Try --backend cpu."
            )


def rows_that_fit(device: Device, name: str, row_bytes: int) -> int:
    binding = device.info.limits.binding
    if row_bytes > binding:
        raise InferError(
            f"a row of {name} takes {format_bytes(row_bytes)}, and a buffer of {device.info.name} holds "
            f"{format_bytes(binding)}. Try --backend cpu."
        )
    return binding // row_bytes
