"""The memory plan: tensors whose live ranges do not overlap share a buffer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

Key = TypeVar("Key")


class LiveRange(NamedTuple):
    """A tensor is needed from node `first` to node `last`, both included."""

    nbytes: int
    first: int
    last: int


def plan_memory(ranges: Mapping[Key, LiveRange]) -> tuple[list[int], dict[Key, int]]:
    """Return the size of each buffer, and each tensor's buffer.

    Live tensors never share a buffer at offsets, since some devices cannot read and write one in the same launch.
    """
    sizes: list[int] = []
    busy: list[int] = []  # For each buffer, a bit for each node at which it holds a tensor.
    buffer_of = dict.fromkeys(ranges, 0)
    start = min((min(live.first, live.last) for live in ranges.values()), default=0)
    # The largest go first, so that a small tensor which lives long cannot keep them from sharing a buffer.
    for key, live in sorted(ranges.items(), key=lambda item: (-item[1].nbytes, item[1].first)):
        nodes = (2 << live.last - start) - (1 << min(live.first, live.last) - start)
        buffer = next((buffer for buffer, taken in enumerate(busy) if not taken & nodes), len(sizes))
        if buffer == len(sizes):
            sizes.append(live.nbytes)
            busy.append(0)
        busy[buffer] |= nodes
        buffer_of[key] = buffer
    return sizes, buffer_of
