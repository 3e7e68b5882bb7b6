"""Pipeline parallelism. This process schedules and samples, and stages in other processes hold and run the layers.

A step goes to every stage at once, each call taking the future of the one before, so activations pass straight from
stage to stage. The engine starts as many steps as there are stages, for different requests, before it waits for one.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from infer.backend import Device, Unavailable
from infer.compiler.device_map import layer_indices
from infer.compiler.head import cut_head
from infer.defaults import Defaults
from infer.engine.engine import Engine
from infer.errors import InferError, UsageError
from infer.graph.ir import Graph
from infer.model.loading import assemble, fit_chunk, resolve_settings, traced_as_set
from infer.model.model import Model
from infer.model.pipeline_stage import StageInfo, StageOutput
from infer.placement.devices import open_device, processor
from infer.placement.fitting import FitResult
from infer.placement.planner import LayerStats
from infer.plugins import Plugins
from infer.runtime.executor import Capacity, HeadOutput, StepInputs
from infer.runtime.program import Program
from infer.settings import Settings
from infer.tracing import Source, TracedModel


class Workers(Protocol):
    """Processes that each hold a `PipelineStage`, and run its calls in the order that they were made."""

    def __len__(self) -> int: ...

    def call(self, stage: int, method: str, *arguments: Any) -> Any:
        """Start a call and return a future. As an argument of a later call, a future arrives as its value."""

    def result(self, future: Any) -> Any:
        """Wait for a future. This raises the stage's own error, or `DeviceLost` if a worker is gone."""

    def close(self) -> None: ...


def load_stages(
    plugins: Plugins,
    source: Source,
    backend: str,
    arch: str | None,
    preset: Source,
    given: Mapping[str, object],
    workers: Workers,
    defaults: Defaults | None = None,
) -> Model:
    """Load a model across workers, which must all find `source`. They close with it, or if it fails to load."""
    with ExitStack() as undo:
        undo.callback(workers.close)
        settings = resolve_settings(plugins, preset, given)
        traced = traced_as_set(plugins, source, arch, settings)
        settings = fit_chunk(settings, traced)
        path = Path(source).expanduser()
        name = os.fspath(path.absolute() if path.exists() else source)

        def start(_: TracedModel | None) -> Engine:
            opened = _call_all(workers, "open", name, backend, arch, settings.model_dump(exclude_unset=True))
            stages = _load(workers, traced.graph, opened)
            fit = _combined([stage.fit for stage in stages])
            fit.announce(traced.config.context)
            pipeline = Pipeline(plugins, traced.graph, settings, workers, stages)
            engine = Engine(pipeline, fit.context, portions=fit.portions, prefill_chunk=settings.prefill_chunk)
            undo.pop_all()
            return engine

        return assemble(plugins, source, traced, settings, start, defaults or Defaults())


def _call_all(workers: Workers, method: str, *arguments: Any) -> list[Any]:
    futures = [workers.call(stage, method, *arguments) for stage in range(len(workers))]
    return list(map(workers.result, futures))


def _load(workers: Workers, graph: Graph, opened: Sequence[tuple[int, list[int]]]) -> list[StageInfo]:
    """Each stage gets layers in proportion to its memory. The head cannot be cut, and may begin in the last layer."""
    stats = LayerStats.of(graph)
    if any(sizes != list(stats.sizes) for _, sizes in opened):
        raise InferError("the stages have found different models under one name. Give every machine the same file.")
    head = {node.outputs[0] for node in cut_head(graph)[1]}
    head_start = min(n for node, n in zip(graph.nodes, layer_indices(graph), strict=True) if node.outputs[0] in head)
    points = [point for point in stats.split_points if point <= min(head_start, len(stats.sizes) - 2)]
    if len(workers) > len(points) + 1:
        raise UsageError(f"this model can be cut into {len(points) + 1} stages at most, not {len(workers)}. Use fewer.")
    counts = replace(stats, split_points=points).apportion(range(len(stats.sizes)), [memory for memory, _ in opened])
    bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
    futures = [workers.call(stage, "load", range(*pair)) for stage, pair in enumerate(bounds)]
    stages: list[StageInfo] = list(map(workers.result, futures))
    if any(before.sends != after.receives for before, after in itertools.pairwise(stages)):
        raise InferError("the stages' devices cut this model in different ways. Use one backend, or turn fuse off.")
    return stages


