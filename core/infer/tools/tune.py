"""Times the candidates for each op of a model, and then the schedules of the best, in the model's own forward."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from statistics import geometric_mean, median
from typing import Any

from infer.compiler.choice import Choice, choose
from infer.compiler.lowering import Lowered
from infer.compiler.tuning_cache import on_trial, rivals, variants
from infer.compiler.vetting import faulty
from infer.engine.engine import Engine
from infer.kernels import Candidate, Site
from infer.model.stepping import fill
from infer.runtime.program import Program
from infer.tools.timing import random_tokens, time_nodes

MARGIN = 1.03
"""How many times faster a challenger must be, in the median and in most repetitions, to win."""

Choices = Mapping[Site[Any], Choice]
Times = dict[tuple[Site[Any], int], list[float]]
"""For a site and a number of rows: the seconds of all its nodes, in each repetition."""


@dataclass(frozen=True)
class Result:
    choice: Choice
    speedup: float
    tried: int


class Tuner:
    def __init__(
        self, engine: Engine, candidates: Sequence[Candidate], vocab: int, depth: int, repetitions: int
    ) -> None:
        """The engine has the usual kernels. Steps of a few tokens are timed after `depth` others."""
        self._host, self._candidates, self._vocab = engine, candidates, vocab
        self._depth, self._repetitions = depth, repetitions
        self._device_state = engine.local.only("tuning")
        self._device, lowered = self._device_state.device, self._device_state.lowered
        plans = (plan for segment in (lowered.body, lowered.head) for plan in segment.plans.values())
        self.usual = {planned.site: lowered.choices[planned.site] for plan in plans for planned in plan}
        segments = lowered.body, lowered.head
        self._merged = {s.planned(node, 1).site for s in segments for run in s.merged.values() for node in run.nodes}

    def run(self, report: Callable[[str], None]) -> dict[Site[Any], Result]:
        info, best = self._device.info, {site: Result(choice, 1.0, 1) for site, choice in self.usual.items()}
        contests: dict[str, Callable[[Site[Any]], list[Candidate]]] = {
            "candidates": lambda site: rivals(site, self.usual[site].candidate, self._candidates, info),
            "schedules": lambda site: variants(site, best[site].choice.candidate, info),
        }
        for kind, entrants in contests.items():
            waiting = {site: self._allowed(site, best[site].choice, entrants(site)) for site in best}
            for number in range(rounds := max(map(len, waiting.values()))):
                report(f"timing {kind}, {number + 1} of {rounds}")
                challengers = self._sound({site: each[number] for site, each in waiting.items() if number < len(each)})
                holders = {site: result.choice for site, result in best.items()}
                for site, speedup in self._race(holders, challengers).items():
                    held = best[site]
                    choice, gain = (challengers[site], speedup) if speedup > MARGIN else (held.choice, 1.0)
                    best[site] = Result(choice, held.speedup * gain, held.tried + 1)
        return best

    def _allowed(self, site: Site[Any], holder: Choice, entrants: Sequence[Candidate]) -> list[Choice]:
        """Nodes are timed apart, so one that runs merged keeps the size of workgroup that the merging depends on."""
        choices = [choice for each in entrants if (choice := on_trial(site, each, self._device.info))]
        if site not in self._merged:
            return choices
        workgroup = holder.launches[0].code.workgroup
        return [each for each in choices if getattr(each.launches[0].code, "workgroup", None) == workgroup]

    def _sound(self, choices: Choices) -> Choices:
        while dropped := faulty(choices, self._device, self._candidates):
            choices = {site: choice for site, choice in choices.items() if choice.candidate not in dropped}
        return choices

    def _race(self, holders: Choices, challengers: Choices) -> dict[Site[Any], float]:
        """How many times faster each challenger is. The two take turns, so that a busy spell slows both."""
        times: tuple[Times, Times] = defaultdict(list), defaultdict(list)
        with closing(self._engine(holders)) as old, closing(self._engine({**holders, **challengers})) as new:
            for repetition in range(1 + self._repetitions):  # The first compiles and records.
                for engine, found in list(zip((old, new), times, strict=True))[:: (-1) ** repetition]:
                    for key, seconds in self._time(engine).items():
                        found[key] += [seconds] if repetition else []
        speedups = {}
        for site in challengers:
            keys = [key for key in times[0] if key[0] == site and key in times[1]]
            pairs = [[a / b for a, b in zip(times[0][key], times[1][key], strict=True)] for key in keys]
            # A site that serves both decode and prefill counts them alike.
            if ratios := sorted(map(geometric_mean, zip(*pairs, strict=True))):
                speedups[site] = median(ratios) if ratios[len(ratios) // 4] > 1 else 1.0
        return speedups

    def _engine(self, choices: Choices) -> Engine:
        def best(site: Site[Any]) -> Choice:
            return choices.get(site) or choose(site, self._candidates, self._device.info)

        lowered = Lowered(
            self._device_state.lowered.partitioned, self._device_state.lowered.number, self._candidates, best
        )
        return Engine(Program([lowered], self._host.program, self._device_state), self._host.context, self._host)

    def _time(self, engine: Engine) -> dict[tuple[Site[Any], int], float]:
        """One step for each bucket, and for one token."""
        program, totals = engine.local, defaultdict[tuple[Site[Any], int], float](float)
        whole, most = engine.takes_whole_sequences, min(engine.room(self._depth), engine.context, 512)
        counts = sorted({min(rows, most) for rows in [*program.lowered.body.plans, *([] if whole else [1])]})
        with engine.sequence() as table:
            fill(engine, table, random_tokens(0 if whole else self._depth, self._vocab))
            for count in (count for count in counts if table.length + count <= engine.context):
                wanted = 1 if program.lowered.graph.pools else min(count, program.lowered.head.max_rows)
                for timed in time_nodes(engine, table, random_tokens(count, self._vocab), wanted):
                    totals[timed.planned.site, count] += timed.seconds
        return totals
