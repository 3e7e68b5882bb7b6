"""The CPU's answer to the kernel hook: native code for the hot ops, over the portable kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from infer.kernels import STEP, Candidate, Launch, Operand, PerRows, Site, portable
from infer.lang import Schedule
from infer.ops import AddNorm, GatedMatMul, LayerNorm, MatMul, RmsNorm, Rotate, Sums
from infer.tensor import Scratch
from infer_cpu.attention import attention_candidate
from infer_cpu.experts import expert_candidates
from infer_cpu.gelu import gelu_candidate
from infer_cpu.isa import Isa
from infer_cpu.latent import latent_candidates
from infer_cpu.native import ACTIVATIONS, BATCH, TILES, Native
from infer_cpu.panels import has_panels, in_both_orders, one_stream_rows, panel_kernel
from infer_cpu.recurrent import recurrent_candidates
from infer_cpu.structs import by_name, launch
from infer_cpu.threads import parts_for, thread_count
from infer_cpu.tiles import CodeTiles, quantized_bytes
from infer_cpu.topology import placement_here

_TABULATED_ROWS = 5
"""A quantised row and its tables of `subset_sums.h` take the room of this many rows."""
_ROW_TASKS = (1, PerRows())
"""The grid that has a task for each row."""


def candidates(isa: Isa) -> list[Candidate]:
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
        gelu_candidate(),
        *expert_candidates(isa.lanes),
        *latent_candidates(isa.lanes),
        *recurrent_candidates(isa.lanes),
        attention_candidate(isa.lanes),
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
    gated = f"gated_{ACTIVATIONS[site.op.activation]}" if isinstance(site.op, GatedMatMul) else None
    weights = _weights(site)
    kernels = [panel_kernel(matrix.spec, lanes, site.settings) for matrix in weights]
    tabulate = any(_has_one_bit(matrix) and kernel.takes_int8 for matrix, kernel in zip(weights, kernels, strict=True))
    chunks = Operand("chunks", Scratch((_TABULATED_ROWS if tabulate else 1) * quantized_bytes(columns)))
    panels = [math.ceil(matrix.spec.rows / (lanes * TILES)) for matrix in weights]
    outputs = [site.outputs.out] * 2 if gated else site.outputs.products
    threads = thread_count(site.settings)
    # A node's threads take neighbouring tasks, so its shares of all the matrices are listed together.
    by_node = zip(*map(placement_here(threads).shares, panels), strict=True)
    matrices = [
        {
            "panel": kernel.code,
            "weights": matrix,
            "tile_bytes": kernel.tile_bytes,
            "outputs": matrix.spec.rows,
            "first_panel": share.start,
            "panels": len(share),
            "input": chunks if kernel.takes_int8 else x,
            "out": out,
        }
        for shares in by_node
        for matrix, kernel, share, out in zip(weights, kernels, shares, outputs, strict=True)
    ]
    tasks = panels[0] if gated else sum(panels)
    parts = parts_for(tasks, threads, TILES)
    product = launch(
        Native("matmul.c", gated or "matmul"),
        (PerRows(BATCH), tasks * parts),
        step=STEP,
        columns=columns,
        one_stream_rows=one_stream_rows(kernels, one_stream),
        parts=parts,
        # Above two rows, a part reads less than a whole panel but computes as long. No thread should get two.
        few_rows_parts=min(parts, _parts_within(tasks, threads)),
        matrices=matrices,
    )
    if not any(kernel.takes_int8 for kernel in kernels):
        return [product]
    quantize = launch(
        Native("matmul.c", "quantize"),
        _ROW_TASKS,
        step=STEP,
        x=x,
        out=chunks,
        columns=columns,
        wide_codes=any(kernel.wide_codes for kernel in kernels),
        tabulate=tabulate,
    )
    return [quantize, product]


def _has_one_bit(matrix: Operand[Any]) -> bool:
    layout = matrix.spec.layout
    return isinstance(layout, CodeTiles) and layout.defines["BITS"] == 1


def _parts_within(tasks: int, threads: int) -> int:
    """The largest power of two by which the tasks can be multiplied without outnumbering the threads."""
    return 1 << max(threads // tasks, 1).bit_length() - 1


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
