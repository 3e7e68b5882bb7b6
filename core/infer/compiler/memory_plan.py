"""The memory plan: tensors whose live ranges do not overlap share a buffer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

Key = TypeVar("Key")


@dataclass(frozen=True)
class LiveRange:
    """A tensor is needed from node `first` to node `last`, both included."""

    nbytes: int
    first: int
    last: int


def plan_memory(ranges: Mapping[Key, LiveRange]) -> tuple[list[int], dict[Key, int]]:
    """Return the size of each buffer, and each tensor's buffer.

    Live tensors never share a buffer at offsets, since some devices cannot read and write one in the same launch.
    """
    sizes: list[int] = []
    busy_until: list[int] = []
    buffer_of = dict.fromkeys(ranges, 0)
    for key, live in sorted(ranges.items(), key=lambda item: (item[1].first, -item[1].nbytes)):
        free = [buffer for buffer, last in enumerate(busy_until) if last < live.first]
        # Take the buffer that has to grow least, and of those the smallest.
        buffer = min(free, key=lambda b: (max(live.nbytes - sizes[b], 0), sizes[b]), default=len(sizes))
        if buffer == len(sizes):
            sizes.append(0)
            busy_until.append(0)
        sizes[buffer] = max(sizes[buffer], live.nbytes)
        busy_until[buffer] = live.last
        buffer_of[key] = buffer
    return sizes, buffer_of
