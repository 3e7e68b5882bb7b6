"""Works out, before a model loads, how much it gets of the memory that it shares with other models."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

from infer.architecture import TiledImage
from infer.backend import DeviceInfo
from infer.buffers import OutOfMemory
from infer.checkpoints.lora_sources import open_adapter
from infer.compiler.lowering import LoweredGraph
from infer.errors import InferError
from infer.graph.draft_log import with_draft_logs
from infer.graph.multi_token import target_graph
from infer.model.loading import closing_files
from infer.model.lora.sharing import adapted_for_sharing, borrowing_from
from infer.model.speculation import draft_of, is_head
from infer.placement.budget import MemoryEstimate
from infer.placement.devices import open_device
from infer.placement.fitting import FitResult, ModelFitter
from infer.placement.one_device import compile_on
from infer.placement.sharing import common_limit, shared_cache, shared_context
from infer.plugins import Plugins
from infer.settings import Settings
from infer.tracing import Source, TracedModel, trace_tower

_TOKEN_SIDE = 32
_LONGEST_SIDE = 4096


@dataclass(frozen=True)
class Allowance:
    """One model's part of a device's memory."""

    device: str
    """The memory that it is taken from, as a key."""
    capacity: int
    """The bytes that all the models on the device may take together."""
    memory_limit: int
    """The setting to load the model with."""
    nbytes: int
    """What it takes of the capacity: its limit, and the weights that a CPU reads straight from their file."""
    context: int
    """The context that it has room for. It may get a longer one, out of the room for its tower or its adapters."""
    sequences: int


class SharedMemory:
    """Gives allowances out of one limit for each device. Several threads may call it."""

    def __init__(self, plugins: Plugins, limit: int | None) -> None:
        """Without a `limit`, a device's is what it has free when the first model asks."""
        self._plugins = plugins
        self._limit = limit
        self._capacities: dict[str, int] = {}
        self._lock = threading.Lock()

    def allowance(
        self, source: Source, traced: TracedModel, info: DeviceInfo, settings: Settings, adapters: Sequence[Source] = ()
    ) -> Allowance:
        """The allowance of a traced model, with room for `adapters` over it. It closes the model's files.

        A model that would not fit alone raises `OutOfMemory`. One that fits only with a part of it elsewhere, or
        without its drafter, gets all that there is.
        """
        with ExitStack() as held:
            held.callback(closing_files(traced.tensors))
            capacity = self._capacity(info, settings)
            limit = min(capacity, settings.memory_limit or capacity)
            settings = settings.model_copy(update={"memory_limit": limit})
            estimator = _Estimator(self._plugins, traced.found_at or source, traced, info, settings, held)
            allocated, mapped, context = estimator.need(adapters, capacity)
        memory_limit = min(allocated, limit)
        nbytes = min(memory_limit + mapped, capacity)
        return Allowance(_memory_of(info), capacity, memory_limit, nbytes, context, settings.sequences)

    def _capacity(self, info: DeviceInfo, settings: Settings) -> int:
        """It is measured once, before any model has taken some of it."""
        with self._lock:
            if _memory_of(info) not in self._capacities:
                settings = settings.model_copy(update={"memory_limit": self._limit})
                with closing(open_device(self._plugins, info, settings)) as device:
                    self._capacities[_memory_of(info)] = common_limit(device)
            return self._capacities[_memory_of(info)]


@dataclass(frozen=True)
class _Estimator:
    """Compiles a model, and all that will share its device, as if it had its whole `memory_limit` to itself."""

    plugins: Plugins
    source: Source
    traced: TracedModel
    info: DeviceInfo
    settings: Settings
    held: ExitStack
    """It closes the devices and the files that are opened here."""

    def need(self, adapters: Sequence[Source], capacity: int) -> tuple[int, int, int]:
        """The bytes that the model would allocate, those that it would read from its file, and its context."""
        settings = self.settings
        draft = draft_of(self.plugins, self.traced, settings, self.source)
        if draft:
            self.held.callback(closing_files(draft.tensors))
        drafting = self._with_drafting(self.traced, draft)
        try:
            parts, fit = self._fit(drafting, draft)
        except OutOfMemory:
            is_optional = draft is None or settings.speculate == "auto"
            _, fit = self._fit(self.traced, None if is_optional else draft)  # This raises, unless it fits with less.
            return capacity, 0, fit.context
        if fit.is_offloaded or settings.layer_split:
            return capacity, 0, fit.context
        lowered = parts[0]
        is_fixed = settings.context or lowered.graph.needs_whole_sequence
        context = fit.context if is_fixed else shared_context(lowered, fit.context, capacity)
        own = MemoryEstimate.of(lowered, context)
        cache = shared_cache(own.cache, settings.sequences, capacity)
        tower = self._tower(lowered)
        others = fit.draft_bytes + sum(self._adapter_bytes(each, lowered, draft, context) for each in adapters)
        # When memory is short, the tower's activations and the KV cache take turns.
        allocated = own.weights + own.scratch + tower.weights + max(cache, tower.cache + tower.scratch) + others
        return allocated, own.mapped + tower.mapped, context

    def _fit(self, traced: TracedModel, draft: TracedModel | None) -> tuple[list[LoweredGraph], FitResult]:
        fitter = ModelFitter(self.plugins, traced, self.info, self.settings, draft, as_if_free=True)
        return self.held.enter_context(closing(fitter)).choose()

    def _with_drafting(self, traced: TracedModel, draft: TracedModel | None) -> TracedModel:
        """The model with the outputs and the logs that its drafter needs."""
        graph = target_graph(traced.graph, draft.graph) if draft and is_head(draft) else traced.graph
        return replace(traced, graph=with_draft_logs(graph) if draft or self.settings.speculate == "ngram" else graph)

    def _adapter_bytes(self, source: Source, base: LoweredGraph, draft: TracedModel | None, context: int) -> int:
        adapter = open_adapter(source, self.plugins.formats.all)
        self.held.callback(closing_files(adapter.tensors))
        adapted = self._with_drafting(adapted_for_sharing(self.plugins, self.traced, adapter), draft)
        graph = borrowing_from(adapted.graph, base.partitioned.traced_graph)
        estimate = MemoryEstimate.of(compile_on(self.plugins, base.device, graph, base.settings, vetted=False), context)
        return estimate.weights + estimate.scratch

    def _tower(self, model: LoweredGraph) -> MemoryEstimate:
        """What the vision tower takes for the largest image. Without a tower or Pillow, the model takes no images."""
        vision = self.traced.architecture.vision
        if vision is None:
            return MemoryEstimate(0, 0, 0, 0)
        try:
            from PIL import Image

            tower = trace_tower(self.plugins, self.source, self.traced, vision, self.settings.mmproj)
        except (ImportError, InferError):
            return MemoryEstimate(0, 0, 0, 0)
        self.held.callback(closing_files(tower.tensors))
        most_tokens = self.settings.image_tokens
        side = min(_TOKEN_SIDE * math.isqrt(most_tokens), _LONGEST_SIDE)
        image = vision.prepare(Image.new("RGB", (side, side)), tower.config, most_tokens)
        patches = max(len(tile.patches) for tile in (image.tiles if isinstance(image, TiledImage) else [image]))
        settings = self.settings.model_copy(update={"prefill_chunk": patches})
        return MemoryEstimate.of(compile_on(self.plugins, model.device, tower.graph, settings, vetted=False), patches)


def _memory_of(info: DeviceInfo) -> str:
    """The backends that run on the processor all use the same memory."""
    return f"{info.backend}:{info.id}" if info.is_remote else "host"
