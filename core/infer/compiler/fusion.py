"""The core's graph passes. They fuse ops into fewer launches, so that architectures can be written plainly.

A pass matches an op's exact class, since a subclass may compute anything.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

from infer.compiler.passes import Activation, GraphPass, GraphView, Node, Replacement
from infer.ops import AddNorm, Attend, Elementwise, GatedMatMul, MatMul, RmsNorm, Rotary, Rotate
from infer.ops.elementwise import Chain, gelu, silu

_MAX_PACKED_WEIGHTS = 4
_MAX_CHAIN_INPUTS = 4


def _gated_matmul(node: Node, graph: GraphView) -> Replacement | None:
    """activation(x @ gate) * (x @ up)"""
    if node.op != Elementwise(operator.mul):
        return None
    for gated, plain in (node.inputs, node.inputs[::-1]):
        act = graph.absorbable(gated, Elementwise)
        up = graph.absorbable(plain, MatMul)
        if act and up and type(act.op) is Elementwise and act.op in (Elementwise(silu), Elementwise(gelu)):
            gate = graph.absorbable(act.inputs.operands[0], MatMul)
            if gate and gate.inputs.x is up.inputs.x and gated.width == plain.width:
                fused = Node(GatedMatMul(act.op.formula), (*gate.inputs, *up.inputs.weights), node.outputs)
                return Replacement([fused], [gate, up, act])
    return None


def _packed_matmul(node: Node, graph: GraphView) -> Replacement | None:
    """x @ q, x @ k, x @ v"""
    if type(node.op) is not MatMul:
        return None
    # A matmul binds its input, the step table and up to two scratch buffers, then two buffers for each weight.
    max_weights = min(max((graph.max_bindings - 4) // 2, 1), _MAX_PACKED_WEIGHTS)
    matmuls = [reader for reader in graph.readers(node.inputs.x) if type(reader.op) is MatMul]
    matmuls = matmuls[matmuls.index(node) :][:max_weights]
    weights = (weight for matmul in matmuls for weight in matmul.inputs.weights)
    outputs = (output for matmul in matmuls for output in matmul.outputs)
    return Replacement([Node(MatMul(), (node.inputs.x, *weights), outputs)], matmuls[1:])


def _add_norm(node: Node, graph: GraphView) -> Replacement | None:
    """total = a + b, and rms_norm(total)"""
    if node.op != Elementwise(operator.add):
        return None
    (total,) = node.outputs
    if not all(isinstance(source, Activation) and source.width == total.width for source in node.inputs):
        return None
    for norm in graph.readers(total):
        if type(norm.op) is RmsNorm and norm.inputs.weight.width == total.width:
            fused = Node(AddNorm(norm.op.eps), (*node.inputs, norm.inputs.weight), (total, *norm.outputs))
            return Replacement([fused], [norm])
    return None


def _norm_add_norm(node: Node, graph: GraphView) -> Replacement | None:
    """total = residual + rms_norm(x), and rms_norm(total)"""
    if type(node.op) is not AddNorm or node.inputs.x_weight:
        return None
    norm = graph.absorbable(node.inputs.x, RmsNorm)
    if not (norm and norm.op == RmsNorm(node.op.eps) and norm.inputs.weight.width == norm.inputs.x.width):
        return None
    inputs = node.inputs.residual, norm.inputs.x, node.inputs.weight, norm.inputs.weight
    return Replacement([Node(node.op, inputs, node.outputs)], [norm])


def _rope_attention(node: Node, graph: GraphView) -> Replacement | None:
    """attend(rope(rms_norm(q)), rope(rms_norm(k)), rms_norm(v)), with or without the norms

    Each of the layers that share keys and values stores them, so each prepares them too. The last absorbs those nodes.
    """
    if type(node.op) is not Attend:
        return None
    sharers = list(dict.fromkeys(graph.readers(node.inputs.k)))
    matches = [_match_attention(each, sharers, graph) for each in sharers]
    own = matches[sharers.index(node)]
    if own is None or any(each is None or each.of_keys != own.of_keys for each in matches):
        return None
    return Replacement([own.fused], [*own.of_queries, *(own.of_keys if node is sharers[-1] else ())])


@dataclass(frozen=True)
class _AttentionMatch:
    """A fused attention, and the nodes whose work it does for its queries, and for its keys and values."""

    fused: Node
    of_queries: Sequence[Node]
    of_keys: Sequence[Node]


def _match_attention(node: Node, sharers: Sequence[Node], graph: GraphView) -> _AttentionMatch | None:
    attend = node.op
    if type(attend) is not Attend or attend.rotary:
        return None

    def producer_for_sharers(source: Activation) -> Node | None:
        is_theirs = list(graph.readers(source)) == list(sharers) and source not in graph.kept
        return graph.producer(source) if is_theirs else None

    def is_head_norm(norm: Node, like: Node) -> bool:
        return type(norm.op) is RmsNorm and norm.op == like.op and norm.inputs.weight.width == attend.head_dim

    q = graph.absorbable(node.inputs.q, Rotate)
    k = producer_for_sharers(node.inputs.k)
    if not (q and k and type(q.op) is Rotate and q.op == k.op and q.op.head_dim == attend.head_dim):
        return None
    if q.inputs.angles is not k.inputs.angles:
        return None
    sinks = [node.inputs.sinks] if attend.sinks else []
    rest = node.inputs.key_cache, node.inputs.value_cache, *sinks, q.inputs.angles

    q_norm = graph.absorbable(q.inputs.x, RmsNorm)
    k_norm = graph.absorbable(k.inputs.x, RmsNorm)
    if not (q_norm and k_norm and is_head_norm(q_norm, q_norm) and is_head_norm(k_norm, q_norm)):
        fused = Node(replace(attend, rotary=Rotary(q.op)), (q.inputs.x, k.inputs.x, node.inputs.v, *rest), node.outputs)
        return _AttentionMatch(fused, [q], [k])
    assert isinstance(q_norm.op, RmsNorm)
    v_norm = producer_for_sharers(node.inputs.v)
    norms = [q_norm, k_norm]
    v = node.inputs.v
    if v_norm and is_head_norm(v_norm, q_norm):
        norms.append(v_norm)
        v = v_norm.inputs.x
    inputs = q_norm.inputs.x, k_norm.inputs.x, v, *rest, *(norm.inputs.weight for norm in norms)
    fused = Node(replace(attend, rotary=Rotary(q.op, q_norm.op.eps)), inputs, node.outputs)
    return _AttentionMatch(fused, [q, q_norm], [k, *norms[1:]])


def _elementwise_chain(node: Node, graph: GraphView) -> Replacement | None:
    """f(g(x), y), where both are elementwise. Of a longer chain, one pass joins the first two."""
    if type(node.op) is not Elementwise:
        return None
    for index, source in enumerate(node.inputs):
        inner = graph.absorbable(source, Elementwise)
        if inner and not any(graph.absorbable(x, Elementwise) for x in inner.inputs):
            inputs = (*node.inputs[:index], *inner.inputs, *node.inputs[index + 1 :])
            if type(inner.op) is Elementwise and len(inputs) <= _MAX_CHAIN_INPUTS:
                chain = Chain(node.op, index, inner.op, len(inner.inputs))
                return Replacement([Node(Elementwise(chain), inputs, node.outputs)], [inner])
    return None


FUSIONS = (
    GraphPass("gated-matmul", 100, _gated_matmul),
    GraphPass("packed-matmul", 200, _packed_matmul),
    GraphPass("add-norm", 300, _add_norm),
    GraphPass("norm-add-norm", 400, _norm_add_norm),
    GraphPass("rope-attention", 500, _rope_attention),
    GraphPass("elementwise-chain", 600, _elementwise_chain),
    GraphPass("elementwise-chain-again", 700, _elementwise_chain),
)
