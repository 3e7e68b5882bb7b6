"""The CPU's answer to the kernel hook: native code for the hot ops, over the portable kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from infer.kernels import STEP, Candidate, Launch, Operand, PerRows, Site, portable
from infer.lang import Element, Schedule
from infer.ops import AddNorm, Attend, GatedMatMul, LayerNorm, MatMul, RmsNorm, Rotate, Sums
from infer.tensor import Scratch
from infer_cpu.experts import expert_candidates
from infer_cpu.isa import Isa
from infer_cpu.native import ACTIVATIONS, BATCH, TASK_QUERIES, TILES, Defines, Native
from infer_cpu.panels import has_panels, in_both_orders, one_stream_rows, panel_kernel
from infer_cpu.recurrent import recurrent_candidates
from infer_cpu.structs import by_name, launch
from infer_cpu.threads import thread_count
from infer_cpu.tiles import quantized_bytes

_LARGEST_HEAD = 1024
_STORE_ROWS = 16
"""Rows in one task of appending to the KV cache."""
_ROW_TASKS = (1, PerRows())
"""The grid that has a task for each row."""


def candidates(isa: Isa) -> list[Candidate]:
    def fills_a_vector(site: Site[Attend]) -> bool:
        element = site.inputs.key_cache.spec.element
        return isa.lanes <= site.op.head_dim <= _LARGEST_HEAD and (isinstance(element, Element) or element.run == 32)

    native = partial(Candidate, rank=10, native=True)
    matmul = partial(_matmul, lanes=isa.lanes)
    return [
        portable(Schedule(workgroup=1)),
        in_both_orders(native("panels", MatMul, matmul, accepts=_in_panels), isa.lanes),
        in_both_orders(native("gated panels", GatedMatMul, matmul, accepts=_gates_in_panels), isa.lanes),
        native("vector norm", RmsNorm, _rms_norm),
        native("vector add and norm", AddNorm, _add_norm, options=frozenset({"first_norm"})),
        native("vector layer norm", LayerNorm, _layer_norm),
        native("vector rotation", Rotate, _rotate),
        *(
            native(f"sums, {streams} streams, {ahead} bytes ahead", Sums, partial(_sums, streams=streams, ahead=ahead))
            for streams, ahead in ((1, 0), (1, 4096), (4, 0), (4, 512), (8, 512))
        ),
        *expert_candidates(isa.lanes),
        *recurrent_candidates(isa.lanes),
        native(
            "flash attention",
            Attend,
            _attention,
            accepts=fills_a_vector,
            page_order="a key to a lane",
            options=frozenset({"rotary", "cap", "causal", "v_norm"}),
        ),
    ]


def _weights(site: Site[Any]) -> Sequence[Operand[Any]]:
    return (site.inputs.gate, site.inputs.up) if isinstance(site.op, GatedMatMul) else site.inputs.weights


def _in_panels(site: Site[Any]) -> bool:
    return all(has_panels(matrix.spec) for matrix in _weights(site))


def _gates_in_panels(site: Site[GatedMatMul]) -> bool:
    return _in_panels(site) and site.op.activation in ACTIVATIONS


def _matmul(site: Site[MatMul | GatedMatMul], lanes: int, one_stream: bool) -> Sequence[Launch]:
    x = site.inputs.x
    columns = x.spec.width
    chunks = Operand("chunks", Scratch(quantized_bytes(columns)))
    gated = f"gated_{ACTIVATIONS[site.op.activation]}" if isinstance(site.op, GatedMatMul) else None
    weights = _weights(site)
    kernels = [panel_kernel(matrix.spec, lanes, site.settings) for matrix in weights]
    panels = [math.ceil(matrix.spec.rows / (lanes * TILES)) for matrix in weights]
    outputs = [site.outputs.out] * 2 if gated else site.outputs.products
    matrices = [
        {
            "panel": kernel.code,
            "weights": matrix,
            "tile_bytes": kernel.tile_bytes,
            "outputs": matrix.spec.rows,
            "panels": count,
            "input": chunks if kernel.takes_int8 else x,
            "out": out,
        }
        for matrix, kernel, count, out in zip(weights, kernels, panels, outputs, strict=True)
    ]
    product = launch(
        Native("matmul.c", gated or "matmul"),
        (PerRows(BATCH), panels[0] if gated else sum(panels)),
        step=STEP,
        columns=columns,
        one_stream_rows=one_stream_rows(kernels, one_stream),
        matrices=matrices,
    )
    if not any(kernel.takes_int8 for kernel in kernels):
        return [product]
    return [launch(Native("matmul.c", "quantize"), _ROW_TASKS, step=STEP, x=x, out=chunks, columns=columns), product]


def _by_rows(file: str, symbol: str, site: Site[Any], **constants: float) -> Sequence[Launch]:
    """Launch a kernel that takes all of a site's operands, and the width of x, with a task for each row."""
    operands = by_name(site.inputs, site.outputs)
    return [launch(Native(file, symbol), _ROW_TASKS, **operands, width=site.inputs.x.spec.width, **constants)]


def _rms_norm(site: Site[RmsNorm]) -> Sequence[Launch]:
    return _by_rows("norm.c", "rms_norm", site, size=site.inputs.weight.spec.width, eps=site.op.eps)


def _add_norm(site: Site[AddNorm]) -> Sequence[Launch]:
    return _by_rows("norm.c", "add_norm", site, eps=site.op.eps)


def _layer_norm(site: Site[LayerNorm]) -> Sequence[Launch]:
    return _by_rows("norm.c", "layer_norm", site, eps=site.op.eps)


def _rotate(site: Site[Rotate]) -> Sequence[Launch]:
    pairs = site.inputs.angles.spec.width // 2
    return _by_rows("rotate.c", "rotate", site, head_dim=site.op.head_dim, pairs=pairs, adjacent=site.op.adjacent)


def _sums(site: Site[Sums], streams: int, ahead: int) -> Sequence[Launch]:
    runs = site.outputs.out.spec.width
    code = Native("sums.c", "sums", (("RUN", site.inputs.x.spec.width // runs),))
    grid = math.ceil(runs / streams), 1
    return [launch(code, grid, values=site.inputs.x, out=site.outputs.out, runs=runs, streams=streams, ahead=ahead)]


def _attention(site: Site[Attend]) -> Sequence[Launch]:
    op = site.op
    inputs = site.inputs
    element = inputs.key_cache.spec.element
    bits = 8 * element.nbytes if isinstance(element, Element) else element.bits
    cap = [("CAP", f"{float(op.cap)}f")] if op.cap else []
    defines: Defines = ("HEAD_DIM", op.head_dim), ("CACHE_BITS", bits), *cap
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
        k=inputs.k,
        v=inputs.v,
        angles=inputs.angles,
        q_norm=inputs.q_norm,
        k_norm=inputs.k_norm,
        v_norm=inputs.v_norm,
    )

    # Heads that share a task share its reads of the cache, but a single token must still occupy every thread.
    group = op.heads // op.kv_heads
    threads = thread_count(site.settings)
    fitting = [n for n in range(1, min(group, TASK_QUERIES) + 1) if group % n == 0 and op.heads // n >= threads]
    heads = max(fitting, default=1)
    rows = min(TASK_QUERIES // heads, 32)
    attend = launch(
        Native("attention.c", "attend", defines),
        (PerRows(rows), op.heads // heads),
        cache=cache,
        queries=queries,
        out=site.outputs.out,
        tokens=rows,
        heads_per_task=heads,
        window=op.window or 0,
        causal=op.causal,
    )
    return [store, attend]
