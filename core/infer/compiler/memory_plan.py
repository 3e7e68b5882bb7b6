"""The memory plan: tensors whose lives do not overlap share a buffer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Life:
    """A tensor is needed from node `first` to node `last`, both included."""

    nbytes: int
    first: int
    last: int


@dataclass(frozen=True)
class MemoryPlan:
    sizes: list[int]
    """Bytes in each buffer."""
    buffer_of: list[int]
    """Each life's buffer. Tensors get whole buffers, as some devices cannot read and write one in the same launch."""


def plan_memory(lives: Sequence[Life]) -> MemoryPlan:
    sizes: list[int] = []
    busy_until: list[int] = []
    buffer_of = [0] * len(lives)
    for index, life in sorted(enumerate(lives), key=lambda item: (item[1].first, -item[1].nbytes)):
        free = [buffer for buffer, last in enumerate(busy_until) if last < life.first]
        # The one that has to grow least, and of those the smallest.
        buffer = min(free, key=lambda b: (max(life.nbytes - sizes[b], 0), sizes[b]), default=len(sizes))
        if buffer == len(sizes):
            sizes.append(0)
            busy_until.append(0)
        sizes[buffer], busy_until[buffer], buffer_of[index] = max(sizes[buffer], life.nbytes), life.last, buffer
    return MemoryPlan(sizes, buffer_of)
