"""Which device runs each layer, and which weights stay in the host's memory. `infer.placement` chooses this.

As in llama.cpp, the final norm and the logits count as one more layer, the output layer.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from infer.graph.ir import Graph, KvCache, State
from infer.graph.names import layers_of

OTHER_PROCESS = -1
"""The device index of layers that another pipeline stage runs."""


@dataclass(frozen=True)
class Placement:
    """Says where each part of a model runs. Devices go by their index."""

    layer_devices: tuple[int, ...]
    host: int | None = None
    """The CPU's index, if it helps a GPU. It then looks up the embeddings."""
    host_experts: frozenset[int] = frozenset()
    """The layers whose experts run on the CPU."""
    streamed: frozenset[int] = frozenset()
    """The layers whose weights are uploaded at each step."""
    cached_experts: int | None = None
    """How many of each layer's experts its device holds at a time, if not all."""

    @property
    def output_layer(self) -> int:
        return len(self.layer_devices) - 1

    @property
    def devices(self) -> list[int]:
        return sorted(each for each in {*self.layer_devices, self.host} if each is not None and each != OTHER_PROCESS)


def layer_indices(graph: Graph) -> list[int]:
    """The layer that each node is placed with. These never decrease, and the embedding goes with the first layer."""
    layers = layers_of(graph.nodes)
    last = max((i for i, layer in enumerate(layers) if layer is not None), default=-1)
    indices = list(itertools.accumulate((layer or 0 for layer in layers[: last + 1]), max))
    output_layer = max(indices, default=-1) + 1
    return indices + [output_layer] * (len(layers) - len(indices))


def split_points(graph: Graph) -> list[int]:
    """The layers where another device may take over, and the layer count. Layers that share a cache stay together."""
    layers = layer_indices(graph)
    first_user: dict[KvCache | State, int] = {}
    joined = set[int]()
    for node, layer in zip(graph.nodes, layers, strict=True):
        if not node.op.needs_whole_sequence:  # Such an op only uses another layer's cache as scratch.
            for cache in (source for source in node.inputs if isinstance(source, KvCache | State)):
                joined.update(range(first_user.setdefault(cache, layer) + 1, layer + 1))
    return [layer for layer in range(1, max(layers) + 2) if layer not in joined]
