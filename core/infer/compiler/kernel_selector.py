"""Chooses the kernels of one open device."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from infer.backend import Device
from infer.compiler.kernel_choice import KernelChoice, choose
from infer.compiler.lowering import LoweredGraph
from infer.compiler.partitioning import PartitionedGraph
from infer.compiler.segment import Segment
from infer.compiler.tuning_cache import TuningCache
from infer.compiler.vetting import compile_error, faulty_candidates, uncompilable_candidates
from infer.kernels import Candidate, Site

if TYPE_CHECKING:
    from infer.compiler.plan_cache import PlanCache


class KernelSelector:
    """Gives each site its best kernel on a device. It prefers what tuning has found, and avoids what proves faulty."""

    def __init__(self, device: Device, candidates: Iterable[Candidate]) -> None:
        self.device = device
        self._candidates = list(candidates)
        self._tuning_cache = TuningCache(device)
        self._chosen: dict[Site[Any], KernelChoice] = {}
        self._faulty_merges: set[str] = set()
        self._plans: PlanCache | None = None

    def lower(self, partitioned: PartitionedGraph, device_index: int) -> LoweredGraph:
        # The CPU's native kernels are planned as quickly as they would be looked up.
        if self._plans is None and self.device.info.is_remote:
            from infer.compiler.plan_cache import PlanCache

            self._plans = PlanCache.of(self.device, partitioned.traced_graph, partitioned.settings)
        lowered = LoweredGraph(partitioned, device_index, self._candidates, self._select)
        if self._plans:
            self._plans.save()
        if self._faulty_merges:
            lowered.body = self._without_faulty_merges(lowered.body)
            lowered.head = self._without_faulty_merges(lowered.head)
        return lowered

    def drop_faulty_kernels(self, lowered: LoweredGraph) -> bool:
        """Drop the kernels in use that do not compile, are slower than plainer ones, or are wrong.

        If any is dropped this returns true, and the graph must be lowered again.
        """
        dropped = self._unfit_candidates(lowered)
        if dropped:
            self._candidates = [candidate for candidate in self._candidates if candidate not in dropped]
            self._tuning_cache.disregard([candidate.name for candidate in dropped])
            self._chosen.clear()
            return True
        if not (lowered.body.merged or lowered.head.merged):
            return False
        from infer.compiler.merged_vetting import faulty_merges

        merges = faulty_merges(lowered)
        self._faulty_merges |= merges
        return bool(merges)

    def _unfit_candidates(self, lowered: LoweredGraph) -> list[Candidate]:
        device = self.device
        # A GPU's kernels all compile at once, on several threads. Only after a failure is each tried alone.
        if device.info.is_remote and compile_error(device, lowered.launches):
            uncompilable = uncompilable_candidates(lowered.choices, device, self._candidates)
            if uncompilable:
                return uncompilable
        if device.info.kind == "gpu":
            from infer.compiler.feature_timing import slow_candidates  # It imports all of `infer.gpu`.

            slow = slow_candidates(lowered.choices, device, self._candidates)
            if slow:
                return slow
        return faulty_candidates(lowered.choices, device, self._candidates)

    def _without_faulty_merges(self, segment: Segment) -> Segment:
        identify = self.device.identify
        merged = {
            node: group for node, group in segment.merged.items() if identify(group.launches) not in self._faulty_merges
        }
        return replace(segment, merged=merged)

    def _select(self, site: Site[Any]) -> KernelChoice:
        if site not in self._chosen:
            default = choose(site, self._candidates, self.device.info, self._plans.plan if self._plans else None)
            self._chosen[site] = self._tuning_cache.prefer(self._candidates, site, default)
        return self._chosen[site]
