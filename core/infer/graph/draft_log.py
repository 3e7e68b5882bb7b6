"""Gives a graph's recurrences a log, so that a step can verify a draft without a snapshot of their state."""

from __future__ import annotations

from dataclasses import replace

from infer.graph.ir import Graph, Node, State

LOGGED_TOKENS = 7
"""A log of this length adds about a tenth to a delta net's state."""


def with_draft_logs(graph: Graph) -> Graph:
    """The graph with a log in every recurrence. If one of them cannot keep any, it is returned as it is."""
    logged = replace(graph, nodes=tuple(map(_with_log, graph.nodes)))
    return logged if logged.logged_tokens else graph


def _with_log(node: Node) -> Node:
    if not node.log_entry_width:
        return node
    log_width = LOGGED_TOKENS * node.log_entry_width
    inputs = [State(source.width + log_width) if isinstance(source, State) else source for source in node.inputs]
    return Node(replace(node.op, log=LOGGED_TOKENS), inputs, node.outputs)  # type: ignore[type-var]
