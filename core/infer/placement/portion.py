"""Describes a device's part of a placement to the user."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from infer.compiler.lowering import LoweredGraph
from infer.ops import Embed, Experts
from infer.placement.budget import MemoryEstimate
from infer.runtime.portion import Portion


def describe_portion(lowered: LoweredGraph, context: int) -> Portion:
    info = lowered.device.info
    estimate = MemoryEstimate.of(lowered, context)
    holds = ", ".join(_contents(lowered))
    return Portion(info.backend, info.name, holds, estimate.weights, estimate.cache, estimate.scratch)


def _contents(lowered: LoweredGraph) -> Iterator[str]:
    partitioned = lowered.partitioned
    placement = partitioned.placement
    own = {layer for layer, device in enumerate(placement.layer_devices) if device == lowered.number}
    if any(isinstance(node.op, Embed) for node in lowered.nodes):
        yield "the embeddings"
    for layers, manner in ((own - placement.streamed, ""), (own & placement.streamed, " streamed")):
        if layers - {placement.output_layer}:
            yield _layer_ranges(layers - {placement.output_layer}) + manner
        if placement.output_layer in layers:
            yield "the head" + manner
    expert_counts = {node: node.op.count for node in lowered.nodes if isinstance(node.op, Experts)}
    others = {partitioned.layer_of[node] for node in expert_counts} - own
    if others:
        yield f"the experts of {_layer_ranges(others)}"
    cached = [count for node, count in expert_counts.items() if partitioned.has_cached_experts(node)]
    if cached:
        yield f"a cache of {min(cached)} expert{'s' * (min(cached) > 1)} a layer"


def _layer_ranges(layers: Iterable[int]) -> str:
    ordered = sorted(layers)
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    listed = " and ".join(f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"layer{'s' * (len(ordered) > 1)} {listed}"
