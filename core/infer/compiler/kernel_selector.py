"""An open device, with the kernels that may be used on it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from infer.backend import Device
from infer.compiler.choice import Choice, choose
from infer.compiler.lowering import Lowered
from infer.compiler.partitioning import PartitionedGraph
from infer.compiler.tuning_cache import TuningCache
from infer.compiler.vetting import faulty
from infer.graph.ir import Graph
from infer.kernels import Candidate, Site
from infer.settings import Settings


class KernelSelector:
    def __init__(self, device: Device, candidates: Iterable[Candidate]) -> None:
        self.device, self._candidates, self._tuning_cache = device, list(candidates), TuningCache(device)
        self._chosen: dict[Site[Any], Choice] = {}

    def lower(self, partitioned: PartitionedGraph, number: int) -> Lowered:
        return Lowered(partitioned, number, self._candidates, self._best)

    def whole(self, graph: Graph, settings: Settings, *, vetted: bool) -> Lowered:
        """All of a graph, on this device."""
        partitioned = PartitionedGraph(graph, {0: self.device}, settings)
        lowered = self.lower(partitioned, 0)
        while vetted and self.drops_kernels(lowered):
            lowered = self.lower(partitioned, 0)
        return lowered

    def drops_kernels(self, lowered: Lowered) -> bool:
        """Whether some of its native kernels prove faulty. They are then not chosen again."""
        if dropped := faulty(lowered.choices, self.device, self._candidates):
            self._candidates = [candidate for candidate in self._candidates if candidate not in dropped]
            self._tuning_cache.disregard([candidate.name for candidate in dropped])
            self._chosen.clear()
        return bool(dropped)

    def _best(self, site: Site[Any]) -> Choice:
        if site not in self._chosen:
            usual = choose(site, self._candidates, self.device.info)
            self._chosen[site] = self._tuning_cache.prefer(self._candidates, site, usual)
        return self._chosen[site]
