"""A placement, in the user's terms."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from infer.compiler.lowering import Lowered
from infer.ops import Embed, Experts
from infer.placement.budget import Need
from infer.runtime.portion import Portion


def portion_of(lowered: Lowered, context: int) -> Portion:
    info, need = lowered.device.info, Need.of(lowered, context)
    holds = ", ".join(_parts(lowered))
    return Portion(info.backend, info.name, holds, need.weights, need.cache, need.scratch)


def _parts(lowered: Lowered) -> Iterator[str]:
    partitioned, nodes = lowered.partitioned, [*lowered.body.nodes, *lowered.head.nodes]
    placement, head = partitioned.placement, len(partitioned.placement.tiers) - 1
    own = {tier for tier, device in enumerate(placement.tiers) if device == lowered.number}
    if any(isinstance(node.op, Embed) for node in nodes):
        yield "the embeddings"
    for tiers, manner in ((own - placement.streamed, ""), (own & placement.streamed, " streamed")):
        if tiers - {head}:
            yield _layers(tiers - {head}) + manner
        if head in tiers:
            yield "the head" + manner
    experts = [node for node in nodes if isinstance(node.op, Experts)]
    if others := {partitioned.tier_of[node] for node in experts} - own:
        yield f"the experts of {_layers(others)}"
    if cached := [
        node.op.count for node in experts if partitioned.has_cached_experts(node) and isinstance(node.op, Experts)
    ]:
        yield f"a cache of {min(cached)} expert{'s' * (min(cached) > 1)} a layer"


def _layers(numbers: Iterable[int]) -> str:
    ordered = sorted(numbers)
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    listed = " and ".join(f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"layer{'s' * (len(ordered) > 1)} {listed}"
