"""The worker's side of `pipeline.py`: some of a model's layers, with their weights, KV pages and state."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infer.compiler.device_map import OTHER_PROCESS
from infer.graph.ir import Activation, inputs_of
from infer.model.loading import prepared
from infer.placement.fitting import FitResult, ModelFitter
from infer.placement.planner import LayerStats
from infer.plugins import Plugins
from infer.runtime.executor import Capacity, Floats, HeadOutput, StepInputs


@dataclass(frozen=True)
class StageOutput:
    """What a stage hands to the next. An activation goes by its index in the traced graph, which all stages share."""

    activations: Mapping[int, Floats]
    head_outputs: Sequence[HeadOutput] = ()
    expert_counts: tuple[int, int] = (0, 0)


@dataclass(frozen=True)
class StageInfo:
    """What a stage reports once it has loaded, including the activations that it receives and sends."""

    fit: FitResult
    capacity: Capacity
    receives: frozenset[int]
    sends: frozenset[int]
    external_inputs: frozenset[str]


class PipelineStage:
    """Runs a range of layers for a `Pipeline`. Its methods take and return plain data. Call `open`, then `load`."""

    def __init__(self) -> None:
        self._cleanup = ExitStack()

    def open(self, source: str, backend: str, arch: str | None, settings: Mapping[str, Any]) -> tuple[int, list[int]]:
        """Return the bytes that this stage can hold, and the sizes of the layers in the file that it found."""
        plugins = Plugins()
        traced, first, resolved = prepared(plugins, source, backend, arch, "default", settings)
        self._fitter = self._cleanup.enter_context(closing(ModelFitter(plugins, traced, first, resolved)))
        return self._fitter.total_memory(), list(LayerStats.of(traced.graph).sizes)

    def load(self, layers: range) -> StageInfo:
        program, fit = self._fitter.start(layers=layers)
        self._program = self._cleanup.enter_context(closing(program))
        partitioned = program.partitioned
        traced = [output for node in partitioned.traced_graph.nodes for output in node.outputs]
        written_in = {x: partitioned.layer_of[node] for x, node in partitioned.producer.items()}
        read_later = set(
            inputs_of((n for n, layer in partitioned.layer_of.items() if layer >= layers.stop), Activation)
        )
        # What only a later stage reads must pass through this one.
        needed = read_later.union(*(each.receives for each in partitioned.partitions if each.device != OTHER_PROCESS))
        self._receives = {n: x for n, x in enumerate(traced) if x in needed and written_in[x] < layers.start}
        self._sends = {n: x for n, x in enumerate(traced) if x in read_later and written_in[x] < layers.stop}
        external = frozenset(name for state in program.device_states.values() for name in state.lowered.external_inputs)
        return StageInfo(fit, program.capacity, frozenset(self._receives), frozenset(self._sends), external)

    def step(self, inputs: StepInputs, previous: StageOutput) -> StageOutput:
        program = self._program
        program.transferred.update({self._receives[index]: rows for index, rows in previous.activations.items()})
        heads = [(None if logits is None else logits.copy(), tokens) for logits, tokens in program.start(inputs)()]
        hits, misses = map(operator.add, previous.expert_counts, program.expert_counts())
        return StageOutput({index: program.transferred[x] for index, x in self._sends.items()}, heads, (hits, misses))

    def copy(self, table: NDArray[np.int32]) -> None:
        self._program.copy(table)

    def wait(self) -> None:
        self._program.wait()

    def max_step_rows(self, positions: int) -> int:
        return self._program.max_step_rows(positions)

    def cache_fits(self, counts: Mapping[int, int], promised: bool) -> bool:
        return self._program.cache_fits(counts, promised)

    def resize_cache(self, kind: int, count: int) -> None:
        self._program.resize_cache(kind, count)

    def close(self) -> None:
        self._cleanup.close()
