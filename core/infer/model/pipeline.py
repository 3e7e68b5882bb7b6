"""One model's layers in several processes. This one schedules, samples and holds no weights; the stages do the rest.

A step goes to every stage at once, each call taking the promise of the one before, so activations pass straight from
stage to stage. The engine starts as many steps as there are stages, for different requests, before it waits for one.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from infer.backend import Device, Unavailable
from infer.compiler.device_map import tiers_of
from infer.compiler.head import cut_head
from infer.engine.engine import Engine
from infer.errors import InferError, UsageError
from infer.graph.ir import Graph
from infer.model.loading import assemble, fit_chunk, resolve_settings, traced_as_set
from infer.model.model import Model
from infer.model.pipeline_stage import Loaded, StageOutput
from infer.placement.devices import open_device, processor
from infer.placement.fitting import Fit
from infer.placement.planner import Tiers
from infer.plugins import Plugins
from infer.runtime.executor import Capacity, HeadOutput, StepInputs
from infer.runtime.program import Program
from infer.settings import Settings
from infer.tracing import Source, Traced


class Workers(Protocol):
    """Processes that each hold a `PipelineStage`, and run its calls in the order that they were made."""

    def __len__(self) -> int: ...

    def call(self, stage: int, method: str, *arguments: Any) -> Any:
        """A promise. As an argument of a later call, it arrives as its value."""

    def result(self, promise: Any) -> Any:
        """Waits. It raises a stage's own error, or `DeviceLost` if a worker is gone."""

    def close(self) -> None: ...


def load_stages(
    plugins: Plugins,
    source: Source,
    backend: str,
    arch: str | None,
    preset: Source,
    given: Mapping[str, object],
    workers: Workers,
) -> Model:
    """The model closes the workers, also if it fails to load. Each of them must find the source under this name."""
    with ExitStack() as undo:
        undo.callback(workers.close)
        settings = resolve_settings(plugins, preset, given)
        traced = traced_as_set(plugins, source, arch, settings)
        settings, path = fit_chunk(settings, traced), Path(source).expanduser()
        name = os.fspath(path.absolute() if path.exists() else source)

        def start(_: Traced | None) -> Engine:
            opened = _ask_all(workers, "open", name, backend, arch, settings.model_dump(exclude_unset=True))
            stages = _load(workers, traced.graph, opened)
            fit = _together([stage.fit for stage in stages])
            fit.announce(traced.config.context)
            engine = Engine(
                Pipeline(plugins, traced.graph, settings, workers, stages), fit.context, portions=fit.portions
            )
            undo.pop_all()
            return engine

        return assemble(plugins, source, traced, settings, start)


def _ask_all(workers: Workers, method: str, *arguments: Any) -> list[Any]:
    promises = [workers.call(stage, method, *arguments) for stage in range(len(workers))]
    return list(map(workers.result, promises))


def _load(workers: Workers, graph: Graph, opened: Sequence[tuple[int, list[int]]]) -> list[Loaded]:
    """Each stage gets layers in proportion to its room. The head cannot be cut, and may begin in the last layer."""
    tiers, by_output = (
        Tiers.of(graph),
        {node.outputs[0]: t for node, t in zip(graph.nodes, tiers_of(graph), strict=True)},
    )
    if any(sizes != list(tiers.sizes) for _, sizes in opened):
        raise InferError("the stages have found different models under one name. Give every machine the same file.")
    head = min(by_output[node.outputs[0]] for node in cut_head(graph)[1] if node.outputs[0] in by_output)
    tiers = replace(tiers, cuts=[cut for cut in tiers.cuts if cut <= min(head, len(tiers.sizes) - 2)])
    if len(workers) > (most := len(tiers.cuts) + 1):
        raise UsageError(f"this model can be cut into {most} stages at most, not {len(workers)}. Use fewer.")
    ends = itertools.accumulate(tiers.apportion(range(len(tiers.sizes)), [room for room, _ in opened]), initial=0)
    promises = [workers.call(stage, "load", range(*pair)) for stage, pair in enumerate(itertools.pairwise(ends))]
    stages: list[Loaded] = list(map(workers.result, promises))
    if any(before.gives != after.takes for before, after in itertools.pairwise(stages)):
        raise InferError("the stages' devices cut this model in different ways. Use one backend, or turn fuse off.")
    return stages


def _together(fits: Sequence[Fit]) -> Fit:
    notes = [f"stage {number}: {note}" for number, fit in enumerate(fits, 1) for note in fit.notes]
    portions = [portion for fit in fits for portion in fit.portions]
    return replace(min(fits, key=lambda fit: fit.context), portions=portions, notes=notes)


class Pipeline:
    def __init__(
        self, plugins: Plugins, graph: Graph, settings: Settings, workers: Workers, stages: Sequence[Loaded]
    ) -> None:
        self.graph, self.depth, self.closed, self.auxiliaries = graph, len(workers), False, set[Program]()
        self.capacity = Capacity.of_all([stage.capacity for stage in stages])
        self.counts = dict.fromkeys(self.capacity.unit_bytes, 0)
        self._plugins, self._settings, self._workers, self._stages = plugins, settings, workers, stages
        self._unchecked: list[Any] = []
        self._most_rows: dict[int, int] = {}
        self._expert_counts = 0, 0

    def auxiliary_device(self, *, is_large: bool) -> Device:
        """A draft model or a vision tower runs here, on the processor."""
        return self._own_device

    def start(self, order: StepInputs) -> Callable[[], list[HeadOutput]]:
        baton, earlier, self._unchecked = StageOutput({}), self._unchecked, []
        for number, stage in enumerate(self._stages):
            heads = order.heads if number == self.depth - 1 else ()
            own = StepInputs(order.body, heads, [given for given in order.given if given[0] in stage.givens])
            baton = self._workers.call(number, "step", own, baton)

        def finish() -> list[HeadOutput]:
            *_, last = map(self._workers.result, [*earlier, baton])
            self._expert_counts = last.expert_counts
            return list(last.answers)

        return finish

    def copy(self, table: NDArray[np.int32]) -> None:
        """If it fails, the next step says so."""
        self._unchecked += (self._workers.call(stage, "copy", table) for stage in range(self.depth))

    def wait(self) -> None:
        _ask_all(self._workers, "wait")

    def most_rows(self, positions: int) -> int:
        """The stages are asked once for each power of two."""
        if (rounded := 1 << positions.bit_length()) not in self._most_rows:
            self._most_rows[rounded] = min(_ask_all(self._workers, "most_rows", rounded))
        return self._most_rows[rounded]

    def has_room(self, counts: Mapping[int, int], promised: bool) -> bool:
        return all(_ask_all(self._workers, "has_room", dict(counts), promised))

    def resize_cache(self, kind: int, count: int) -> None:
        self.counts[kind] = min(self.counts[kind], count)
        _ask_all(self._workers, "resize_cache", kind, count)
        self.counts[kind] = count

    def expert_counts(self) -> tuple[int, int]:
        return self._expert_counts

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        with ExitStack() as each:
            each.callback(self._workers.close)
            if "_own_device" in self.__dict__:
                each.callback(self._own_device.close)
            for auxiliary in list(self.auxiliaries):
                auxiliary.close()

    @cached_property
    def _own_device(self) -> Device:
        if not (info := processor(self._plugins)):
            raise Unavailable("with stages, images and drafts need a backend for the processor. See `infer doctor`.")
        return open_device(self._plugins, info, self._settings.model_copy(update={"memory_limit": None}))
