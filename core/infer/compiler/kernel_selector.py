"""Chooses the kernels of one open device."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from infer.backend import Device
from infer.compiler.kernel_choice import KernelChoice, choose
from infer.compiler.lowering import LoweredGraph
from infer.compiler.partitioning import PartitionedGraph
from infer.compiler.tuning_cache import TuningCache
from infer.compiler.vetting import faulty_candidates
from infer.kernels import Candidate, Site


class KernelSelector:
    """Gives each site its best kernel on a device. It prefers what tuning has found, and avoids what proves faulty."""

    def __init__(self, device: Device, candidates: Iterable[Candidate]) -> None:
        self.device = device
        self._candidates = list(candidates)
        self._tuning_cache = TuningCache(device)
        self._chosen: dict[Site[Any], KernelChoice] = {}

    def lower(self, partitioned: PartitionedGraph, device_index: int) -> LoweredGraph:
        return LoweredGraph(partitioned, device_index, self._candidates, self._select)

    def drop_faulty_kernels(self, lowered: LoweredGraph) -> bool:
        """Vet the native kernels in use. If any is dropped this returns true, and the graph must be lowered again."""
        dropped = faulty_candidates(lowered.choices, self.device, self._candidates)
        if dropped:
            self._candidates = [candidate for candidate in self._candidates if candidate not in dropped]
            self._tuning_cache.disregard([candidate.name for candidate in dropped])
            self._chosen.clear()
        return bool(dropped)

    def _select(self, site: Site[Any]) -> KernelChoice:
        if site not in self._chosen:
            default = choose(site, self._candidates, self.device.info)
            self._chosen[site] = self._tuning_cache.prefer(self._candidates, site, default)
        return self._chosen[site]
