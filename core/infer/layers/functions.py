"""The functions that a forward is written in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from infer.checkpoints.views import stacked
from infer.graph.builder import Step, Tensor
from infer.graph.ir import Constant, ExternalInput, KvCache, State, Weight
from infer.lang import Float
from infer.ops import Attend, Concatenate, Convolve, Elementwise, Embed, LayerNorm, Overlay, RmsNorm, Slice, elementwise
from infer.ops.gather import EmbedPositions
from infer.weights import Weights


def embed(step: Step, table: Weight) -> Tensor:
    """Each token's row of a [vocab, width] table."""
    (rows,) = step.apply(Embed(table.stored.shape[1]), table)
    return rows.transformed(table.wrapping.after_lookup if table.wrapping else None)


def embed_positions(step: Step, table: Weight) -> Tensor:
    """The row of a [positions, width] table at each token's position. A later position gets the last row."""
    return step.apply(EmbedPositions(table.stored.shape[1]), table)[0]


def overlay(x: Tensor, name: str, *, adds: bool = False) -> Tensor:
    """For the tokens of an image, rows from its tower take the place of x, or are added to it."""
    return x.apply(Overlay(adds), ExternalInput(name, x.width))


def heads(x: Tensor, head_dim: int) -> Tensor:
    """[width] to [heads, head_dim]."""
    if x.width % head_dim:
        raise ValueError(f"a width of {x.width} is no whole number of heads of {head_dim}")
    return Tensor(x.step, x.activation, (x.width // head_dim, head_dim))


def columns(x: Tensor, start: int, width: int) -> Tensor:
    if not 0 <= start < start + width <= x.width:
        raise ValueError(f"a width of {x.width} has no columns {start} to {start + width - 1}")
    return x.step.apply(Slice(start, width), x)[0]


def concatenate(*parts: Tensor) -> Tensor:
    """The tensors' columns side by side."""
    return parts[0].step.apply(Concatenate(), *parts)[0]


def split(weight: Weight, parts: int | Sequence[int], runs: int = 1) -> list[Weight]:
    """A matrix whose rows are [runs, parts, size], as one for each part. Their products still share a launch.

    `parts` is a number of equal parts, or each one's size within a run.
    """
    sizes = [weight.width // (parts * runs)] * parts if isinstance(parts, int) else list(parts)
    if sum(sizes) * runs != weight.width or min(sizes) < 1:
        wanted = f"{parts * runs} equal parts" if isinstance(parts, int) else f"parts of {sizes * runs}"
        raise ValueError(f"the {weight.width} rows of {weight.stored.name} are not {wanted}. Give each part's size")

    def part(n: int) -> Weight:
        size = sizes[n]
        starts = range(sum(sizes[:n]), weight.width, sum(sizes))
        rows = [row for start in starts for row in range(start, start + size)]
        bias = weight.bias and weight.bias.map(lambda values: values[rows], len(rows))
        stored = stacked([weight.stored.rows(start, start + size) for start in starts])
        in_origin = [weight.rows[row] for row in rows] if weight.rows else rows
        return replace(weight, stored=stored, bias=bias, rows=in_origin)

    return list(map(part, range(len(sizes))))


def rms_norm(x: Tensor, weight: Constant | None, eps: float) -> Tensor:
    """RMSNorm over the last axis, and so over each head after `heads`."""
    return x.apply(RmsNorm(eps), _norm_parameter(x, weight, "ones", 1.0))


def layer_norm(x: Tensor, weight: Constant | None, bias: Constant | None, eps: float) -> Tensor:
    """LayerNorm over the full width."""
    if x.shape[-1] != x.width:
        raise ValueError(f"layer_norm takes a whole width, and not heads of {x.shape}")
    return x.apply(LayerNorm(eps), _norm_parameter(x, weight, "ones", 1.0), _norm_parameter(x, bias, "zeros", 0.0))


def _norm_parameter(x: Tensor, constant: Constant | None, name: str, default: float) -> Constant:
    constant = constant or Constant(name, x.shape[-1], lambda: np.full(x.shape[-1], default, np.float32))
    if constant.width != x.shape[-1]:
        raise ValueError(f"{constant.name} has {constant.width} values, and the axis to normalise has {x.shape[-1]}")
    return constant


@dataclass(frozen=True)
class ActivationFunction:
    """A function to call on a tensor. An op that fuses it, as the experts do, takes its scalar `formula`."""

    formula: Callable[[Float], Float]

    def __call__(self, x: Tensor) -> Tensor:
        return x.apply(Elementwise(self.formula))


sigmoid = ActivationFunction(elementwise.sigmoid)
silu = ActivationFunction(elementwise.silu)
gelu = ActivationFunction(elementwise.gelu)  # The tanh approximation.
exact_gelu = ActivationFunction(elementwise.exact_gelu)


def gated_mlp(x: Tensor, w: Weights, activation: Callable[[Tensor], Tensor] = silu) -> Tensor:
    return (activation(x @ w.gate) * (x @ w.up)) @ w.down


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    """cap · tanh(x / cap), or x if there is no cap."""
    return x.apply(Elementwise(elementwise.soft_cap, (cap,))) if cap else x


def convolve(x: Tensor, weights: Constant, *, bias: Constant | None = None, with_silu: bool = False) -> Tensor:
    """A causal depthwise convolution over the tokens. The weights are [channel, tap], with the oldest tap first."""
    taps, rest = divmod(weights.width, x.width)
    if rest:
        raise ValueError(f"the {weights.width} values of {weights.name} are no whole taps for {x.width} channels")
    if bias and bias.width != x.width:
        raise ValueError(f"{bias.name} has {bias.width} values, and the convolution has {x.width} channels")
    by_tap = weights.map(lambda values: values.reshape(-1, taps).T)
    op = Convolve(taps, elementwise.silu if with_silu else None)
    return x.apply(op, by_tap, State((taps - 1) * x.width), *([bias] if bias else []))


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    cap: float | None = None,
    causal: bool = True,
    sinks: Constant | None = None,
    bidirectional_images: bool = False,
) -> Tensor:
    """[heads, head_dim] to [heads · head_dim]. Layers that attend to the same k and v share a KV cache.

    Query head h reads KV head h // (heads / KV heads). The scale is 1 / √head_dim unless it is given. A token sees
    those that are less than `window` from it. `sinks` has one more score for each query head, which takes part in the
    softmax and has no value. With `bidirectional_images`, the tokens of an image also see its later ones.
    """
    if any(len(each.shape) != 2 for each in (q, k, v)):
        raise ValueError(f"attend takes [heads, head_dim], not {q.shape}, {k.shape} and {v.shape}. Use `heads` first")
    step = q.step
    query_heads, head_dim = q.shape
    kv_heads = k.shape[0]
    if k.shape != v.shape or k.shape[1] != head_dim or query_heads % kv_heads:
        raise ValueError(f"queries {q.shape}, keys {k.shape} and values {v.shape} do not go together")
    if sinks and sinks.width != query_heads:
        raise ValueError(
            f"{sinks.name} has {sinks.width} values, and there must be one for each of {query_heads} heads"
        )
    kind = step.page_table(window if causal else None)
    # Bidirectional attention has the sequence in one step, so each layer may write over the previous one's cache.
    owner = (k.activation, v.activation, kind) if causal else k.shape
    caches = step.once((KvCache, owner), lambda: (KvCache(k.width, kind, head_dim), KvCache(v.width, kind, head_dim)))
    op = Attend(query_heads, kv_heads, head_dim, scale or head_dim**-0.5, window, kind, cap=cap, causal=causal)
    op = replace(op, bidirectional_images=bidirectional_images)
    if sinks:
        return step.apply(replace(op, sinks=True), q, k, v, *caches, sinks)[0]
    return step.apply(op, q, k, v, *caches)[0]
