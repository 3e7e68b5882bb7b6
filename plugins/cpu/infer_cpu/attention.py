"""The launches of `kernels/attention.c`."""

from __future__ import annotations

import math
from functools import partial

from infer.kernels import STEP, Candidate, Launch, Operand, PerRows, Site
from infer.lang import Element
from infer.ops import Attend
from infer.tensor import PAGE, Scratch
from infer_cpu.native import TASK_QUERIES, Defines, Native
from infer_cpu.structs import launch
from infer_cpu.threads import parts_for, thread_count

SPLITS = 16
"""A context's pages are dealt in turn to this many splits. It decides the order of the sums, so it never varies."""
SPLIT_ROWS = 16
"""The most rows in a step whose splits go to different tasks. A larger step has work enough in its sequences."""
_LARGEST_HEAD = 1024
_STORE_ROWS = 16
"""Rows in one task of appending to the KV cache."""
_TASK_ROWS = 32
"""The most rows in one task of attention."""


def attention_candidate(lanes: int) -> Candidate:
    def fills_a_vector(site: Site[Attend]) -> bool:
        element = site.inputs.key_cache.spec.element
        return lanes <= site.op.head_dim <= _LARGEST_HEAD and (isinstance(element, Element) or element.run == 32)

    return Candidate(
        "flash attention",
        Attend,
        partial(_attention, lanes=lanes),
        rank=10,
        native=True,
        accepts=fills_a_vector,
        page_order="a key to a lane",
        options=frozenset({"rotary", "cap", "causal", "v_norm", "stores", "sinks", "bidirectional_images"}),
    )


def _heads_per_task(op: Attend, threads: int) -> int:
    """Heads that share a task share its reads of the cache, but a single token must still occupy every thread.

    Splits provide most of the tasks. A short context has only one, so the heads provide at least two.
    """
    splits = min(SPLITS, math.ceil(op.window / PAGE)) if op.window else SPLITS
    fewest_tasks = max(min(threads, 2), threads / splits)
    group = op.heads // op.kv_heads
    sizes = range(1, min(group, TASK_QUERIES) + 1)
    return max((n for n in sizes if group % n == 0 and op.heads // n >= fewest_tasks), default=1)


def _attention(site: Site[Attend], lanes: int) -> list[Launch]:
    op = site.op
    inputs = site.inputs
    element = inputs.key_cache.spec.element
    bits = 8 * element.nbytes if isinstance(element, Element) else element.bits
    cap = [("CAP", f"{float(op.cap)}f")] if op.cap else []
    defines: Defines = ("HEAD_DIM", op.head_dim), ("CACHE_BITS", bits), ("SPLITS", SPLITS), *cap
    cache = {
        "step": STEP,
        "keys": inputs.key_cache,
        "values": inputs.value_cache,
        "kind": op.kind,
        "heads": op.heads,
        "kv_heads": op.kv_heads,
    }
    queries = Operand("queries", Scratch(inputs.q.spec.row_bytes))
    store = launch(
        Native("attention.c", "store_heads", defines),
        (PerRows(_STORE_ROWS), op.kv_heads),
        cache=cache,
        queries=queries,
        tokens=_STORE_ROWS,
        pairs=inputs.angles.spec.width // 2 if op.rotary else 0,
        adjacent=op.rotary.rotate.adjacent if op.rotary else False,
        scale=op.scale,
        eps=(op.rotary and op.rotary.eps) or 0,
        q=inputs.q,
        k=inputs.k if op.stores else None,
        v=inputs.v,
        angles=inputs.angles,
        q_norm=inputs.q_norm,
        k_norm=inputs.k_norm,
        v_norm=inputs.v_norm,
    )

    threads = thread_count(site.settings)
    heads = _heads_per_task(op, threads)
    parts = parts_for(op.heads // heads, threads, SPLITS)
    # A full chunk of a prompt must occupy every thread too.
    task_queries = TASK_QUERIES if op.heads * site.max_rows >= TASK_QUERIES * threads else TASK_QUERIES // 2
    rows = max(min(task_queries // heads, _TASK_ROWS), 1)
    split_rows = min(SPLIT_ROWS, site.max_rows) if parts > 1 else 0
    partial_bytes = 4 * lanes * (math.ceil(op.head_dim / lanes) + 2)
    row_bytes = math.ceil(split_rows * op.heads * SPLITS / site.max_rows) * partial_bytes
    fields = {
        "cache": cache,
        "queries": queries,
        "sinks": inputs.sinks,
        "out": site.outputs.out,
        "partials": Operand("partials", Scratch(row_bytes)) if split_rows else None,
        "tokens": rows,
        "heads_per_task": heads,
        "parts": parts,
        "split_rows": split_rows,
        "window": op.window or 0,
        "causal": op.causal,
        "bidirectional_images": op.bidirectional_images,
    }
    attend = launch(Native("attention.c", "attend", defines), (PerRows(rows), op.heads // heads * parts), **fields)
    if not split_rows:
        return [store, attend]
    return [store, attend, launch(Native("attention.c", "merge_splits", defines), (PerRows(), op.heads), **fields)]
