"""The launches of `kernels/latent_attention.c` and `kernels/head_matmul.c`, which make up latent attention."""

from __future__ import annotations

import math
from functools import partial

from infer.kernels import STEP, Candidate, Launch, Operand, PerRows, Site
from infer.lang import Element
from infer.ops import HeadMatMul, LatentAttend
from infer.tensor import Scratch
from infer_cpu.attention import SPLITS
from infer_cpu.native import BATCH, TILES, Defines, Native
from infer_cpu.panels import has_panels, in_both_orders, one_stream_rows, panel_kernel
from infer_cpu.structs import launch
from infer_cpu.threads import thread_count
from infer_cpu.tiles import quantized_bytes

_WIDE = 3
"""Vectors in a block of queries."""
_SLICE_DIMS = 64
"""The most dimensions of a page that are widened at a time."""
_SPLIT_ROWS = 8
"""The most rows in a step whose splits go to different tasks."""
_LARGEST_KEY = 1280
"""With more dimensions, a block would not fit a thread's scratch memory."""


def latent_candidates(lanes: int) -> list[Candidate]:
    def has_whole_slices(site: Site[LatentAttend]) -> bool:
        element = site.inputs.cache.spec.element
        least = max(lanes, 8) if isinstance(element, Element) else 32
        return site.op.unit % least == 0 and site.op.key_dim <= _LARGEST_KEY

    def has_whole_tiles(site: Site[HeadMatMul]) -> bool:
        matrix = site.inputs.matrix.spec
        return has_panels(matrix) and matrix.rows // site.op.heads % lanes == 0

    native = partial(Candidate, rank=10, native=True)
    attention = partial(_attention, lanes=lanes)
    head_panels = native("head panels", HeadMatMul, partial(_head_matmul, lanes=lanes), accepts=has_whole_tiles)
    return [
        native("a query to a lane", LatentAttend, attention, accepts=has_whole_slices, page_order="in slices"),
        in_both_orders(head_panels, lanes),
    ]


def _attention(site: Site[LatentAttend], lanes: int) -> list[Launch]:
    op = site.op
    inputs = site.inputs
    element = inputs.cache.spec.element
    slice_dims = math.gcd(op.unit, _SLICE_DIMS)
    defines: Defines = (
        ("RANK", op.rank),
        ("ROPE_DIM", op.rope_dim),
        ("HEAD_DIM", slice_dims),
        ("CACHE_BITS", 8 * element.nbytes if isinstance(element, Element) else element.bits),
        ("SPLITS", SPLITS),
        ("WIDE", _WIDE),
    )
    code = partial(Native, "latent_attention.c", defines=defines)
    cache = {"step": STEP, "slices": inputs.cache, "angles": inputs.angles, "kind": op.kind, "adjacent": op.adjacent}
    store = launch(
        code("store_latent"), (1, PerRows()), cache=cache, kv=inputs.kv, latent_norm=inputs.latent_norm, eps=op.eps
    )

    block = _WIDE * lanes
    whole_blocks = block // math.gcd(block, op.heads)  # The fewest rows whose heads fill their blocks.
    rows = whole_blocks * math.ceil(_SPLIT_ROWS / whole_blocks)
    threads = thread_count(site.settings)
    split_rows = min(_SPLIT_ROWS, site.max_rows) if threads > 1 else 0
    partial_bytes = 4 * block * (op.rank + 2)
    row_bytes = math.ceil(split_rows * math.ceil(op.heads / block) * SPLITS / site.max_rows) * partial_bytes
    fields = {
        "cache": cache,
        "absorbed": inputs.absorbed,
        "q": inputs.q,
        "out": site.outputs.out,
        "partials": Operand("partials", Scratch(row_bytes)) if split_rows else None,
        "scale": op.scale,
        "heads": op.heads,
        "q_dim": inputs.q.spec.width // op.heads,
        "tokens": rows,
        "parts": threads,
        "split_rows": split_rows,
    }
    attend = launch(code("attend_latents"), (PerRows(rows), threads), **fields)
    if not split_rows:
        return [store, attend]
    return [store, attend, launch(code("merge_latents"), (op.rank // slice_dims, 1), **fields)]


def _head_matmul(site: Site[HeadMatMul], lanes: int, one_stream: bool) -> list[Launch]:
    heads = site.op.heads
    x = site.inputs.x
    matrix = site.inputs.matrix.spec
    kernel = panel_kernel(matrix, lanes, site.settings)
    head_bytes = quantized_bytes(matrix.columns) if kernel.takes_int8 else 4 * matrix.columns
    gathered = Operand("heads", Scratch(heads * head_bytes))
    by_head = {
        "step": STEP,
        "floats": None if kernel.takes_int8 else gathered,
        "chunks": gathered if kernel.takes_int8 else None,
        "heads": heads,
        "columns": matrix.columns,
        "wide_codes": kernel.wide_codes,
    }
    outputs = matrix.rows // heads
    panels = math.ceil(outputs / (lanes * TILES))
    code = partial(Native, "head_matmul.c")
    gather = launch(code("gather_heads"), (1, PerRows()), input=by_head, x=x, head_dim=x.spec.width // heads)
    product = launch(
        code("head_matmul"),
        (PerRows(BATCH), heads * panels),
        input=by_head,
        panel=kernel.code,
        weights=site.inputs.matrix,
        out=site.outputs.out,
        tile_bytes=kernel.tile_bytes,
        one_stream_rows=one_stream_rows([kernel], one_stream),
        outputs=outputs,
        panels=panels,
    )
    return [gather, product]
