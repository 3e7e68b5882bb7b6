"""The functions that a forward is written in."""

from __future__ import annotations

from infer.graph.builder import Step, Tensor
from infer.graph.ir import Cache, Constant, Weight
from infer.ops import Attend, Elementwise, Embed, RmsNorm, elementwise


def embed(step: Step, table: Weight) -> Tensor:
    return step.apply(Embed(table.stored.shape[1]), table)[0]


def heads(x: Tensor, head_dim: int) -> Tensor:
    """[width] to [heads, head_dim]."""
    if x.width % head_dim:
        raise ValueError(f"a width of {x.width} is no whole number of heads of {head_dim}")
    return Tensor(x.step, x.activation, (x.width // head_dim, head_dim))


def rms_norm(x: Tensor, weight: Constant, eps: float) -> Tensor:
    """Over the last axis."""
    if weight.width != x.shape[-1]:
        raise ValueError(f"{weight.name} has {weight.width} values, and the axis to normalise has {x.shape[-1]}")
    return x.apply(RmsNorm(eps), weight)


def silu(x: Tensor) -> Tensor:
    return x.apply(Elementwise(elementwise.silu))


def gelu(x: Tensor) -> Tensor:
    """The tanh form."""
    return x.apply(Elementwise(elementwise.gelu))


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    """cap · tanh(x / cap), or x if there is no cap."""
    return x.apply(Elementwise(elementwise.soft_cap, (cap,))) if cap else x


def attend(q: Tensor, k: Tensor, v: Tensor, *, scale: float | None = None, window: int | None = None) -> Tensor:
    """Causal attention, with a KV cache of its own: [heads, head_dim] to [heads · head_dim].

    Query head h reads KV head h // (heads / KV heads). The scale is 1 / √head_dim unless it is given.
    """
    (query_heads, head_dim), (kv_heads, _) = q.shape, k.shape
    if k.shape != v.shape or k.shape[1] != head_dim or query_heads % kv_heads:
        raise ValueError(f"queries {q.shape}, keys {k.shape} and values {v.shape} do not go together")
    kind = q.step.page_table(window)
    op = Attend(query_heads, kv_heads, head_dim, head_dim**-0.5 if scale is None else scale, window, kind)
    return q.step.apply(op, q, k, v, Cache(k.width, kind), Cache(v.width, kind))[0]
