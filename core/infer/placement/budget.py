"""What a device's part of a model holds, how much memory that takes, and how much context its memory allows."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from infer.backend import Device, KnowsFreeMemory
from infer.compiler.lowering import LoweredGraph
from infer.engine.pages import most_pages
from infer.errors import format_bytes
from infer.ops import Embed, Experts
from infer.runtime.device_state import STEP_TABLE_RESERVE
from infer.runtime.multi_step import token_log_bytes
from infer.runtime.portion import Portion
from infer.step import RECORD
from infer.tensor import InPlace, pages_for

_DRIVER_RESERVE = 256 * 2**20


@dataclass(frozen=True)
class MemoryEstimate:
    """An estimate of the bytes that a device holds at most, for one sequence that fills the context."""

    weights: int
    cache: int
    """The KV pages and recurrent state."""
    scratch: int
    mapped: int
    """Weights that a CPU reads straight from their file. They are not in the total, and may outgrow memory."""

    @classmethod
    def of(cls, lowered: LoweredGraph, context: int) -> MemoryEstimate:
        own = (weight for weight in lowered.matrices if weight not in lowered.staging_of and not weight.borrowed)
        matrices = [lowered.matrices[weight] for weight in own]
        is_cpu = lowered.device.info.kind == "cpu"
        mapped = sum(matrix.nbytes for matrix in matrices if is_cpu and isinstance(matrix.layout, InPlace))
        constants = 4 * sum(constant.width for constant in lowered.constants)
        weights = sum(matrix.nbytes for matrix in matrices) - mapped + sum(lowered.staging_sizes) + constants
        caches = [*layer_bytes(lowered, context), *(slots.slot_bytes for slots in lowered.states.values())]
        table = 4 * (RECORD * lowered.body.max_rows + pages_for(context) * len(lowered.graph.windows))
        # A step table doubles when it grows. While a table or a cache grows, the old buffer exists too.
        growth = 2 * STEP_TABLE_RESERVE + 3 * table + max(caches, default=0)
        return cls(weights, sum(caches), sum(lowered.buffer_sizes) + token_log_bytes(lowered) + growth, mapped)

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.scratch

    def __str__(self) -> str:
        parts = {"weights": self.weights, "KV cache and state": self.cache, "scratch": self.scratch}
        return f"{format_bytes(self.total)} ({', '.join(f'{name} {format_bytes(n)}' for name, n in parts.items())})"


@dataclass(frozen=True)
class MemoryBudget:
    """The bytes that a model may use on a device, or None if they are unknown, with the reason for messages."""

    nbytes: int | None
    reason: str

    @classmethod
    def on(cls, device: Device, *, as_if_free: bool = False) -> MemoryBudget:
        """With `as_if_free`, a device that has a limit is taken to have that much free."""
        info = device.info
        memory = info.memory
        free = device.free_memory() if info.kind == "gpu" and isinstance(device, KnowsFreeMemory) else None
        if free is not None:
            memory = free - min(max(_DRIVER_RESERVE, free // 32), free // 2) + device.pool.held
        elif info.kind == "gpu" and memory:
            memory = memory * 7 // 8  # A desktop may have the rest.
        limit = device.pool.limit
        if limit and (as_if_free or memory is None or limit <= memory):
            return cls(limit, f"memory_limit is {format_bytes(limit)}")
        verb = "can spare" if info.kind == "gpu" and (free is not None or memory) else "has"
        return cls(memory, f"{info.name} {verb} {format_bytes(memory or 0)}")

    def holds(self, nbytes: int) -> bool:
        return self.nbytes is None or nbytes <= self.nbytes


def layer_bytes(lowered: LoweredGraph, context: int) -> list[int]:
    """The bytes of each layer's keys, and of its values, for a sequence that fills the context."""
    pages = [most_pages(window, context, lowered.body.max_rows) for window in lowered.graph.windows]
    return [pages[cache.kind] * spec.page_bytes for cache, spec in lowered.pages.items()]


def context_in_memory(lowered: LoweredGraph, wanted: int, budget: MemoryBudget, reserved: int) -> int:
    """The most tokens, up to those wanted, that fit beside some reserved bytes. It may be 0."""

    def is_too_long(context: int) -> bool:
        return not budget.holds(MemoryEstimate.of(lowered, context).total + reserved)

    return bisect.bisect_left(range(1, wanted), True, key=is_too_long) if is_too_long(wanted) else wanted


def context_in_buffers(lowered: LoweredGraph, wanted: int) -> int:
    """The most tokens, up to those wanted, whose keys fit in one of the device's buffers."""
    binding = lowered.device.info.limits.binding
    return bisect.bisect_right(range(1, wanted + 1), binding, key=lambda n: max(layer_bytes(lowered, n), default=0))


def describe_portion(lowered: LoweredGraph, context: int) -> Portion:
    info = lowered.device.info
    estimate = MemoryEstimate.of(lowered, context)
    holds = ", ".join(_contents(lowered))
    return Portion(info.backend, info.name, holds, estimate.weights, estimate.cache, estimate.scratch, info.is_remote)


def _contents(lowered: LoweredGraph) -> Iterator[str]:
    partitioned = lowered.partitioned
    placement = partitioned.placement
    own = {layer for layer, device in enumerate(placement.layer_devices) if device == lowered.number}
    if any(isinstance(node.op, Embed) for node in lowered.nodes):
        yield "the embeddings"
    for layers, manner in ((own - placement.streamed, ""), (own & placement.streamed, " streamed")):
        if layers - {placement.output_layer}:
            yield _layer_ranges(layers - {placement.output_layer}) + manner
        if placement.output_layer in layers:
            yield "the head" + manner
    expert_counts = {node: node.op.count for node in lowered.nodes if isinstance(node.op, Experts)}
    others = {partitioned.layer_of[node] for node in expert_counts} - own
    if others:
        yield f"the experts of {_layer_ranges(others)}"
    cached = [count for node, count in expert_counts.items() if partitioned.has_cached_experts(node)]
    if cached:
        yield f"a cache of {min(cached)} expert{'s' * (min(cached) > 1)} a layer"


def _layer_ranges(layers: Iterable[int]) -> str:
    ordered = sorted(layers)
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    listed = " and ".join(f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"layer{'s' * (len(ordered) > 1)} {listed}"
