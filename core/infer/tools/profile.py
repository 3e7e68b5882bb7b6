"""Where the time of prefill and of decode goes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from infer.compiler.lowering import LoweredGraph
from infer.engine.engine import Engine
from infer.model.stepping import fill
from infer.tools.kernel_plan import formats_of, roles_of
from infer.tools.timing import NodeTiming, random_tokens, time_nodes, time_step


@dataclass(frozen=True)
class OpCost:
    """The time and memory traffic of one node, or of all the nodes that do the same work in their layers."""

    stage: str
    op: str
    formats: str
    kernel: str
    launches: int
    bytes: int
    seconds: float
    layer: int | None = None


@dataclass(frozen=True)
class Phase:
    """The profile of one step of prefill or of decode."""

    name: str
    tokens: int
    seconds: float
    """The time of the step when it runs in one piece, as it does in use."""
    wait_seconds: float
    """The overhead of timing a node alone, which has been subtracted from each."""
    nodes: Sequence[OpCost]

    def by_op(self) -> list[OpCost]:
        """Sum the nodes over the layers, and sort them from the slowest."""
        groups = defaultdict(list)
        for cost in self.nodes:
            groups[cost.stage, cost.op, cost.formats, cost.kernel].append(cost)
        totals = (
            OpCost(*key, sum(c.launches for c in costs), sum(c.bytes for c in costs), sum(c.seconds for c in costs))
            for key, costs in groups.items()
        )
        return sorted(totals, key=lambda cost: -cost.seconds)


def profile(engine: Engine, vocab: int, name: str, tokens: int, depth: int, repetitions: int) -> Phase:
    """Profile one step of `tokens` tokens, after `depth` others. Each figure is the median of its repetitions."""
    ids = random_tokens(depth + tokens, vocab)
    step_times = []
    runs = []
    for _ in range(1 + repetitions):  # The first compiles and records.
        with engine.sequence() as table:
            fill(engine, table, ids[:depth])
            step_times.append(time_step(engine, table, ids[depth:]))
        with engine.sequence() as table:
            fill(engine, table, ids[:depth])
            runs.append(time_nodes(engine, table, ids[depth:]))
    step_s = median(step_times[1:])
    alone = [median(timing.seconds for timing in timings) for timings in zip(*runs[1:], strict=True)]
    # The overhead is taken evenly off each node as far as the quickest allows, and the rest in proportion.
    wait = min(max((sum(alone) - step_s) / len(alone), 0), 0.9 * min(alone))
    scale = min(step_s / (sum(alone) - wait * len(alone)), 1)
    costs = [_cost(engine.local.lowered, timing, scale * (s - wait)) for timing, s in zip(runs[0], alone, strict=True)]
    return Phase(name, tokens, step_s, wait, costs)


def trace_events(phases: Iterable[Phase]) -> Iterator[dict[str, Any]]:
    """In the Trace Event format: a track for each phase, with its nodes end to end. Times are in microseconds."""
    for track, phase in enumerate(phases, 1):
        place = {"pid": 1, "tid": track}
        start = 0.0
        yield {"ph": "M", "name": "thread_name", **place, "args": {"name": f"{phase.name} of {phase.tokens}"}}
        for cost in phase.nodes:
            name = cost.stage if cost.layer is None else f"layers.{cost.layer}.{cost.stage}"
            facts = {"kernel": cost.kernel, "formats": cost.formats, "launches": cost.launches, "bytes": cost.bytes}
            length = max(round(1e6 * cost.seconds * 8), 1) / 8  # Sums of eighths are exact, so no two events overlap.
            yield {"ph": "X", "name": name, "cat": cost.op, **place, "ts": start, "dur": length, "args": facts}
            start += length


def _cost(lowered: LoweredGraph, timing: NodeTiming, seconds: float) -> OpCost:
    site = timing.planned.site
    stage = lowered.partitioned.stages.get(timing.node.outputs[0])
    names = roles_of(lowered, timing.node), type(site.op).__name__, formats_of(site), timing.planned.candidate.name
    moved = site.op.traffic(site, timing.rows, timing.context)
    return OpCost(*names, len(timing.planned.launches), moved, seconds, stage.layer if stage else None)
