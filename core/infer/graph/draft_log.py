"""Gives a graph's recurrences a log, so that a step can verify a draft without a snapshot of their state."""

from __future__ import annotations

from dataclasses import replace

from infer.graph.ir import Graph, Node, State
from infer.ops import Convolve, DeltaNet

LOGGED_TOKENS = 7
"""A log of this length adds about a tenth to a delta net's state."""


def with_draft_logs(graph: Graph) -> Graph:
    """The graph with a log in every recurrence. If one of them cannot keep any, it is returned as it is."""
    logged = replace(graph, nodes=tuple(map(_with_log, graph.nodes)))
    return logged if logged.logged_tokens else graph


def _with_log(node: Node) -> Node:
    op = node.op
    if type(op) is Convolve:
        entry_width = node.inputs.x.width
    elif type(op) is DeltaNet:
        entry_width = op.entry_width
    else:
        return node
    state = State(node.inputs.state.width + LOGGED_TOKENS * entry_width)
    return Node(replace(op, log=LOGGED_TOKENS), (*node.inputs[:-1], state), node.outputs)
