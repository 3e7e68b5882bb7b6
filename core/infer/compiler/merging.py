"""Saves launches in a step of one row, where a GPU spends longer on starting a small kernel than on running it.

A *light* node has one workgroup and keeps no state: a norm, a gate, a choice of experts. It runs inside the launch
after it, if that is light too or is a product, whose workgroups can each afford to repeat it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from infer.backend import Limits
from infer.compiler.choice import excess
from infer.compiler.segment import Merged, Planned, Slot
from infer.graph.ir import Node
from infer.kernels import STEP, Launch, PerRows
from infer.lang import Kernel
from infer.lang.inline import can_inline, inline
from infer.tensor import Matrix, Rows, Vector

_MOST_REPEATED = 8
"""How many times as many bytes as a product's input the nodes inside it may move. A sum and two norms move six."""
_MOST_NODES = 4


class Merger:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._kernels: dict[Hashable, Kernel | None] = {}
        """By the kernels and how they are wired, which is the same in every layer."""

    def merge(self, nodes: Sequence[Node], plans: Mapping[Node, Planned]) -> Iterator[Merged]:
        """Among the nodes of one leg, as they are planned for one row. Each host takes as many guests as it can."""
        end = len(nodes)
        while end:
            runs = (tuple(nodes[start:end]) for start in range(max(end - _MOST_NODES, 0), end - 1))
            merged = next(filter(None, (self._as_one(run, [plans[node] for node in run]) for run in runs)), None)
            if merged:
                yield merged
            end -= len(merged.nodes) if merged else 1

    def _as_one(self, nodes: tuple[Node, ...], plans: Sequence[Planned]) -> Merged | None:
        *guests, host = plans
        if not (all(map(_is_light, nodes, guests)) and (_is_light(nodes[-1], host) or _can_repeat(host, guests))):
            return None
        launches = [planned.launches[0] for planned in plans]
        arguments: list[Any] = list(dict.fromkeys(argument for each in launches for argument in each.arguments))
        calls = tuple((each.code, tuple(map(arguments.index, each.arguments))) for each in launches)
        if calls not in self._kernels:
            results = {Slot(x): x.width for node in nodes[:-1] for x in node.outputs}
            lengths: dict[Hashable, int] = {n: results[each] for n, each in enumerate(arguments) if each in results}
            kernel = inline(calls, lengths) if can_inline(calls) else None
            self._kernels[calls] = kernel if kernel and not excess(kernel, self._limits) else None
        if (kernel := self._kernels[calls]) is None:
            return None
        keys: list[Any] = [memory.key for memory in kernel.parameters]
        return Merged(nodes, [Launch(kernel, tuple(arguments[n] for n in keys), launches[-1].grid), *host.launches[1:]])


def _is_light(node: Node, planned: Planned) -> bool:
    if len(planned.launches) != 1 or not all(isinstance(each.spec, Rows | Vector) for each in planned.site.inputs):
        return False
    (launch,), own = planned.launches, (STEP, *node.inputs, *node.outputs)
    has_scratch = any(isinstance(each, Slot) and each.key not in own for each in launch.arguments)
    return _is_one_row(launch) and launch.grid[0] == 1 and not has_scratch


def _can_repeat(host: Planned, guests: Sequence[Planned]) -> bool:
    x, *others = [operand.spec for operand in host.site.inputs] or [None]
    if not (isinstance(x, Rows) and any(isinstance(spec, Matrix) for spec in others) and host.launches):
        return False
    moved = sum(guest.site.op.traffic(guest.site, 1, 0) for guest in guests)
    return _is_one_row(host.launches[0]) and moved <= _MOST_REPEATED * x.row_bytes


def _is_one_row(launch: Launch) -> bool:
    return isinstance(launch.code, Kernel) and (launch.grid[1] == 1 or isinstance(launch.grid[1], PerRows))
