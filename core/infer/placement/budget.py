"""How much memory a device's part of a model takes, and how much context its memory allows."""

from __future__ import annotations

import bisect
from dataclasses import dataclass

from infer.backend import Device, KnowsFreeMemory
from infer.compiler.lowering import LoweredGraph
from infer.engine.pages import most_pages
from infer.errors import format_bytes
from infer.runtime.device_state import STEP_TABLE_RESERVE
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
        matrices = [matrix for weight, matrix in lowered.matrices.items() if weight not in lowered.staging_of]
        is_cpu = lowered.device.info.kind == "cpu"
        mapped = sum(matrix.nbytes for matrix in matrices if is_cpu and isinstance(matrix.layout, InPlace))
        constants = 4 * sum(constant.width for constant in lowered.constants)
        weights = sum(matrix.nbytes for matrix in matrices) - mapped + sum(lowered.staging_sizes) + constants
        caches = [*layer_bytes(lowered, context), *(slots.slot_bytes for slots in lowered.states.values())]
        table = 4 * (RECORD * lowered.body.max_rows + pages_for(context) * len(lowered.graph.windows))
        # A step table doubles when it grows. While a table or a cache grows, the old buffer exists too.
        growth = 2 * STEP_TABLE_RESERVE + 3 * table + max(caches, default=0)
        return cls(weights, sum(caches), sum(lowered.buffer_sizes) + growth, mapped)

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
    def on(cls, device: Device) -> MemoryBudget:
        info = device.info
        memory = info.memory
        free = device.free_memory() if info.kind == "gpu" and isinstance(device, KnowsFreeMemory) else None
        if free is not None:
            memory = free - min(max(_DRIVER_RESERVE, free // 32), free // 2)
        elif info.kind == "gpu" and memory:
            memory = memory * 7 // 8  # A desktop may have the rest.
        limit = device.pool.limit
        if limit and (memory is None or limit <= memory):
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
