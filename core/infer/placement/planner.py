"""Chooses a placement. This is policy only: it has no device, and asks a function whether a placement fits on one."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from infer.compiler.device_map import AWAY, Placement, cuts_of, tiers_of
from infer.graph.ir import Graph, Weight, inputs_of
from infer.ops import Embed, Experts

Fits = Callable[[Placement, int], bool]


@dataclass(frozen=True)
class Tiers:
    """What the planner knows of a model."""

    sizes: Sequence[int]
    """Bytes of the matrices that each tier multiplies by."""
    cuts: Sequence[int]
    mixtures: frozenset[int] = frozenset()
    """Those with experts."""
    experts: int = 0
    chosen: int = 0

    @classmethod
    def of(cls, graph: Graph) -> Tiers:
        tiers = tiers_of(graph)
        sizes, mixtures, experts, chosen = [0] * (1 + max(tiers)), set(), 0, 0
        for node, tier in zip(graph.nodes, tiers, strict=True):
            if not isinstance(node.op, Embed):
                sizes[tier] += sum(weight.stored.nbytes for weight in inputs_of([node], Weight))
            if isinstance(node.op, Experts):
                mixtures.add(tier)
                experts, chosen = max(experts, node.op.count), max(chosen, node.inputs[1].width // 2)
        return cls(sizes, cuts_of(graph), frozenset(mixtures), experts, chosen)

    def apportion(self, span: range, rooms: Sequence[int]) -> list[int]:
        """A count of tiers for each room, with bytes in proportion. None is empty while there are cuts enough."""
        below = list(itertools.accumulate(self.sizes, initial=0))
        ends, total = [span.start], below[span.stop] - below[span.start]
        for done, room in enumerate(itertools.accumulate(rooms[:-1]), 1):
            left = [cut for cut in self.cuts if ends[-1] < cut < span.stop]
            target = below[span.start] + total * room / max(sum(rooms), 1)
            allowed = left[: max(len(left) - (len(rooms) - 1 - done), 1)]
            ends.append(min(allowed, key=lambda cut: abs(below[cut] - target), default=span.stop))
        return [end - start for start, end in itertools.pairwise([*ends, span.stop])]


@dataclass(frozen=True)
class PlacementRequest:
    span: range
    """The tiers that this process runs."""
    shares: Sequence[tuple[int, int]]
    """Devices in order, each with its count of tiers to begin with."""
    by_hand: bool = False
    """Whether those counts must stay."""
    host: int | None = None
    offload: Literal["cpu", "stream", "off"] = "off"
    cpu_experts: bool = False
    expert_cache: int | None = None


def plan(tiers: Tiers, wish: PlacementRequest, fits: Fits) -> Placement:
    """The fastest that fits, or else the one that asks the least of the devices."""
    planner = _Planner(tiers, wish, fits)
    for placement in planner.ladder():
        if planner.fits(placement, placement.devices):
            break
    return placement


class _Planner:
    def __init__(self, tiers: Tiers, wish: PlacementRequest, fits: Fits) -> None:
        self._tiers, self._wish, self._fits = tiers, wish, fits
        self._mixtures = tiers.mixtures.intersection(wish.span)
        self._devices = [device for device, _ in wish.shares if device != wish.host]

    def ladder(self) -> Iterator[Placement]:
        wish = self._wish
        dealt = [device for device, count in wish.shares for _ in range(count)]
        placement = Placement(
            (*[AWAY] * wish.span.start, *dealt, *[AWAY] * (len(self._tiers.sizes) - wish.span.stop)),
            host=wish.host if wish.cpu_experts or wish.host in dealt else None,
            host_experts=self._mixtures if wish.cpu_experts else frozenset(),
            cached_experts=wish.expert_cache,
        )
        yield from self._arrangements(placement)
        if wish.offload == "off":
            return
        yield from self._arrangements(placement := replace(placement, host=wish.host))
        has_free_experts = self._mixtures and not (wish.cpu_experts or wish.expert_cache)
        if wish.offload == "stream":
            if has_free_experts:
                counts = range(min(self._tiers.chosen, self._tiers.experts), self._tiers.experts + 1)
                yield (placement := self._best([replace(placement, cached_experts=n) for n in counts], self._devices))
                yield self._streamed(placement)
                placement = replace(placement, cached_experts=1)
            yield self._streamed(placement)
        elif wish.host is not None:
            # A token reads few of its experts, so they lose the least by being on the slower device.
            if has_free_experts:
                placement = replace(placement, host_experts=self._mixtures)
                yield from map(self._with_experts_back, self._arrangements(placement))
            if not wish.by_hand:
                yield self._filled(placement, [*self._devices, wish.host])

    def fits(self, placement: Placement, devices: Sequence[int]) -> bool:
        return all(self._fits(placement, device) for device in devices if device in placement.devices)

    def _arrangements(self, placement: Placement) -> Iterator[Placement]:
        yield placement
        if len(self._devices) > 1 and not self._wish.by_hand:
            yield self._filled(placement, self._devices)

    def _filled(self, placement: Placement, devices: Sequence[int]) -> Placement:
        """Each device but the last takes all the tiers that it can. The first takes some in any case."""
        span, start = self._wish.span, self._wish.span.start
        for device in devices[:-1]:
            before, after = placement.tiers[:start], placement.tiers[span.stop :]
            options = [
                replace(
                    placement, tiers=(*before, *[device] * (end - start), *[devices[-1]] * (span.stop - end), *after)
                )
                for end in self._tiers.cuts
                if max(start, span.start + 1) <= end <= span.stop
            ]
            placement = self._best(options, [device])
            start += placement.tiers[start:].count(device)
        return placement

    def _with_experts_back(self, placement: Placement) -> Placement:
        for device in self._devices:
            own = sorted(tier for tier in placement.host_experts if placement.tiers[tier] == device)
            left = (placement.host_experts.difference(own[:count]) for count in range(len(own) + 1))
            placement = self._best([replace(placement, host_experts=each) for each in left], [device])
        return placement

    def _streamed(self, placement: Placement) -> Placement:
        for device in self._devices:
            own = [tier for tier in self._wish.span if placement.tiers[tier] == device]
            streamed = (placement.streamed.union(own[kept:]) for kept in range(len(own) + 1))
            placement = self._best([replace(placement, streamed=each) for each in streamed], [device])
        return placement

    def _best(self, options: Sequence[Placement], devices: Sequence[int]) -> Placement:
        """They rise in what they ask of the devices. This is the last that fits, or else the first."""
        low, high = 0, len(options) - 1
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self.fits(options[middle], devices) else (low, middle - 1)
        return options[low]
