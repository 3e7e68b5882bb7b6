"""How much memory a device's part of a model takes, and how much context its memory allows."""

from __future__ import annotations

import bisect
from dataclasses import dataclass

from infer.backend import Device, KnowsFreeMemory
from infer.compiler.lowering import Lowered
from infer.engine.pages import most_pages
from infer.errors import format_bytes
from infer.runtime.device_state import SPARE
from infer.step import RECORD
from infer.tensor import InPlace, pages_for

_FOR_THE_DRIVER = 256 * 2**20


@dataclass(frozen=True)
class Need:
    """The most bytes that one sequence makes a device hold."""

    weights: int
    cache: int
    """Its KV pages and recurrent state."""
    scratch: int
    mapped: int
    """Weights that a processor reads straight from their file. They are not in the total, and may outgrow memory."""

    @classmethod
    def of(cls, lowered: Lowered, context: int) -> Need:
        matrices = (matrix for weight, matrix in lowered.matrices.items() if weight not in lowered.slot_of)
        weights, mapped = sum(lowered.slot_sizes) + 4 * sum(constant.width for constant in lowered.constants), 0
        for matrix in matrices:
            if lowered.device.info.kind == "cpu" and isinstance(matrix.layout, InPlace):
                mapped += matrix.nbytes
            else:
                weights += matrix.nbytes
        held = [*layer_bytes(lowered, context), *(slots.slot_bytes for slots in lowered.states.values())]
        # A table doubles when it grows. While it or the cache does, the old one is held too.
        tables = 2 * SPARE + 3 * 4 * (RECORD * lowered.body.max_rows + pages_for(context) * len(lowered.graph.windows))
        return cls(weights, sum(held), sum(lowered.buffer_sizes) + tables + max(held, default=0), mapped)

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.scratch

    def __str__(self) -> str:
        parts = {"weights": self.weights, "KV cache and state": self.cache, "scratch": self.scratch}
        return f"{format_bytes(self.total)} ({', '.join(f'{name} {format_bytes(n)}' for name, n in parts.items())})"


@dataclass(frozen=True)
class MemoryBudget:
    nbytes: int | None
    """None, if it is not known."""
    reason: str

    @classmethod
    def on(cls, device: Device) -> MemoryBudget:
        info, limit = device.info, device.pool.limit
        memory, reason = info.memory, f"{info.name} has"
        free = device.free_memory() if info.kind == "gpu" and isinstance(device, KnowsFreeMemory) else None
        if free is not None:
            memory, reason = free - min(max(_FOR_THE_DRIVER, free // 32), free // 2), f"{info.name} can spare"
        elif info.kind == "gpu" and memory:
            memory, reason = memory * 7 // 8, f"{info.name} can spare"  # A desktop may have the rest.
        if limit and (memory is None or limit <= memory):
            memory, reason = limit, "memory_limit is"
        return cls(memory, f"{reason} {format_bytes(memory or 0)}")

    def holds(self, nbytes: int) -> bool:
        return self.nbytes is None or nbytes <= self.nbytes


def layer_bytes(lowered: Lowered, context: int) -> list[int]:
    """Each layer's keys, and its values, for a sequence that fills the context."""
    chunk, windows = lowered.body.max_rows, lowered.graph.windows
    return [most_pages(windows[cache.kind], context, chunk) * spec.page_bytes for cache, spec in lowered.pages.items()]


def context_in_memory(lowered: Lowered, wanted: int, room: MemoryBudget, reserved: int) -> int:
    """The most tokens, up to those wanted, that fit beside some reserved bytes. It may be 0."""

    def is_too_long(context: int) -> bool:
        return not room.holds(Need.of(lowered, context).total + reserved)

    return bisect.bisect_left(range(1, wanted), True, key=is_too_long) if is_too_long(wanted) else wanted


def context_in_buffers(lowered: Lowered, wanted: int) -> int:
    """The most tokens, up to those wanted, whose keys fit in one of the device's buffers."""
    binding = lowered.device.info.limits.binding
    return bisect.bisect_right(range(1, wanted + 1), binding, key=lambda n: max(layer_bytes(lowered, n), default=0))
