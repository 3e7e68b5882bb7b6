"""Where the time of prefill and of decode goes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from infer.compiler.lowering import Lowered
from infer.engine.engine import Engine
from infer.model.stepping import fill
from infer.tools.kernel_plan import formats_of, roles_of
from infer.tools.timing import Timed, random_tokens, time_nodes, time_step


@dataclass(frozen=True)
class Cost:
    """Of one node, or of all the nodes that do the same work in their layers."""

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
    name: str
    tokens: int
    seconds: float
    """Of the step as it runs in use, in one piece."""
    wait_seconds: float
    """What timing a node alone adds to it. This has been taken off each."""
    nodes: Sequence[Cost]

    def by_op(self) -> list[Cost]:
        """From the slowest."""
        groups = defaultdict(list)
        for cost in self.nodes:
            groups[cost.stage, cost.op, cost.formats, cost.kernel].append(cost)
        totals = (
            Cost(*key, sum(c.launches for c in costs), sum(c.bytes for c in costs), sum(c.seconds for c in costs))
            for key, costs in groups.items()
        )
        return sorted(totals, key=lambda cost: -cost.seconds)


def profile(engine: Engine, vocab: int, name: str, tokens: int, depth: int, repetitions: int) -> Phase:
    """One step of so many tokens, after `depth` others. Each figure is the median of its repetitions."""
    ids, wholes, runs = random_tokens(depth + tokens, vocab), [], []
    for _ in range(1 + repetitions):  # The first compiles and records.
        with engine.sequence() as table:
            fill(engine, table, ids[:depth])
            wholes.append(time_step(engine, table, ids[depth:]))
        with engine.sequence() as table:
            fill(engine, table, ids[:depth])
            runs.append(time_nodes(engine, table, ids[depth:]))
    whole, alone = median(wholes[1:]), [median(t.seconds for t in times) for times in zip(*runs[1:], strict=True)]
    wait = min(max((sum(alone) - whole) / len(alone), 0), 0.9 * min(alone))
    scale = min(whole / (sum(alone) - wait * len(alone)), 1)
    costs = [_cost(engine.local.lowered, timed, scale * (s - wait)) for timed, s in zip(runs[0], alone, strict=True)]
    return Phase(name, tokens, whole, wait, costs)


def trace_events(phases: Iterable[Phase]) -> Iterator[dict[str, Any]]:
    """In the Trace Event format: a track for each phase, with its nodes end to end. Times are in microseconds."""
    for track, phase in enumerate(phases, 1):
        place, start = {"pid": 1, "tid": track}, 0.0
        yield {"ph": "M", "name": "thread_name", **place, "args": {"name": f"{phase.name} of {phase.tokens}"}}
        for cost in phase.nodes:
            name = cost.stage if cost.layer is None else f"layers.{cost.layer}.{cost.stage}"
            facts = {"kernel": cost.kernel, "formats": cost.formats, "launches": cost.launches, "bytes": cost.bytes}
            length = max(round(1e6 * cost.seconds * 8), 1) / 8  # Sums of eighths are exact, so no two events overlap.
            yield {"ph": "X", "name": name, "cat": cost.op, **place, "ts": start, "dur": length, "args": facts}
            start += length


def _cost(lowered: Lowered, timed: Timed, seconds: float) -> Cost:
    site, stage = timed.planned.site, lowered.partitioned.stages.get(timed.node.outputs[0])
    names = (
        roles_of(lowered, timed.node),
        type(site.op).__name__,
        formats_of(site),
        timed.planned.candidate.name,
    )
    moved = site.op.traffic(site, timed.rows, timed.context)
    return Cost(*names, len(timed.planned.launches), moved, seconds, stage.layer if stage else None)
