"""How much memory a context takes, and how much context the memory allows."""

from __future__ import annotations

import bisect
import logging

from infer.backend import DeviceInfo
from infer.buffers import OutOfMemory
from infer.engine.pages import most_pages
from infer.errors import format_bytes
from infer.graph.lowering import Lowered
from infer.settings import Settings

log = logging.getLogger("infer")

SPARE = 2**15
"""Bytes that the cache leaves for the step tables to grow into."""
_TABLES = 2 * SPARE


def kv_bytes(lowered: Lowered, context: int) -> int:
    """The KV cache of one sequence that fills the context."""
    return sum(_layer_bytes(lowered, context))


def needed_bytes(lowered: Lowered, context: int) -> int:
    """The most device memory that the model takes with one sequence."""
    layers = _layer_bytes(lowered, context)
    # While the cache grows, one layer's keys or values are held twice.
    return (
        lowered.fixed_bytes
        + _TABLES
        + sum(layers)
        + max([0, *layers, *(s.slot_bytes for s in lowered.states.values())])
    )


def choose_context(lowered: Lowered, own: int, settings: Settings, device: DeviceInfo, reserved: int = 0) -> int:
    """The user's, or else the model's own, or else what fits beside some `reserved` bytes."""
    # A processor reads weights that are not repacked straight from their file, so they may outgrow its memory.
    can_map = device.kind == "cpu"
    mapped = sum(matrix.nbytes for matrix in lowered.matrices.values()) if can_map and not settings.repack else 0

    def needed(context: int) -> int:
        return needed_bytes(lowered, context) - mapped + reserved

    context, limit = settings.context or own, settings.memory_limit or device.memory
    if context > own:
        log.warning("the model was made for a context of %d tokens, and may write nonsense beyond it.", own)
    if lowered.graph.needs_whole_sequence and context > lowered.body.max_rows:
        context, why = lowered.body.max_rows, "a text must fit in one step"
        if settings.context:
            raise OutOfMemory(f"{why}, and {device.name} holds {context} tokens in one. Use that context or less.")
        log.warning("the context is %d tokens, not the model's %d, because %s.", context, own, why)
    bound = bisect.bisect_right(
        range(1, context + 1), device.limits.binding, key=lambda n: max(_layer_bytes(lowered, n), default=0)
    )
    if bound < context:
        room = f"a buffer of {device.name} holds {format_bytes(device.limits.binding)}"
        if settings.context or not bound:
            advice = f"Use a context of {bound} or less" if bound else "Try --backend cpu"
            raise OutOfMemory(f"a layer's keys for {context} tokens are too large: {room}. {advice}.")
        if limit is None or needed(bound) <= limit:
            log.warning("the context is %d tokens, not the model's %d, because %s.", bound, own, room)
        context = bound
    if limit is None or needed(context) <= limit:
        return context

    fits = bisect.bisect_right(range(1, context), limit, key=needed)
    room = f"{'memory_limit is' if settings.memory_limit else 'the device has'} {format_bytes(limit)}"
    if not fits:
        in_place = ", or turn repack off to read the weights from their file" if can_map and settings.repack else ""
        raise OutOfMemory(
            f"the model needs {format_bytes(needed(1))}, and {room}. "
            f"Use a smaller model, format or prefill_chunk{in_place}."
        )
    if settings.context:
        raise OutOfMemory(
            f"a context of {context} tokens needs {format_bytes(needed(context))} with the model, and {room}. "
            f"Use a context of {fits} or less."
        )
    log.warning("the context is %d tokens, not the model's %d, because %s.", fits, own, room)
    return fits


def _layer_bytes(lowered: Lowered, context: int) -> list[int]:
    chunk, windows = lowered.body.max_rows, lowered.graph.windows
    return [most_pages(windows[cache.kind], context, chunk) * spec.page_bytes for cache, spec in lowered.pages.items()]
