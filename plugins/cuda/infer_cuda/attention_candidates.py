"""CUDA's own candidate for attention in a step of several rows."""

from __future__ import annotations

from functools import partial

from infer.backend import DeviceInfo
from infer.gpu import AttentionKernel, AttentionPlanner, TileShape, matrix_attention_candidate
from infer.kernels import Candidate, Launch
from infer.ops import Attend
from infer_cuda.attention import tensor_core_attention
from infer_cuda.attention_blocks import WarpLayout

_FEW_QUERIES = 64
"""A sequence with no more queries to a KV head in a step, such as one that decodes, takes tiles of a single warp."""
_SMALL_STEP = 64
"""Up to so many rows, tiles of 128 queries are too few to fill a card."""
_VARIANTS = {f"tiles of {count} queries": {"queries": count} for count in (64, 128)}


def attention_candidate(device: DeviceInfo) -> Candidate:
    return matrix_attention_candidate(
        device,
        "flash, tensor cores",
        30,
        _plan,
        lambda site: _few_layout(site.op).shared_bytes <= device.limits.shared,
        {**_VARIANTS},
    )


def _plan(planner: AttentionPlanner, queries: int | None = None) -> list[Launch]:
    op = planner.site.op

    def kernel(layout: WarpLayout, workgroups: int) -> AttentionKernel:
        trace = partial(tensor_core_attention, schedule=planner.schedule, layout=layout)
        return AttentionKernel(trace, TileShape.of(op, layout.queries, layout.keys), workgroups)

    few = kernel(_few_layout(op), 8)
    many = kernel(_many_layout(planner, queries), 4)
    return planner.launches(few, many, max(_FEW_QUERIES * op.kv_heads // op.heads, 1))


def _few_layout(op: Attend) -> WarpLayout:
    return WarpLayout(op.head_dim, 16, 1, 32 if op.head_dim <= 128 else 16)


def _many_layout(planner: AttentionPlanner, queries: int | None) -> WarpLayout:
    """The first that fits. Unless tuning asks for so many `queries`, two workgroups must fit on a multiprocessor."""
    op = planner.site.op
    dim = op.head_dim
    layouts = [WarpLayout(dim, 64, 1, keys) for keys in (64, 32)] if dim <= 256 else []
    layouts += [WarpLayout(dim, 32, 1, keys) for keys in (32, 16)]
    # With two row tiles, a warp reads shared memory half as much for each multiply.
    if dim <= 128 and (queries == 128 or (queries is None and planner.site.max_rows > _SMALL_STEP)):
        layouts.insert(0, WarpLayout(dim, 128, 2, 64))
    limit = planner.device.limits.shared
    budgets = [limit] if queries else [limit // 2, limit]
    return next((each for budget in budgets for each in layouts if each.shared_bytes <= budget), _few_layout(op))
