"""Saves launches in a step of one row, where a GPU spends longer on starting a small kernel than on running it.

A small node has one workgroup and keeps no state: a norm, a gate, a choice of experts. It is inlined as a prologue
of the launch after it, if that is small too, or is a matmul whose workgroups can each afford to repeat it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from infer.backend import Limits
from infer.compiler.kernel_choice import exceeded_limit
from infer.compiler.segment import BufferRef, LaunchGroup, LoweredNode
from infer.graph.ir import Node
from infer.kernels import STEP, Launch, PerRows
from infer.lang import Kernel
from infer.lang.inline import can_inline, inline
from infer.tensor import Matrix, Rows, Vector

_MAX_PROLOGUE_TRAFFIC = 8
"""The bytes that a matmul's prologue may move, as a multiple of the matmul's input. A sum and two norms move six."""
_MAX_NODES = 4


class LaunchMerger:
    """Merges the kernels of neighbouring nodes. Layers with the same kernels and wiring share the merged kernel."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._kernels: dict[Hashable, Kernel | None] = {}

    def merge(self, nodes: Sequence[Node], lowered_nodes: Mapping[Node, LoweredNode]) -> Iterator[LaunchGroup]:
        """Go backwards through one partition, giving each launch the longest prologue that it can take."""
        end = len(nodes)
        while end:
            tails = (tuple(nodes[start:end]) for start in range(max(end - _MAX_NODES, 0), end - 1))
            groups = (self._try_merge(tail, [lowered_nodes[node] for node in tail]) for tail in tails)
            group = next(filter(None, groups), None)
            if group:
                yield group
            end -= len(group.nodes) if group else 1

    def _try_merge(self, nodes: tuple[Node, ...], lowered_nodes: Sequence[LoweredNode]) -> LaunchGroup | None:
        *prologue, main = lowered_nodes
        if not (all(map(_is_small, nodes, prologue)) and (_is_small(nodes[-1], main) or _can_repeat(main, prologue))):
            return None
        launches = [each.launches[0] for each in lowered_nodes]
        arguments: list[Any] = list(dict.fromkeys(argument for each in launches for argument in each.arguments))
        calls = tuple((each.code, tuple(map(arguments.index, each.arguments))) for each in launches)
        if calls not in self._kernels:
            widths = {BufferRef(x): x.width for node in nodes[:-1] for x in node.outputs}
            lengths: dict[Hashable, int] = {n: widths[each] for n, each in enumerate(arguments) if each in widths}
            kernel = inline(calls, lengths) if can_inline(calls) else None
            self._kernels[calls] = kernel if kernel and not exceeded_limit(kernel, self._limits) else None
        kernel = self._kernels[calls]
        if kernel is None:
            return None
        keys: list[Any] = [memory.key for memory in kernel.parameters]
        merged = Launch(kernel, tuple(arguments[n] for n in keys), launches[-1].grid)
        return LaunchGroup(nodes, [merged, *main.launches[1:]])


def _is_small(node: Node, lowered: LoweredNode) -> bool:
    if len(lowered.launches) != 1 or not all(isinstance(each.spec, Rows | Vector) for each in lowered.site.inputs):
        return False
    (launch,) = lowered.launches
    operands = (STEP, *node.inputs, *node.outputs)
    has_scratch = any(isinstance(each, BufferRef) and each.key not in operands for each in launch.arguments)
    return _is_one_row(launch) and launch.grid[0] == 1 and not has_scratch


def _can_repeat(main: LoweredNode, prologue: Sequence[LoweredNode]) -> bool:
    """Whether `main` is a matmul for which the prologue is cheap enough to run in every workgroup."""
    x, *others = [operand.spec for operand in main.site.inputs] or [None]
    if not (isinstance(x, Rows) and any(isinstance(spec, Matrix) for spec in others) and main.launches):
        return False
    traffic = sum(each.site.op.traffic(each.site, 1, 0) for each in prologue)
    return _is_one_row(main.launches[0]) and traffic <= _MAX_PROLOGUE_TRAFFIC * x.row_bytes


def _is_one_row(launch: Launch) -> bool:
    return isinstance(launch.code, Kernel) and (launch.grid[1] == 1 or isinstance(launch.grid[1], PerRows))
