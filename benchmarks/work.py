"""The least that any engine must read and multiply to run a dense model."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

from infer.graph.ir import Cache, inputs_of
from infer.loading import trace
from infer.plugins import Plugins


@dataclass(frozen=True)
class Work:
    weight_bytes: int
    """Read in a step of decode: all but an embedding table that is not also the head."""
    multiply_adds: int
    """In the layers' matrices, for a token of prefill. The head runs once for a whole prompt, and is left out."""
    caches: tuple[tuple[int, int | None], ...]
    """The width and the window of each layer's keys, and of its values."""

    @classmethod
    def of(cls, model: Path) -> Work:
        traced = trace(Plugins(), model, None)
        tensors, graph = traced.checkpoint.tensors, traced.graph
        layers = [tensor for name, tensor in tensors.items() if name.startswith("blk.")]
        head = tensors.get("output.weight") or tensors["token_embd.weight"]
        return cls(
            sum(tensor.nbytes for tensor in (*layers, head)),
            sum(math.prod(tensor.shape) for tensor in layers if len(tensor.shape) == 2),
            tuple((cache.width, graph.windows[cache.kind]) for cache in inputs_of(graph.nodes, Cache)),
        )

    def kv_bytes(self, tokens: int) -> int:
        """What the last of so many tokens attends to, in f16."""
        return 2 * sum(width * min(tokens, window or tokens) for width, window in self.caches)
