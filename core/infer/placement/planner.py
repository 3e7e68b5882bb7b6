"""Chooses a placement. This is policy only: it has no device, and asks a function whether a placement fits on one."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from infer.compiler.device_map import OTHER_PROCESS, Placement, layer_indices, split_points
from infer.graph.ir import Graph, Weight, inputs_of
from infer.ops import Embed, Experts

Fits = Callable[[Placement, int], bool]


@dataclass(frozen=True)
class LayerStats:
    """What the planner knows of a model's layers, of which the output layer is the last."""

    sizes: Sequence[int]
    """The bytes of the matrices that each layer multiplies by."""
    split_points: Sequence[int]
    moe_layers: frozenset[int] = frozenset()
    experts: int = 0
    experts_per_token: int = 0

    @classmethod
    def of(cls, graph: Graph) -> LayerStats:
        layer_of = dict(zip(graph.nodes, layer_indices(graph), strict=True))
        sizes = [0] * (1 + max(layer_of.values()))
        for node, layer in layer_of.items():
            if not isinstance(node.op, Embed):
                sizes[layer] += sum(weight.stored.nbytes for weight in inputs_of([node], Weight))
        counts = {node: node.op.count for node in graph.nodes if isinstance(node.op, Experts)}
        moe_layers = frozenset(layer_of[node] for node in counts)
        per_token = max((node.inputs.routing.width // 2 for node in counts), default=0)
        return cls(sizes, split_points(graph), moe_layers, max(counts.values(), default=0), per_token)

    def apportion(self, layers: range, memories: Sequence[int]) -> list[int]:
        """A layer count for each device, in proportion to its memory. None gets 0 while split points remain."""
        bytes_before = list(itertools.accumulate(self.sizes, initial=0))
        total = bytes_before[layers.stop] - bytes_before[layers.start]
        ends = [layers.start]
        for placed, memory in enumerate(itertools.accumulate(memories[:-1]), 1):
            remaining = [point for point in self.split_points if ends[-1] < point < layers.stop]
            target = bytes_before[layers.start] + total * memory / max(sum(memories), 1)
            allowed = remaining[: max(len(remaining) - (len(memories) - 1 - placed), 1)]
            ends.append(min(allowed, key=lambda point: abs(bytes_before[point] - target), default=layers.stop))
        return [end - start for start, end in itertools.pairwise([*ends, layers.stop])]


@dataclass(frozen=True)
class PlacementRequest:
    """The layers that this process must place, the devices for them, and what the settings allow."""

    layers: range
    shares: Sequence[tuple[int, int]]
    """The devices in order, each with the count of layers that it starts with."""
    has_fixed_counts: bool = False
    host: int | None = None
    offload: Literal["cpu", "stream", "off"] = "off"
    cpu_experts: bool = False
    expert_cache: int | None = None


def plan(stats: LayerStats, request: PlacementRequest, fits: Fits) -> Placement:
    """The fastest placement that fits, or else the one that asks the least of the devices."""
    planner = _Planner(stats, request, fits)
    for placement in planner.fastest_first():
        if planner.fits(placement, placement.devices):
            break
    return placement


class _Planner:
    """Lists the placements that a request allows."""

    def __init__(self, stats: LayerStats, request: PlacementRequest, fits: Fits) -> None:
        self._stats = stats
        self._request = request
        self._fits = fits
        self._moe_layers = stats.moe_layers.intersection(request.layers)
        self._devices = [device for device, _ in request.shares if device != request.host]

    def fastest_first(self) -> Iterator[Placement]:
        request = self._request
        stats = self._stats
        local = [device for device, count in request.shares for _ in range(count)]
        after = len(stats.sizes) - request.layers.stop
        placement = Placement(
            (*[OTHER_PROCESS] * request.layers.start, *local, *[OTHER_PROCESS] * after),
            host=request.host if request.cpu_experts or request.host in local else None,
            host_experts=self._moe_layers if request.cpu_experts else frozenset(),
            cached_experts=request.expert_cache,
        )
        yield from self._layer_splits(placement)
        if request.offload == "off":
            return
        placement = replace(placement, host=request.host)  # The embedding table moves to the CPU.
        yield from self._layer_splits(placement)
        may_move_experts = self._moe_layers and not (request.cpu_experts or request.expert_cache)
        if request.offload == "stream":
            if may_move_experts:
                counts = range(min(stats.experts_per_token, stats.experts), stats.experts + 1)
                placement = self._last_that_fits([replace(placement, cached_experts=n) for n in counts], self._devices)
                yield placement
                yield self._with_streaming(placement)
                placement = replace(placement, cached_experts=1)
            yield self._with_streaming(placement)
        elif request.host is not None:
            # A token reads few of its experts, so they lose the least by being on the slower device.
            if may_move_experts:
                placement = replace(placement, host_experts=self._moe_layers)
                yield from map(self._with_experts_back, self._layer_splits(placement))
            if not request.has_fixed_counts:
                yield self._filled_in_order(placement, [*self._devices, request.host])

    def fits(self, placement: Placement, devices: Sequence[int]) -> bool:
        return all(self._fits(placement, device) for device in devices if device in placement.devices)

    def _layer_splits(self, placement: Placement) -> Iterator[Placement]:
        yield placement
        if len(self._devices) > 1 and not self._request.has_fixed_counts:
            yield self._filled_in_order(placement, self._devices)

    def _filled_in_order(self, placement: Placement, devices: Sequence[int]) -> Placement:
        """Each device but the last takes all the layers that it can. The first takes some in any case."""
        layers = self._request.layers
        start = layers.start
        for device in devices[:-1]:
            options = []
            for end in self._stats.split_points:
                if max(start, layers.start + 1) <= end <= layers.stop:
                    owners = list(placement.layer_devices)
                    owners[start : layers.stop] = [device] * (end - start) + [devices[-1]] * (layers.stop - end)
                    options.append(replace(placement, layer_devices=tuple(owners)))
            placement = self._last_that_fits(options, [device])
            start += placement.layer_devices[start:].count(device)
        return placement

    def _with_experts_back(self, placement: Placement) -> Placement:
        """Each device takes the experts of as many of its layers back from the CPU as it can."""
        for device in self._devices:
            own = sorted(layer for layer in placement.host_experts if placement.layer_devices[layer] == device)
            on_host = (placement.host_experts.difference(own[:count]) for count in range(len(own) + 1))
            placement = self._last_that_fits([replace(placement, host_experts=each) for each in on_host], [device])
        return placement

    def _with_streaming(self, placement: Placement) -> Placement:
        """Each device streams as few of its last layers as it can."""
        for device in self._devices:
            own = [layer for layer in self._request.layers if placement.layer_devices[layer] == device]
            streamed = (placement.streamed.union(own[kept:]) for kept in range(len(own) + 1))
            placement = self._last_that_fits([replace(placement, streamed=each) for each in streamed], [device])
        return placement

    def _last_that_fits(self, options: Sequence[Placement], devices: Sequence[int]) -> Placement:
        """Bisect options that need more and more memory. If none fits, this returns the first."""
        largest_first = options[::-1]
        index = bisect.bisect_left(largest_first, True, hi=len(options) - 1, key=lambda each: self.fits(each, devices))
        return largest_first[index]
