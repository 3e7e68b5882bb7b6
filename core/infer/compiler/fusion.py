"""Merges ops into fewer launches, so that architectures can be written plainly.

A rule matches an op's exact class, since a subclass may compute anything.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

from infer.graph.ir import Activation, Input, Node
from infer.ops import AddNorm, Attend, Elementwise, GatedMatMul, MatMul, Op, RmsNorm, Rotary, Rotate
from infer.ops.elementwise import Chain, gelu, silu

_WIDEST = 4
_MOST_OPERANDS = 4


@dataclass(frozen=True)
class _Merge:
    """`fused` takes the place of the node that a rule was given, and the `absorbed` nodes go."""

    fused: Node
    absorbed: Sequence[Node]


class _Flow:
    """Who writes and who reads each activation."""

    def __init__(self, nodes: Sequence[Node], kept: Collection[Activation]) -> None:
        self._writer: dict[Input, Node] = {output: node for node in nodes for output in node.outputs}
        self._kept = kept
        self.readers: defaultdict[Input, list[Node]] = defaultdict(list)
        for node in nodes:
            for source in node.inputs:
                self.readers[source].append(node)

    def feeder(self, source: Input, op: type[Op]) -> Node | None:
        """The node that writes `source`, if it is such an op and nothing but one reader needs its result."""
        node = self._writer.get(source)
        alone = len(self.readers[source]) == 1 and source not in self._kept
        return node if node and alone and type(node.op) is op and len(node.outputs) == 1 else None


Rule = Callable[[Node, _Flow], _Merge | None]


def fuse(nodes: Sequence[Node], kept: Collection[Activation], widest: int = _WIDEST) -> list[Node]:
    """`kept` are the activations that something after these nodes reads. `widest` is the most matrices in a launch."""
    result, packing = list(nodes), partial(_shared_input, widest=min(widest, _WIDEST))
    rules: list[Rule] = [_gate_and_up, packing, _residual_and_norm, _norm_before_residual, _norm_and_rope]
    for rule in (*rules, _chain, _chain):
        flow, gone, fused = _Flow(result, kept), set[Node](), {}
        for node in result:
            if node not in gone and (merge := rule(node, flow)):
                fused[node] = merge.fused
                gone.update(merge.absorbed)
        result = [fused.get(node, node) for node in result if node not in gone]
    return result


def _gate_and_up(node: Node, flow: _Flow) -> _Merge | None:
    """activation(x @ gate) * (x @ up)"""
    if node.op != Elementwise(operator.mul):
        return None
    for gated, plain in (node.inputs, node.inputs[::-1]):
        act, up = flow.feeder(gated, Elementwise), flow.feeder(plain, MatMul)
        if act and up and type(act.op) is Elementwise and act.op in (Elementwise(silu), Elementwise(gelu)):
            gate = flow.feeder(act.inputs[0], MatMul)
            if gate and gate.inputs[0] is up.inputs[0] and gated.width == plain.width:
                fused = Node(GatedMatMul(act.op.formula), (*gate.inputs, up.inputs[1]), node.outputs)
                return _Merge(fused, (gate, up, act))
    return None


def _shared_input(node: Node, flow: _Flow, widest: int) -> _Merge | None:
    """x @ q, x @ k, x @ v"""
    if type(node.op) is not MatMul:
        return None
    x = node.inputs[0]
    products = [reader for reader in flow.readers[x] if type(reader.op) is MatMul]
    products = products[products.index(node) :][:widest]
    weights = (weight for product in products for weight in product.inputs[1:])
    outputs = tuple(output for product in products for output in product.outputs)
    return _Merge(Node(MatMul(), (x, *weights), outputs), products[1:])


def _residual_and_norm(node: Node, flow: _Flow) -> _Merge | None:
    """x = a + b, and rms_norm(x)"""
    if node.op != Elementwise(operator.add) or not all(isinstance(source, Activation) for source in node.inputs):
        return None
    (total,) = node.outputs
    if any(source.width != total.width for source in node.inputs):
        return None
    for norm in flow.readers[total]:
        if type(norm.op) is RmsNorm and norm.inputs[1].width == total.width:
            return _Merge(Node(AddNorm(norm.op.eps), (*node.inputs, norm.inputs[1]), (total, *norm.outputs)), (norm,))
    return None


def _norm_before_residual(node: Node, flow: _Flow) -> _Merge | None:
    """x = a + rms_norm(b), and rms_norm(x)"""
    if type(node.op) is AddNorm and len(node.inputs) == 3 and (norm := flow.feeder(node.inputs[1], RmsNorm)):
        (a, _, weight), (b, b_weight) = node.inputs, norm.inputs
        if norm.op == RmsNorm(node.op.eps) and b_weight.width == b.width:
            return _Merge(replace(node, inputs=(a, b, weight, b_weight)), (norm,))
    return None


def _chain(node: Node, flow: _Flow) -> _Merge | None:
    """f(g(x), y), where both go element by element. Of a longer chain, each pass joins the first two."""
    outer = node.op
    if type(outer) is not Elementwise:
        return None
    for at, source in enumerate(node.inputs):
        if (fed := flow.feeder(source, Elementwise)) and not any(flow.feeder(x, Elementwise) for x in fed.inputs):
            inputs = (*node.inputs[:at], *fed.inputs, *node.inputs[at + 1 :])
            if type(fed.op) is Elementwise and len(inputs) <= _MOST_OPERANDS:
                return _Merge(Node(Elementwise(Chain(outer, at, fed.op, len(fed.inputs))), inputs, node.outputs), [fed])
    return None


def _norm_and_rope(node: Node, flow: _Flow) -> _Merge | None:
    """attend(rope(rms_norm(q)), rope(rms_norm(k)), v), with or without the norms: all on the way into the cache."""
    attend = node.op
    if type(attend) is not Attend or attend.rotary:
        return None
    q, k = (flow.feeder(source, Rotate) for source in node.inputs[:2])
    if not (q and k and type(q.op) is Rotate and q.op == k.op and q.op.head_dim == attend.head_dim):
        return None
    if (angles := q.inputs[1]) is not k.inputs[1]:
        return None
    rotary, absorbed, inputs = Rotary(q.op), [q, k], (q.inputs[0], k.inputs[0], *node.inputs[2:], angles)

    q_norm, k_norm = (flow.feeder(source, RmsNorm) for source in inputs[:2])
    if q_norm and k_norm and type(q_norm.op) is RmsNorm and q_norm.op == k_norm.op:
        weights = q_norm.inputs[1], k_norm.inputs[1]
        if all(weight.width == attend.head_dim for weight in weights):
            rotary, absorbed = Rotary(q.op, q_norm.op.eps), [q, k, q_norm, k_norm]
            inputs = (q_norm.inputs[0], k_norm.inputs[0], *inputs[2:], *weights)
    return _Merge(Node(replace(attend, rotary=rotary), inputs, node.outputs), absorbed)
