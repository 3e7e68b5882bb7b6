"""Which device runs each layer, and which weights wait in the host's memory. `infer.placement` chooses this."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from infer.graph.ir import Cache, Graph, State, inputs_of
from infer.graph.names import layers_of

AWAY = -1
"""Stands for a device in another process."""


@dataclass(frozen=True)
class Placement:
    """Devices go by number. A *tier* is a layer, or all that follows the last: the final norm and the logits."""

    tiers: tuple[int, ...]
    """The device of each."""
    host: int | None = None
    """The processor, if it helps. It then looks up the embeddings."""
    host_experts: frozenset[int] = frozenset()
    """Layers whose experts it runs."""
    streamed: frozenset[int] = frozenset()
    """Tiers whose weights are uploaded at each step."""
    cached_experts: int | None = None
    """How many of each layer's experts its device holds at a time, if not all."""

    @classmethod
    def whole(cls, graph: Graph) -> Placement:
        return cls((0,) * (1 + max(tiers_of(graph))))

    @property
    def devices(self) -> list[int]:
        return sorted({*self.tiers, *([] if self.host is None else [self.host])} - {AWAY})


def tiers_of(graph: Graph) -> list[int]:
    """Each node's. They never fall, and what comes before the first layer counts to it."""
    layers = layers_of(graph.nodes)
    last = max((i for i, layer in enumerate(layers) if layer is not None), default=-1)
    tiers = list(itertools.accumulate((layer or 0 for layer in layers[: last + 1]), max))
    return tiers + [max(tiers, default=-1) + 1] * (len(layers) - len(tiers))


def cuts_of(graph: Graph) -> list[int]:
    """The tiers at which another device may take over, and their count. Layers that share state stay together."""
    tiers, first, inside = tiers_of(graph), dict[object, int](), set[int]()
    for node, tier in zip(graph.nodes, tiers, strict=True):
        if node.op.needs_whole_sequence:  # It only writes over another layer's cache.
            continue
        for held in (*inputs_of([node], Cache), *inputs_of([node], State)):
            inside.update(range(first.setdefault(held, tier) + 1, tier + 1))
    return [tier for tier in range(1, max(tiers) + 2) if tier not in inside]
