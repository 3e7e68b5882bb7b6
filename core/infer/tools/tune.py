"""Times the candidates for each op of a model, and then the schedules of the best, in the model's own forward."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from statistics import geometric_mean, median
from typing import Any

from infer.compiler.kernel_choice import KernelChoice, choose
from infer.compiler.lowering import LoweredGraph
from infer.compiler.tuning_cache import plan_for_tuning, rivals, variants
from infer.compiler.vetting import faulty_candidates
from infer.engine.engine import Engine
from infer.kernels import Candidate, Site
from infer.model.stepping import fill
from infer.runtime.program import Program
from infer.tools.timing import random_tokens, time_nodes

MARGIN = 1.03
"""How many times faster a challenger must be, in the median and in most repetitions, to win."""

Choices = Mapping[Site[Any], KernelChoice]
Times = dict[tuple[Site[Any], int], list[float]]
"""For a site and a number of rows: the seconds of all its nodes, in each repetition."""


@dataclass(frozen=True)
class Result:
    """The fastest kernel for a site, its speedup over the usual one, and how many kernels were timed."""

    choice: KernelChoice
    speedup: float
    tried: int


class Tuner:
    """Finds the fastest kernel for each site of a loaded model. Each round tries one challenger at every site."""

    def __init__(
        self, engine: Engine, candidates: Sequence[Candidate], vocab: int, depth: int, repetitions: int
    ) -> None:
        """The engine has the usual kernels. Steps of a few tokens are timed after `depth` others."""
        self._loaded = engine
        self._candidates = candidates
        self._vocab = vocab
        self._depth = depth
        self._repetitions = repetitions
        self._device_state = engine.local.only("tuning")
        self._device = self._device_state.device
        lowered = self._device_state.lowered
        segments = lowered.body, lowered.head
        plans = (plan for segment in segments for plan in segment.plans.values())
        self.usual = {planned.site: lowered.choices[planned.site] for plan in plans for planned in plan}
        self._merged = {s.planned(node, 1).site for s in segments for run in s.merged.values() for node in run.nodes}

    def run(self, report: Callable[[str], None]) -> dict[Site[Any], Result]:
        info = self._device.info
        best = {site: Result(choice, 1.0, 1) for site, choice in self.usual.items()}
        searches: dict[str, Callable[[Site[Any]], list[Candidate]]] = {
            "candidates": lambda site: rivals(site, self.usual[site].candidate, self._candidates, info),
            "schedules": lambda site: variants(site, best[site].choice.candidate, info),
        }
        for kind, alternatives in searches.items():
            waiting = {site: self._allowed(site, best[site].choice, alternatives(site)) for site in best}
            rounds = max(map(len, waiting.values()))
            for number in range(rounds):
                report(f"timing {kind}, {number + 1} of {rounds}")
                challengers = self._vetted({site: each[number] for site, each in waiting.items() if number < len(each)})
                incumbents = {site: result.choice for site, result in best.items()}
                for site, speedup in self._speedups(incumbents, challengers).items():
                    incumbent = best[site]
                    if speedup > MARGIN:
                        best[site] = Result(challengers[site], incumbent.speedup * speedup, incumbent.tried + 1)
                    else:
                        best[site] = Result(incumbent.choice, incumbent.speedup, incumbent.tried + 1)
        return best

    def _allowed(
        self, site: Site[Any], incumbent: KernelChoice, alternatives: Sequence[Candidate]
    ) -> list[KernelChoice]:
        """Nodes are timed apart, so one that runs merged keeps the size of workgroup that the merging depends on."""
        choices = [choice for each in alternatives if (choice := plan_for_tuning(site, each, self._device.info))]
        if site not in self._merged:
            return choices
        workgroup = incumbent.launches[0].code.workgroup
        return [each for each in choices if getattr(each.launches[0].code, "workgroup", None) == workgroup]

    def _vetted(self, choices: Choices) -> Choices:
        while dropped := faulty_candidates(choices, self._device, self._candidates):
            choices = {site: choice for site, choice in choices.items() if choice.candidate not in dropped}
        return choices

    def _speedups(self, incumbents: Choices, challengers: Choices) -> dict[Site[Any], float]:
        """Measure each challenger's speedup. The two engines alternate, so that a busy spell slows both."""
        before: Times = defaultdict(list)
        after: Times = defaultdict(list)
        with closing(self._engine(incumbents)) as old, closing(self._engine({**incumbents, **challengers})) as new:
            sides = [(old, before), (new, after)]
            for repetition in range(1 + self._repetitions):  # The first compiles and records.
                for engine, times in sides:
                    for key, seconds in self._time(engine).items():
                        times[key] += [seconds] if repetition else []
                sides.reverse()
        speedups = {}
        for site in challengers:
            keys = [key for key in before if key[0] == site and key in after]
            pairs = [[a / b for a, b in zip(before[key], after[key], strict=True)] for key in keys]
            # A site that serves both decode and prefill counts them alike.
            ratios = sorted(map(geometric_mean, zip(*pairs, strict=True)))
            if ratios:
                speedups[site] = median(ratios) if ratios[len(ratios) // 4] > 1 else 1.0
        return speedups

    def _engine(self, choices: Choices) -> Engine:
        def best(site: Site[Any]) -> KernelChoice:
            return choices.get(site) or choose(site, self._candidates, self._device.info)

        usual = self._device_state.lowered
        lowered = LoweredGraph(usual.partitioned, usual.number, self._candidates, best)
        return Engine(Program([lowered], self._loaded.program, self._device_state), self._loaded.context, self._loaded)

    def _time(self, engine: Engine) -> dict[tuple[Site[Any], int], float]:
        """Time one step for each bucket of rows, and one for a single token."""
        program = engine.local
        totals = defaultdict[tuple[Site[Any], int], float](float)
        decodes = not engine.takes_whole_sequences
        most = min(engine.token_budget(self._depth), engine.context, 512)
        counts = sorted({min(rows, most) for rows in [*program.lowered.body.plans, *([1] if decodes else [])]})
        with engine.sequence() as table:
            fill(engine, table, random_tokens(self._depth if decodes else 0, self._vocab))
            for count in (count for count in counts if table.length + count <= engine.context):
                wanted = 1 if program.lowered.graph.has_pooling else min(count, program.lowered.head.max_rows)
                for timing in time_nodes(engine, table, random_tokens(count, self._vocab), wanted):
                    totals[timing.planned.site, count] += timing.seconds
        return totals
