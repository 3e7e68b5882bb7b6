"""Memory for weights that lies on the NUMA nodes whose threads read it.

Linux puts a page on the node of the thread that first writes it. Unlike `mbind`, that works in any container.
"""

from __future__ import annotations

import itertools
import mmap
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from infer.host import HUGE_PAGE, HostMemory
from infer_cpu.topology import ThreadPlacement, placement_here


def page_owners(sizes: Sequence[int], placement: ThreadPlacement) -> list[int]:
    """For each huge page of matrices that lie end to end, the index of the node that reads the most of it."""
    nbytes = np.zeros((-(-sum(sizes) // HUGE_PAGE), len(placement.nodes)), np.int64)
    for offset, size in zip(itertools.accumulate(sizes, initial=0), sizes, strict=False):
        for node, share in enumerate(placement.shares(size)):
            start = offset + share.start
            end = offset + share.stop
            for page in range(start // HUGE_PAGE, -(-end // HUGE_PAGE)):
                nbytes[page, node] += min(end, (page + 1) * HUGE_PAGE) - max(start, page * HUGE_PAGE)
    return [int(node) for node in nbytes.argmax(axis=1)]


def memory_on_nodes(sizes: Sequence[int], nbytes: int, threads: int) -> NDArray[np.uint8] | None:
    """`nbytes` of zeros that start with room for matrices of these sizes, or None if the threads span no nodes."""
    placement = placement_here(threads)
    if len(placement.nodes) == 1:
        return None
    memory = HostMemory.allocate(nbytes, huge_pages=True).array
    owners = page_owners(sizes, placement)

    def touch(node: int) -> None:
        with suppress(OSError):  # The pool's workers are refused as well, and it says so.
            os.sched_setaffinity(0, placement.nodes[node].cpus)
        for page, owner in enumerate(owners):
            if owner == node:
                memory[page * HUGE_PAGE : (page + 1) * HUGE_PAGE : mmap.PAGESIZE] = 0

    with ThreadPoolExecutor(len(placement.nodes)) as workers:
        list(workers.map(touch, range(len(placement.nodes))))
    return memory
