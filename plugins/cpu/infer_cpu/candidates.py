"""The CPU's answer to the kernel hook: native code for the hot ops, over the portable kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from infer.kernels import STEP, Candidate, Launch, Operand, PerRows, Site, portable
from infer.lang import Element, Schedule
from infer.ops import AddNorm, Attend, GatedMatMul, LayerNorm, MatMul, RmsNorm, Rotate
from infer.ops.sums import RUN, Sums
from infer.tensor import Scratch
from infer_cpu.experts import expert_candidates
from infer_cpu.isa import Isa
from infer_cpu.native import ACTIVATIONS, BATCH, TASK_QUERIES, TILES, Defines, Native
from infer_cpu.panels import has_panels, in_both_orders, one_stream_rows, panels_of
from infer_cpu.recurrent import recurrent_candidates
from infer_cpu.threads import thread_count
from infer_cpu.tiles import quantized_bytes

_LARGEST_HEAD = 1024


def candidates(isa: Isa) -> list[Candidate]:
    def fills_a_vector(site: Site[Attend]) -> bool:
        element = site.inputs[3].spec.element
        return isa.lanes <= site.op.head_dim <= _LARGEST_HEAD and (isinstance(element, Element) or element.run == 32)

    native, matmul = partial(Candidate, rank=10, native=True), partial(_matmul, lanes=isa.lanes)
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
            options=frozenset({"rotary", "cap", "causal"}),
        ),
    ]


def _in_panels(site: Site[Any]) -> bool:
    return all(has_panels(matrix.spec) for matrix in site.inputs[1:])


def _gates_in_panels(site: Site[GatedMatMul]) -> bool:
    return _in_panels(site) and site.op.activation in ACTIVATIONS


def _matmul(site: Site[MatMul | GatedMatMul], lanes: int, one_stream: bool) -> Sequence[Launch]:
    x, *matrices = site.inputs
    columns = x.spec.width
    chunks = Operand("chunks", Scratch(quantized_bytes(columns)))
    gated = f"gated_{ACTIVATIONS[site.op.activation]}" if isinstance(site.op, GatedMatMul) else None

    ways = [panels_of(matrix.spec, lanes, site.settings) for matrix in matrices]
    arguments: list[object] = [STEP, columns, one_stream_rows(ways, one_stream)]
    panels = []
    for matrix, how, out in zip(matrices, ways, site.outputs * 2 if gated else site.outputs, strict=True):
        panels.append(math.ceil(matrix.spec.rows / (lanes * TILES)))
        arguments += (
            how.code,
            matrix,
            how.tile_bytes,
            matrix.spec.rows,
            panels[-1],
            chunks if how.takes_int8 else x,
            out,
        )

    grid = PerRows(BATCH), panels[0] if gated else sum(panels)
    product = Launch(Native("matmul.c", gated or "matmul"), tuple(arguments), grid)
    quantize = Launch(Native("matmul.c", "quantize"), (STEP, x, chunks, columns), (1, PerRows()))
    return [quantize, product] if chunks in arguments else [product]


def _rms_norm(site: Site[RmsNorm]) -> Sequence[Launch]:
    widths = (operand.spec.width for operand in site.inputs)
    arguments = *site.inputs, *site.outputs, *widths, float(site.op.eps)
    return [Launch(Native("norm.c", "rms_norm"), arguments, (1, PerRows()))]


def _add_norm(site: Site[AddNorm]) -> Sequence[Launch]:
    arguments = *(*site.inputs, 0)[:4], *site.outputs, site.inputs[0].spec.width, float(site.op.eps)
    return [Launch(Native("norm.c", "add_norm"), arguments, (1, PerRows()))]


def _layer_norm(site: Site[LayerNorm]) -> Sequence[Launch]:
    arguments = *site.inputs, *site.outputs, site.inputs[0].spec.width, float(site.op.eps)
    return [Launch(Native("norm.c", "layer_norm"), arguments, (1, PerRows()))]


def _rotate(site: Site[Rotate]) -> Sequence[Launch]:
    width, turning = (operand.spec.width for operand in site.inputs)
    arguments = *site.inputs, *site.outputs, width, site.op.head_dim, turning // 2, int(site.op.adjacent)
    return [Launch(Native("rotate.c", "rotate"), arguments, (1, PerRows()))]


def _sums(site: Site[Sums], streams: int, ahead: int) -> Sequence[Launch]:
    runs, code = site.outputs[0].spec.width, Native("sums.c", "sums", (("RUN", RUN),))
    return [Launch(code, (*site.inputs, *site.outputs, runs, streams, ahead), (math.ceil(runs / streams), 1))]


def _attention(site: Site[Attend]) -> Sequence[Launch]:
    op, rotary = site.op, site.op.rotary
    q, k, v, keys, values, *extra = site.inputs
    cap = [("CAP", f"{float(op.cap)}f")] if op.cap else []
    element = keys.spec.element
    bits = 8 * element.nbytes if isinstance(element, Element) else element.bits
    defines: Defines = ("HEAD_DIM", op.head_dim), ("CACHE_BITS", bits), *cap
    cache = STEP, keys, values, op.kind, op.heads, op.kv_heads
    queries = Operand("queries", Scratch(q.spec.row_bytes))

    rows = 16
    turning = (extra[0].spec.width // 2, int(rotary.rotate.adjacent)) if rotary else (0, 0)
    scalars = float(op.scale), float((rotary and rotary.eps) or 0)
    arguments = *cache, queries, rows, *turning, *scalars, q, k, v, *extra, *[0] * (3 - len(extra))
    store = Launch(Native("attention.c", "store_heads", defines), arguments, (PerRows(rows), op.kv_heads))

    # Heads that share a task share its reads of the cache, but a single token must still occupy every thread.
    group, threads = op.heads // op.kv_heads, thread_count(site.settings)
    fitting = [n for n in range(1, min(group, TASK_QUERIES) + 1) if group % n == 0 and op.heads // n >= threads]
    heads = max(fitting, default=1)
    rows = min(TASK_QUERIES // heads, 32)
    arguments = *cache, queries, *site.outputs, rows, heads, op.window or 0, int(op.causal)
    return [store, Launch(Native("attention.c", "attend", defines), arguments, (PerRows(rows), op.heads // heads))]