def _combined(fits: Sequence[FitResult]) -> FitResult:
    notes = [f"stage {number}: {note}" for number, fit in enumerate(fits, 1) for note in fit.notes]
    portions = [portion for fit in fits for portion in fit.portions]
    return replace(min(fits, key=lambda fit: fit.context), portions=portions, notes=notes)


class Pipeline:
    """The `Executor` of a model in stages. It forwards each call to the workers."""

    def __init__(
        self, plugins: Plugins, graph: Graph, settings: Settings, workers: Workers, stages: Sequence[StageInfo]
    ) -> None:
        self.graph = graph
        self.max_in_flight = len(workers)
        self.closed = False
        self.auxiliaries = set[Program]()
        self.capacity = Capacity.of_all([stage.capacity for stage in stages])
        self.cache_counts = dict.fromkeys(self.capacity.unit_bytes, 0)
        self._plugins = plugins
        self._settings = settings
        self._workers = workers
        self._stages = stages
        self._cpu: Device | None = None
        self._pending_copies: list[Any] = []
        self._max_rows: dict[int, int] = {}
        self._expert_counts = 0, 0

    def auxiliary_device(self, *, is_large: bool) -> Device:
        """A draft model or a vision encoder runs in this process, on the CPU."""
        if self._cpu is None:
            info = processor(self._plugins)
            if not info:
                problem = "with stages, images and drafts need a backend for the processor"
                raise Unavailable(f"{problem}. See `infer doctor`.")
            self._cpu = open_device(self._plugins, info, self._settings.model_copy(update={"memory_limit": None}))
        return self._cpu

    def start(self, inputs: StepInputs) -> Callable[[], list[HeadOutput]]:
        copies = self._pending_copies
        self._pending_copies = []
        output = StageOutput({})
        for index, stage in enumerate(self._stages):
            heads = inputs.heads if index == self.max_in_flight - 1 else ()
            external = [(name, row, values) for name, row, values in inputs.external if name in stage.external_inputs]
            output = self._workers.call(index, "step", StepInputs(inputs.body, heads, external), output)

        def finish() -> list[HeadOutput]:
            *_, last = map(self._workers.result, [*copies, output])
            self._expert_counts = last.expert_counts
            return list(last.head_outputs)

        return finish

    def copy(self, table: NDArray[np.int32]) -> None:
        """This does not wait. If a copy fails, the next step raises its error."""
        self._pending_copies += (self._workers.call(stage, "copy", table) for stage in range(self.max_in_flight))

    def wait(self) -> None:
        _call_all(self._workers, "wait")

    def max_step_rows(self, positions: int) -> int:
        rounded = 1 << positions.bit_length()  # The stages are asked only once for each power of two.
        if rounded not in self._max_rows:
            self._max_rows[rounded] = min(_call_all(self._workers, "max_step_rows", rounded))
        return self._max_rows[rounded]

    def cache_fits(self, counts: Mapping[int, int], promised: bool) -> bool:
        return all(_call_all(self._workers, "cache_fits", dict(counts), promised))

    def resize_cache(self, kind: int, count: int) -> None:
        self.cache_counts[kind] = min(self.cache_counts[kind], count)
        _call_all(self._workers, "resize_cache", kind, count)
        self.cache_counts[kind] = count

    def expert_counts(self) -> tuple[int, int]:
        return self._expert_counts

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        with ExitStack() as cleanup:
            cleanup.callback(self._workers.close)
            if self._cpu is not None:
                cleanup.callback(self._cpu.close)
            for auxiliary in list(self.auxiliaries):
                auxiliary.close()
