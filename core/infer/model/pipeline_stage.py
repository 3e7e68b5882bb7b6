"""A run of a model's layers in a process of its own, with their weights, KV pages and state. See `pipeline.py`."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infer.compiler.device_map import AWAY
from infer.graph.ir import Activation, inputs_of
from infer.model.loading import prepared
from infer.placement.fitting import Fit, Fitting
from infer.placement.planner import Tiers
from infer.plugins import Plugins
from infer.runtime.executor import Capacity, Floats, HeadOutput, StepInputs


@dataclass(frozen=True)
class StageOutput:
    """What a stage hands to the next."""

    carried: Mapping[int, Floats]
    """Live activations, each by its place among those that the forward wrote."""
    answers: Sequence[HeadOutput] = ()
    expert_counts: tuple[int, int] = (0, 0)


@dataclass(frozen=True)
class Loaded:
    fit: Fit
    capacity: Capacity
    takes: frozenset[int]
    gives: frozenset[int]
    givens: frozenset[str]


class PipelineStage:
    """Its methods take and return plain data. `open` comes first, and then `load`."""

    def __init__(self) -> None:
        self._held = ExitStack()

    def open(self, source: str, backend: str, arch: str | None, settings: Mapping[str, Any]) -> tuple[int, list[int]]:
        """The bytes that it has room for, and the sizes of the tiers in the file that it found."""
        plugins = Plugins()
        traced, first, checked = prepared(plugins, source, backend, arch, "default", settings)
        self._fitting = self._held.enter_context(closing(Fitting(plugins, traced, first, checked)))
        return self._fitting.room(), list(Tiers.of(traced.graph).sizes)

    def load(self, span: range) -> Loaded:
        program, fit = self._fitting.start(span=span)
        self._program = self._held.enter_context(closing(program))
        partitioned = program.partitioned
        written = [output for node in partitioned.as_written.nodes for output in node.outputs]
        tiers = {x: partitioned.tier_of[node] for x, node in partitioned.maker.items()}
        later = {
            x for node, tier in partitioned.tier_of.items() if tier >= span.stop for x in inputs_of([node], Activation)
        }
        needed = later.union(
            x for partition in partitioned.partitions if partition.device != AWAY for x in partition.takes
        )
        self._takes = {n: x for n, x in enumerate(written) if x in needed and tiers[x] < span.start}
        self._gives = {n: x for n, x in enumerate(written) if x in later and tiers[x] < span.stop}
        givens = frozenset(
            name for device_state in program.device_states.values() for name in device_state.lowered.givens
        )
        return Loaded(fit, program.capacity, frozenset(self._takes), frozenset(self._gives), givens)

    def step(self, order: StepInputs, before: StageOutput) -> StageOutput:
        program = self._program
        program.carried.update({self._takes[number]: rows for number, rows in before.carried.items()})
        answers = [(None if logits is None else logits.copy(), picks) for logits, picks in program.start(order)()]
        hits, misses = map(operator.add, before.expert_counts, program.expert_counts())
        return StageOutput({number: program.carried[x] for number, x in self._gives.items()}, answers, (hits, misses))

    def copy(self, table: NDArray[np.int32]) -> None:
        self._program.copy(table)

    def wait(self) -> None:
        self._program.wait()

    def most_rows(self, positions: int) -> int:
        return self._program.most_rows(positions)

    def has_room(self, counts: Mapping[int, int], promised: bool) -> bool:
        return self._program.has_room(counts, promised)

    def resize_cache(self, kind: int, count: int) -> None:
        self._program.resize_cache(kind, count)

    def close(self) -> None:
        self._held.close()
