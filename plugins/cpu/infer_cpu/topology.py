"""Where a pool's threads may run. The policy is pure: `infer.host` reads the machine.

A thread is never tied to one hardware thread, and a pool that leaves cores free never picks among equal ones. Two
models or two processes therefore cannot crowd onto the same cores while others are idle.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from infer.host import Core, allowed_cpus, physical_cores


@dataclass(frozen=True)
class NodeShare:
    """The neighbouring threads of a pool that run on one NUMA node."""

    threads: int
    cpus: frozenset[int]


@dataclass(frozen=True)
class ThreadPlacement:
    """Where each thread of a pool runs, and so which node reads which part of a matrix."""

    affinities: tuple[frozenset[int] | None, ...]
    """The hardware threads that each may use, or None if that is left to the system."""
    nodes: tuple[NodeShare, ...]
    """In the order of the threads. There is one if the system is left to choose the nodes."""

    def shares(self, count: int) -> list[range]:
        """Cut so many panels or bytes into a run for each node, in proportion to its threads."""
        ends = itertools.accumulate((node.threads for node in self.nodes), initial=0)
        cuts = [count * end // len(self.affinities) for end in ends]
        return [range(start, end) for start, end in itertools.pairwise(cuts)]


def place_threads(threads: int, cores: Sequence[Core], allowed: Collection[int]) -> ThreadPlacement:
    """`cores` are in the order of their nodes, and lack the efficiency cores that `allowed` may have."""
    usable = frozenset(cpu for core in cores for cpu in core.cpus)
    if threads > max(Counter(core.node for core in cores).values()):
        homes = Counter(cores[thread * len(cores) // threads].node for thread in range(threads))
        nodes = [NodeShare(count, _cpus_of(node, cores)) for node, count in homes.items()]
    else:
        nodes = [NodeShare(threads, usable)]  # The system can keep such a pool and its memory on one node.

    affinities: list[frozenset[int] | None]
    if threads == len(cores) and all(len(core.cpus) > 1 for core in cores):
        # No two workers then share a core, and whatever else runs finds a free hardware thread on each.
        affinities = [frozenset(core.cpus) for core in cores]
    elif len(nodes) > 1:
        affinities = [node.cpus for node in nodes for _ in range(node.threads)]
    elif threads <= len(cores) and len(usable) < len(allowed):
        affinities = [usable] * threads
    else:
        affinities = [None] * threads
    return ThreadPlacement(tuple(affinities), tuple(nodes))


def placement_here(threads: int) -> ThreadPlacement:
    return place_threads(threads, physical_cores(), allowed_cpus())


def _cpus_of(node: int, cores: Sequence[Core]) -> frozenset[int]:
    return frozenset(cpu for core in cores if core.node == node for cpu in core.cpus)
