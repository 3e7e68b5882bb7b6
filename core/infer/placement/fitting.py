"""Settles on a placement, a context and a prefill chunk that fit in the devices' memory, and loads the program."""

from __future__ import annotations

import itertools
import logging
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace

from infer.backend import DeviceInfo
from infer.buffers import OutOfMemory
from infer.checkpoints.mapped import unchanged
from infer.compiler.device_map import Placement
from infer.compiler.kernel_selector import KernelSelector
from infer.compiler.lowering import LoweredGraph
from infer.compiler.partitioning import PartitionedGraph
from infer.errors import InferError, format_bytes
from infer.formats import CodebookFormat
from infer.graph.ir import Graph, Weight, inputs_of
from infer.placement.budget import MemoryBudget, MemoryEstimate, context_in_buffers, context_in_memory, describe_portion
from infer.placement.devices import open_device
from infer.placement.one_device import graph_passes
from infer.placement.planner import LayerStats, plan
from infer.placement.request import (
    has_gpu,
    host_index,
    named_devices,
    placement_request,
    settings_on,
    unused_settings,
    with_fallbacks,
)
from infer.plugins import Plugins
from infer.runtime.portion import Portion
from infer.runtime.program import Program
from infer.settings import Settings, read_split
from infer.tracing import TracedModel

log = logging.getLogger("infer")

USEFUL_CONTEXT = 4096
"""Unless the user sets the context, it shrinks to this before any weights leave the device."""
_SHORT_CONTEXT = 512
"""Unless the user sets the prefill chunk, that shrinks before the context falls below this."""
_SMALLER_CHUNKS = (64, 16)
_USUAL_CHUNK = 256
"""A GPU's default chunk is larger, and falls to this without a message."""
_REPACKED_GROWTH = 1.25
"""A layout that is more than this many times the file's size is an expansion."""
_ACTIVATIONS_SHARE = 1 / 16
"""When memory cuts the context, a larger chunk's activations may take only this much, relative to the KV cache."""


@dataclass(frozen=True)
class FitResult:
    """The context that fits, what each device holds, and what the user should be told about it."""

    context: int
    portions: Sequence[Portion]
    short_because: str | None = None
    """Why the context is less than the model's own."""
    notes: Sequence[str] = ()
    is_offloaded: bool = False
    """Whether weights have had to leave the devices that were asked for."""
    has_smaller_chunk: bool = False
    """Whether the prefill chunk has had to fall below the usual one."""
    draft_bytes: int = 0
    """What is set aside for a draft model or a multi-token head."""

    def announce(self, own_context: int) -> None:
        for note in self.notes:
            log.warning("%s", note)
        if self.short_because:
            message = "the context is %d tokens, not the model's %d, because %s."
            log.warning(message, self.context, own_context, self.short_because)
        elif self.context > own_context:
            log.warning("the model was made for a context of %d tokens, and may write nonsense beyond it.", own_context)


class _DoesNotFit(OutOfMemory):
    """A device cannot hold its part. The message has no advice yet."""

    def __init__(self, problem: str, max_context: int, *, weights_fit: bool) -> None:
        super().__init__(problem)
        self.max_context = max_context
        self.weights_fit = weights_fit


