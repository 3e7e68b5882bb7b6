"""Whether two graphs compute the same, given the same weights. No weight is read."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection

import numpy as np

from infer.graph.ir import Activation, Constant, Graph, Input, Node, Weight

_FLOAT32 = 1e-6
"""GGUF holds its settings in float32."""


def difference(ours: Graph, theirs: Graph, stored: Collection[str], excused: Collection[str] = ()) -> str | None:
    """Describe, as a clause, the first difference on the way back from the results. Return None if there is none.

    `stored` are the names of our constants that come from the checkpoint. `excused` settings of ops may differ.
    """
    makers = {output: node for node in (*ours.nodes, *theirs.nodes) for output in node.outputs}
    waiting: list[tuple[Input, Input]] = [(ours.result, theirs.result)]
    seen = set(waiting)
    while waiting:
        match waiting.pop():
            case a, b if type(a) is not type(b) or a.width != b.width:
                return "its layers would have other sizes"
            case Activation() as a, Activation() as b:
                found = _node_difference(makers[a], makers[b], excused)
                if found:
                    return found
                fresh = [pair for pair in zip(makers[a].inputs, makers[b].inputs, strict=True) if pair not in seen]
                seen.update(fresh)
                waiting += fresh
            case Weight() as a, Weight() as b if a.stored.shape != b.stored.shape:
                return f"{a.stored.name} would have another shape"
            case Constant() as a, Constant() as b if a.name not in stored:
                if not np.allclose(a.read(), b.read(), rtol=10 * _FLOAT32, atol=1e-20):
                    return f"its {a.name} would change"
    return None


def _node_difference(ours: Node, theirs: Node, excused: Collection[str]) -> str | None:
    name = type(ours.op).__name__
    if type(ours.op) is not type(theirs.op) or len(ours.inputs) != len(theirs.inputs):
        return f"its op {name} would be another"
    for setting in (field.name for field in dataclasses.fields(ours.op)):  # type: ignore[arg-type]
        a, b = (getattr(node.op, setting) for node in (ours, theirs))
        if setting not in excused and not _is_same(a, b):
            return f"the {setting} of its op {name} would be {b!r:.80} in place of {a!r:.80}"
    return None


def _is_same(a: object, b: object) -> bool:
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=_FLOAT32)
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_is_same, a, b))
    return bool(getattr(a, "__code__", a) == getattr(b, "__code__", b))  # A forward makes its lambdas anew.
