"""Multi-head latent attention (MLA), as DeepSeek-V2 introduced it."""

from __future__ import annotations

from dataclasses import replace

from infer.checkpoints import StoredTensor
from infer.checkpoints.views import as_matrix, stacked, transposed, widened
from infer.graph.builder import Tensor
from infer.graph.ir import Constant, KvCache, Weight
from infer.layers.rotary import Rope, angles
from infer.ops import HeadMatMul, LatentAttend
from infer.weights import check_shape


def attend_latent(
    q: Tensor, kv: Tensor, *, norm: Constant, eps: float, k_up: Weight, v_up: Weight, rope: Rope, scale: float
) -> Tensor:
    """[heads, plain + rotary] to [heads · value_dim]. `kv` is a token's latent, before its `norm`, and its rotary key.

    The cache holds only those two, and the heads' keys and values are never made. The keys' matrices `k_up`,
    [heads, rank, plain], are applied to the queries instead, and `v_up`, [heads, value_dim, rank], to the results.
    """
    if len(q.shape) != 2:
        raise ValueError(f"attend_latent takes [heads, head_dim], not {q.shape}. Use `heads` first")
    heads, head_dim = q.shape
    rank = norm.width
    rope_dim = kv.width - rank
    if k_up.stored.shape != (heads * rank, head_dim - rope_dim) or v_up.stored.shape[1] != rank or v_up.width % heads:
        matrices = f"{k_up.stored.name} and {v_up.stored.name}"
        raise ValueError(f"{matrices} do not fit queries of {q.shape}, and latents of {rank} with keys of {rope_dim}")
    if 2 * rope.pairs(rope_dim) != rope_dim:
        raise ValueError(f"the rotary settings must cover all {rope_dim} dimensions of the rotary key")
    step = q.step
    op = LatentAttend(heads, rank, rope_dim, scale, eps, rope.adjacent, step.page_table(None))
    absorbed = q.apply(HeadMatMul(heads), k_up)
    cache = KvCache(op.key_dim, op.kind, op.unit)
    (mixed,) = step.apply(op, absorbed, q, kv, cache, angles(step, rope, rope_dim // 2), norm)
    return step.apply(HeadMatMul(heads), mixed, v_up)[0]


def split_kv_up(
    joined: StoredTensor, heads: int, plain_dim: int, value_dim: int, rank: int
) -> tuple[StoredTensor, StoredTensor]:
    """The `k_up` and `v_up` of `attend_latent`, from one matrix that has each head's keys and then its values.

    Blocks cannot be transposed, so if the matrix is quantised then `k_up` is in float32.
    """
    head_rows = plain_dim + value_dim
    check_shape(joined, (heads * head_rows, rank))
    matrix = as_matrix(joined, rank)
    starts = range(0, heads * head_rows, head_rows)
    keys = stacked([transposed(widened(matrix.rows(start, start + plain_dim))) for start in starts])
    values = stacked([matrix.rows(start + plain_dim, start + head_rows) for start in starts])
    return replace(keys, shape=(heads, rank, plain_dim)), replace(values, shape=(heads, value_dim, rank))
