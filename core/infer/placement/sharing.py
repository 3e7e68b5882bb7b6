"""The rule by which models share one device: before it loads, each gets a fixed allowance as its `memory_limit`.

Its buffer pool holds it to that, however its KV cache grows. So the models stay inside a common limit if their
allowances do, and none needs to know of the others.
"""

from __future__ import annotations

import bisect

from infer.backend import Device
from infer.compiler.lowering import LoweredGraph
from infer.host import available_memory
from infer.placement.budget import MemoryBudget, MemoryEstimate
from infer.placement.fitting import USEFUL_CONTEXT

_MOST_CACHE = 1 / 4
"""A context that the user has not set is cut until its KV cache takes only this share of the common limit."""
_LEAST_CACHE = 1 / 16
"""A KV cache that one sequence would leave smaller than this share gets the rest for further sequences."""
_UNKNOWN_MEMORY = 2**33


def common_limit(device: Device) -> int:
    """The device's `memory_limit`, or else what it has free. One that does not say is taken to use the host's."""
    own = MemoryBudget.on(device).nbytes if device.pool.limit or device.info.is_remote else None
    return own or available_memory() or _UNKNOWN_MEMORY


def shared_context(lowered: LoweredGraph, longest: int, limit: int) -> int:
    """The context, up to the longest that would fit alone, of a model that leaves room for others."""
    contexts = range(1, longest + 1)
    affordable = bisect.bisect_right(contexts, limit * _MOST_CACHE, key=lambda n: MemoryEstimate.of(lowered, n).cache)
    return max(affordable, min(longest, USEFUL_CONTEXT))


def shared_cache(one_sequence: int, sequences: int, limit: int) -> int:
    """The bytes of a model's KV cache, from those of one sequence that fills the context."""
    return max(one_sequence, min(one_sequence * sequences, int(limit * _LEAST_CACHE)))
