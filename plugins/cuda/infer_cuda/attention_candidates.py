"""CUDA's own candidate for attention in a step of several rows."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from infer.backend import DeviceInfo
from infer.gpu import AttentionKernel, AttentionPlanner, TileShape, matrix_attention_candidate
from infer.kernels import Candidate, Launch, Site
from infer.lang import Element
from infer.ops import Attend
from infer_cuda.attention import tensor_core_attention
from infer_cuda.attention_blocks import WarpLayout

_FEW_QUERIES = 64
"""A sequence with no more queries to a KV head in a step, such as one that decodes, takes tiles of a single warp."""
_SMALL_STEP = 64
"""Up to so many rows, tiles of 128 queries are too few to fill a card."""
_VARIANTS: dict[str, Mapping[str, int]] = {f"tiles of {count} queries": {"queries": count} for count in (64, 128)}


def attention_candidate(device: DeviceInfo) -> Candidate:
    return matrix_attention_candidate(
        device,
        "flash, tensor cores",
        30,
        _plan,
        lambda site: _few_layout(site).shared_bytes <= device.limits.shared,
        _VARIANTS,
    )


def _plan(planner: AttentionPlanner, queries: int | None = None) -> list[Launch]:
    op = planner.site.op

    def kernel(layout: WarpLayout, workgroups: int) -> AttentionKernel:
        trace = partial(tensor_core_attention, schedule=planner.schedule, layout=layout)
        return AttentionKernel(trace, TileShape.of(op, layout.queries, layout.keys), workgroups)

    few = kernel(_few_layout(planner.site), 6)
    many = kernel(_many_layout(planner, queries), 4)
    return planner.launches(few, many, max(_FEW_QUERIES * op.kv_heads // op.heads, 1))


def _few_layout(site: Site[Attend]) -> WarpLayout:
    dim = site.op.head_dim
    # A quantised block passes through the warp's registers.
    is_f16 = site.inputs.key_cache.spec.element is Element.F16
    return WarpLayout(dim, 16, 1, 32 if dim <= (128 if is_f16 else 64) else 16)


def _many_layout(planner: AttentionPlanner, queries: int | None) -> WarpLayout:
    """The largest of which two fit on a multiprocessor, or else one. Tuning may ask for so many `queries`."""
    dim = planner.site.op.head_dim
    keys = 64 if dim <= 64 else 32
    layouts = [WarpLayout(dim, 64, 1, n) for n in (keys, 16)] if dim <= 256 else [WarpLayout(dim, 32, 1, 16)]
    # With two row tiles, a warp reads shared memory half as much for each multiply.
    if dim <= 128 and (queries == 128 or (queries is None and planner.site.max_rows > _SMALL_STEP)):
        layouts.insert(0, WarpLayout(dim, 128, 2, keys))
    limit = planner.device.limits.shared
    budgets = [limit] if queries else [limit // 2, limit]
    fitting = (each for budget in budgets for each in layouts if each.shared_bytes <= budget)
    return next(fitting, _few_layout(planner.site))