class ModelFitter:
    """Fits a model to its devices, by compiling the placements that the planner proposes and estimating their memory.

    It opens a device when it first needs it, and closes those that it has not handed to a program.
    """

    def __init__(
        self,
        plugins: Plugins,
        traced: TracedModel,
        first: DeviceInfo,
        settings: Settings,
        draft: TracedModel | None = None,
        layers: range | None = None,
        *,
        as_if_free: bool = False,
    ) -> None:
        """It reserves memory on the first device for a `draft` model. A pipeline stage places only its `layers`.

        With `as_if_free`, all of `memory_limit` counts, even if other models hold some of the device at present.
        """
        self._as_if_free = as_if_free
        self._plugins = plugins
        self._traced = traced
        self._first = first
        self._settings = settings
        self._draft = draft
        self._draft_bytes = 0
        self._notes: list[str] = []
        self._stats = LayerStats.of(traced.graph)
        self._layers = layers or range(len(self._stats.sizes))
        self._wanted_context = settings.context or traced.config.context
        self._is_one_step = traced.graph.needs_whole_sequence
        """Whether a text must fit in one step, so that the chunk is the context."""
        self._image_rows = min(traced.image_rows, self._wanted_context)
        """The rows that a step should hold for an image, even if the chunk is smaller."""
        self._named = self._devices = named_devices(plugins, first, settings)
        self._selectors: dict[int, KernelSelector] = {}
        self._budgets: dict[int, MemoryBudget] = {}
        self._partitioned: PartitionedGraph | None = None
        self._lowered: dict[int, LoweredGraph] = {}

    def total_memory(self) -> int:
        """The bytes that the named devices have for the model."""
        return sum(self._memory(index) for index in range(len(self._named)) if index != host_index(self._named))

    def start(
        self, announce: Callable[[FitResult], None] | None = None, layers: range | None = None
    ) -> tuple[Program, FitResult]:
        """Choose a placement, vet its kernels and load it. `announce` is called before any weights are read."""
        self._layers = layers or self._layers
        parts, fit = self.choose()
        while [part for part in parts if self._selectors[part.number].drop_faulty_kernels(part)]:
            self._partitioned = None
            parts, fit = self.choose()
        if announce:
            announce(fit)
        with ExitStack() as undo:
            with unchanged(self._traced.tensors):
                for part in parts:
                    del self._selectors[part.number]  # The program closes this device from now on.
                program = undo.enter_context(closing(Program(parts)))
            undo.pop_all()
        return program, fit

    def choose(self) -> tuple[list[LoweredGraph], FitResult]:
        """Choose a placement and compile each device's part of it. No weights are read."""
        try:
            return self._fit_with_images_if_possible()
        except _DoesNotFit as failure:
            raise OutOfMemory(f"{failure}. {self._advice(failure)}.") from None

    def close(self) -> None:
        with ExitStack() as cleanup:
            while self._selectors:
                cleanup.callback(self._selectors.popitem()[1].device.close)

    def _fit_with_images_if_possible(self) -> tuple[list[LoweredGraph], FitResult]:
        """If there is no memory for a step with a whole image, the model still takes text."""
        if self._image_rows > self._chunks()[0]:
            with suppress(_DoesNotFit):
                return self._fit_sparing_memory()
            self._image_rows = 0
        return self._fit_sparing_memory()

    def _fit_sparing_memory(self) -> tuple[list[LoweredGraph], FitResult]:
        """Unless the user asked for them, expanded codebooks go before a useful context or the usual chunk does."""
        try:
            parts, fit = self._fit()
            is_short = fit.context < min(self._wanted_context, USEFUL_CONTEXT) or fit.has_smaller_chunk
            if not is_short or not self._expands_unasked():
                return parts, fit
        except _DoesNotFit:
            if not self._expands_unasked():
                raise
        self.close()
        self._partitioned = None
        self._settings = self._settings.model_copy(update={"expand_codebooks": "off"})
        self._notes.append("expand_codebooks is off, because memory is short. Decode is slower.")
        return self._fit()

    def _expands_unasked(self) -> bool:
        """Whether an open device, by its own choice, makes a codebook format larger than repacking alone does."""
        if self._settings.expand_codebooks != "auto":
            return False
        weights = inputs_of(self._traced.graph.nodes, Weight)
        formats = {weight.stored.format for weight in weights if isinstance(weight.stored.format, CodebookFormat)}
        devices = [selector.device for selector in self._selectors.values()]
        for format, device in itertools.product(formats, devices):
            shape = 256, format.weights
            if device.layout(format, multiplied=True).nbytes(*shape) > _REPACKED_GROWTH * format.size_of(shape):
                return True
        return False

    def _fit(self) -> tuple[list[LoweredGraph], FitResult]:
        """Keep a GPU's large default chunk only if it moves no weights, and costs next to none of the context."""
        chunk = self._settings.prefill_chunk
        while chunk > self._chunks()[0]:
            try:
                parts, fit = self._fit_with_chunk(chunk)
            except _DoesNotFit:
                break
            if fit.is_offloaded:
                break
            if fit.context == self._wanted_context:
                return parts, fit
            # Activations grow with the chunk, so the size that is affordable is known without compiling each.
            pairs = zip((part for part in parts if part.partitions), fit.portions, strict=True)
            share = max(sum(part.buffer_sizes) / max(portion.cache_bytes, 1) for part, portion in pairs)
            if share <= _ACTIVATIONS_SHARE:
                return parts, fit
            chunk >>= math.ceil(math.log2(share / _ACTIVATIONS_SHARE))
        return self._fit_from_usual_chunk()

    def _fit_from_usual_chunk(self) -> tuple[list[LoweredGraph], FitResult]:
        """Try smaller prefill chunks until the context is long enough, and take the one with the longest context."""
        found: list[tuple[list[LoweredGraph], FitResult]] = []
        chunks = self._chunks()
        for chunk in chunks:
            try:
                parts, fit = self._fit_with_chunk(chunk)
            except _DoesNotFit as failure:
                if not found and (chunk == chunks[-1] or not failure.weights_fit):
                    raise
                continue
            found.append((parts, fit))
            if fit.context >= min(self._wanted_context, chunk if self._is_one_step else _SHORT_CONTEXT):
                break
        return max(found, key=lambda each: each[1].context)

    def _chunks(self) -> list[int]:
        chunk = self._settings.prefill_chunk
        if self._is_one_step:
            return [chunk] if self._settings.context else [chunk, *_powers_of_two_below(chunk)]
        if "prefill_chunk" in self._settings.model_fields_set:
            return [chunk]
        return [min(chunk, _USUAL_CHUNK), *(n for n in _SMALLER_CHUNKS if n < chunk)]

    def _fit_with_chunk(self, chunk: int) -> tuple[list[LoweredGraph], FitResult]:
        step_rows = chunk if chunk < self._chunks()[0] else max(chunk, self._image_rows)
        settings = self._settings.model_copy(update={"prefill_chunk": step_rows})
        min_context = settings.context or min(self._wanted_context, chunk if self._is_one_step else USEFUL_CONTEXT)
        if self._draft:
            from infer.engine.draft_head import MOST_STREAMS

            rows = MOST_STREAMS if self._draft.graph.hidden else chunk  # A multi-token head has one for each stream.
            draft = self._partition(self._draft.graph, settings.model_copy(update={"prefill_chunk": rows}))
            self._draft_bytes = MemoryEstimate.of(self._selector(0).lower(draft, 0), 1).total

        def fits(placement: Placement, index: int) -> bool:
            estimate = MemoryEstimate.of(self._lower(placement, index, settings), min_context)
            return self._budgets[index].holds(estimate.total + self._reserved(index))

        def plan_on(devices: Sequence[DeviceInfo], settings: Settings) -> Placement:
            self._devices = list(devices)
            request = placement_request(self._stats, self._layers, devices, self._memory, settings)
            return plan(self._stats, request, fits)

        # Other devices are not even looked for while the named ones will do.
        placement = as_asked = plan_on(self._named, settings.model_copy(update={"offload": "off"}))
        overfull = next((index for index in as_asked.devices if not fits(as_asked, index)), None)
        if settings.cpu_experts or overfull is not None:
            placement = plan_on(with_fallbacks(self._plugins, self._named, settings), settings)

        parts = [self._lower(placement, index, settings) for index in placement.devices]
        context, reason = min(map(self._context, parts), key=lambda found: found[0])
        portions = [describe_portion(part, context) for part in parts if part.partitions]
        notes = [*self._notes, *unused_settings(self._stats, self._named, settings)]
        if placement != as_asked or len(portions) > 1:
            is_forced = placement != as_asked and not (settings.cpu_experts and placement.host_experts)
            why = f"{self._budgets[overfull].reason}, so " if is_forced and overfull is not None else ""
            notes.append(f"{why}{'; '.join(map(str, portions))}.")
        has_smaller_chunk = chunk < self._chunks()[0] and not self._is_one_step
        if has_smaller_chunk:
            notes.append(f"prefill_chunk is {chunk}, because memory is short. Prompts are read more slowly.")
        is_offloaded = overfull is not None and placement != as_asked
        return parts, FitResult(context, portions, reason, notes, is_offloaded, has_smaller_chunk, self._draft_bytes)

    def _context(self, lowered: LoweredGraph) -> tuple[int, str | None]:
        """The longest context that a device allows, and why it is no longer. One that the user set is never cut."""
        context, reason = self._context_within_limits(lowered)
        user_context = self._settings.context
        budget = self._budgets[lowered.number]
        reserved = self._reserved(lowered.number)
        in_memory = context_in_memory(lowered, context, budget, reserved)
        if in_memory == context:
            return context, reason
        if in_memory and not user_context:
            return in_memory, budget.reason
        estimate = MemoryEstimate.of(lowered, user_context or 1)
        subject = f"with a context of {user_context} tokens, the model" if user_context else "the model"
        is_shared = len(lowered.partitions) < len(lowered.partitioned.partitions)
        part = f" for {describe_portion(lowered, 1).holds} alone" if is_shared else ""
        draft = f", its draft needs {format_bytes(reserved)}" if reserved else ""
        problem = f"{subject} needs {estimate}{part}{draft}, and {budget.reason}"
        weights_fit = budget.holds(estimate.weights + reserved)
        raise _DoesNotFit(problem, self._max_context(lowered.partitioned), weights_fit=weights_fit)

    def _context_within_limits(self, lowered: LoweredGraph) -> tuple[int, str | None]:
        """The longest context that the size of a step and of a single buffer allow, and why it is no longer."""
        name = lowered.device.info.name
        binding = lowered.device.info.limits.binding
        buffer_limit = f"a buffer of {name} holds {format_bytes(binding)}"
        context = self._wanted_context
        reason = None
        if self._is_one_step and context > lowered.body.max_rows:
            context = lowered.body.max_rows
            reason = "a text must fit in one step"
            if context == lowered.settings.prefill_chunk < self._settings.prefill_chunk:
                reason += " and memory is short"
            if self._settings.context:
                raise OutOfMemory(f"{reason}, and {name} holds {context} tokens in one. Use that context or less.")
        state = max((slots.slot_bytes for slots in lowered.states.values()), default=0)
        if state > binding:
            raise OutOfMemory(f"a layer's state takes {format_bytes(state)}, and {buffer_limit}. Try --backend cpu.")
        in_buffers = context_in_buffers(lowered, context)
        if in_buffers == context:
            return context, reason
        if self._settings.context or not in_buffers:
            advice = f"Use a context of {in_buffers} or less" if in_buffers else "Try --backend cpu"
            raise OutOfMemory(f"a layer's keys for {context} tokens are too large: {buffer_limit}. {advice}.")
        return in_buffers, buffer_limit

    def _max_context(self, partitioned: PartitionedGraph) -> int:
        parts = ((i, self._lower(partitioned.placement, i, partitioned.settings)) for i in partitioned.devices)
        return min(context_in_memory(p, self._wanted_context, self._budgets[i], self._reserved(i)) for i, p in parts)

    def _advice(self, failure: _DoesNotFit) -> str:
        """A change of settings with which the model has been checked to fit, if there is one."""
        if failure.max_context and not self._is_one_step:
            return f"Use a context of {failure.max_context} or less"
        for advice, change in self._remedies(failure):
            if any(getattr(self._settings, name) != value for name, value in change.items()):
                settings = self._settings.model_copy(update=change)
                draft = None if "speculate" in change else self._draft
                text_only = replace(self._traced, image_rows=0)
                other = ModelFitter(
                    self._plugins, text_only, self._first, settings, draft, self._layers, as_if_free=self._as_if_free
                )
                with closing(other), suppress(InferError):
                    other._fit()
                    return advice
        if not has_gpu(self._named):
            return "Use a smaller model or format"
        return f"Use --backend cpu{' without memory_limit' * bool(self._settings.memory_limit)}, or a smaller model"

    def _remedies(self, failure: _DoesNotFit) -> Iterator[tuple[str, dict[str, object]]]:
        settings = self._settings
        if self._is_one_step and settings.context and failure.weights_fit:
            for context in _powers_of_two_below(settings.context):
                yield f"Use a context of {context} or less", {"context": context, "prefill_chunk": context}
        if has_gpu(self._named):
            if settings.layer_split and any(share.layers for share in read_split(settings.layer_split)):
                devices = re.sub(r"=[^,]*", "", settings.layer_split)
                yield f"Set layer_split to {devices}, without counts", {"layer_split": devices}
            yield "Leave out expert_cache", {"expert_cache": None}
            yield "Set offload to cpu, to run the rest there", {"offload": "cpu"}
            yield "Set offload to stream, to upload weights as they are needed", {"offload": "stream"}
        if self._draft:
            yield "Turn speculate off", {"speculate": "off"}
        yield "Turn repack off, to read the weights from their file", {"repack": False}
        if failure.weights_fit and not self._is_one_step:
            yield "Set prefill_chunk to 1", {"prefill_chunk": 1}

    def _lower(self, placement: Placement, index: int, settings: Settings) -> LoweredGraph:
        """Only the latest placement is cached, which is enough for a model that fits at the first try."""
        if not self._partitioned or (self._partitioned.placement, self._partitioned.settings) != (placement, settings):
            self._partitioned = self._partition(self._traced.graph, settings, placement)
            self._lowered = {}
        if index not in self._lowered:
            self._lowered[index] = self._selector(index).lower(self._partitioned, index)
        return self._lowered[index]

    def _partition(self, graph: Graph, settings: Settings, placement: Placement | None = None) -> PartitionedGraph:
        devices = {index: self._selector(index).device for index in (placement.devices if placement else [0])}
        return PartitionedGraph(graph, devices, settings, placement, graph_passes(self._plugins, settings))

    def _selector(self, index: int) -> KernelSelector:
        """Open a device on first use, and measure its memory."""
        if index not in self._selectors:
            settings = settings_on(self._devices, index, self._settings)
            with ExitStack() as undo:
                device = undo.enter_context(closing(open_device(self._plugins, self._devices[index], settings)))
                self._budgets[index] = MemoryBudget.on(device, as_if_free=self._as_if_free)
                self._selectors[index] = KernelSelector(device, self._plugins.kernels(device.info))
                undo.pop_all()
        return self._selectors[index]

    def _memory(self, index: int) -> int:
        """A device's bytes, for sharing out layers. Devices that do not report them count as equals."""
        self._selector(index)
        return self._budgets[index].nbytes or 2**33

    def _reserved(self, index: int) -> int:
        return self._draft_bytes if index == 0 else 0


def _powers_of_two_below(tokens: int) -> list[int]:
    """They descend as far as the smallest chunk."""
    return [1 << bits for bits in reversed(range(tokens.bit_length())) if _SMALLER_CHUNKS[-1] <= 1 << bits < tokens]
