"""Times each node of a step, in its place in a real forward, so that weights come from memory as they do in use."""

from __future__ import annotations

import random
import time
from dataclasses import dataclass

from infer.compiler.segment import LoweredNode
from infer.engine.engine import BatchEntry, Engine
from infer.engine.pages import PageTable
from infer.graph.ir import Node
from infer.model.stepping import Positions, watched_step
from infer.runtime.program import Breakpoint


@dataclass(frozen=True)
class NodeTiming:
    """The time that one node took in one step."""

    node: Node
    planned: LoweredNode
    rows: int
    context: int
    """The tokens in the sequence, including those of this step."""
    seconds: float
    """It includes submitting the node alone, and waiting for it."""


def random_tokens(count: int, vocab: int) -> list[int]:
    return random.Random(count).choices(range(vocab), k=count)


def time_nodes(engine: Engine, table: PageTable, ids: list[int], wanted: int = 1) -> list[NodeTiming]:
    times = []
    context = table.length + len(ids)

    def visit(stop: Breakpoint, _: Positions) -> None:
        started = time.perf_counter()
        stop.run()
        engine.program.wait()
        times.append(NodeTiming(stop.node, stop.planned, stop.rows, context, time.perf_counter() - started))

    watched_step(engine, BatchEntry(table, ids, wanted), visit)
    return times


def time_step(engine: Engine, table: PageTable, ids: list[int]) -> float:
    started = time.perf_counter()
    with engine.step([BatchEntry(table, ids)]):
        return time.perf_counter() - started
