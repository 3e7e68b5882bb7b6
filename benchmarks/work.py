"""The least that any engine must read and multiply to run a model."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

from infer.graph.ir import KvCache, State, inputs_of
from infer.layers import MixtureConfig
from infer.plugins import Plugins
from infer.tracing import trace


@dataclass(frozen=True)
class Work:
    """The bytes and multiply-adds that a token of one model needs, from which its ceilings follow."""

    weight_bytes: int
    """Read in a step of decode: all but the experts that are not chosen, and a table that is not also the head."""
    multiply_adds: int
    """In the layers' matrices, for a token of prefill. The head runs once for a whole prompt, and is left out."""
    caches: tuple[tuple[int, int | None], ...]
    """The width and the window of each layer's keys, and of its values."""
    state_bytes: int = 0

    @classmethod
    def of(cls, model: Path) -> Work:
        traced = trace(Plugins(), model, None)
        tensors = traced.checkpoint.tensors
        graph = traced.graph
        config = traced.config
        chosen = config.chosen / config.experts if isinstance(config, MixtureConfig) and config.experts else 1
        layers = [(t, chosen if "_exps." in name else 1) for name, t in tensors.items() if name.startswith("blk.")]
        head = tensors.get("output.weight") or tensors["token_embd.weight"]
        return cls(
            round(head.nbytes + sum(tensor.nbytes * share for tensor, share in layers)),
            round(sum(math.prod(tensor.shape) * share for tensor, share in layers if len(tensor.shape) > 1)),
            tuple((cache.width, graph.windows[cache.kind]) for cache in inputs_of(graph.nodes, KvCache)),
            4 * sum(state.width for state in inputs_of(graph.nodes, State)),
        )

    def kv_bytes(self, tokens: int) -> int:
        """What the last of so many tokens attends to, in f16, and the recurrent state."""
        return self.state_bytes + 2 * sum(width * min(tokens, window or tokens) for width, window in self.caches)
