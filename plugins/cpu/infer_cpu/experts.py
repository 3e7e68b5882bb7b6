"""The launches of `kernels/experts.c`."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from infer.kernels import STEP, Candidate, Launch, Operand, PerRows, Site
from infer.ops import Experts
from infer.tensor import Scratch
from infer_cpu.native import ACTIVATIONS, TILES, Native
from infer_cpu.panels import has_panels, in_both_orders, one_stream_rows, panels_of
from infer_cpu.tiles import quantized_bytes

_ENTRY_BYTES = 20
_HIDDEN_TERMS = 2
"""Rows of int8 for a row inside an expert, 1 or 2. The rounding of one alone exceeds conformance's tolerance."""
_MOST_EXPERTS = 2**16
"""A thread's own memory has room to count the choices of so many."""


def expert_candidates(lanes: int) -> list[Candidate]:
    def accepts(site: Site[Experts]) -> bool:
        op, (_, width, inner) = site.op, site.op.sizes(site)
        tiled = all(has_panels(stack.spec) for stack in site.inputs[2:])
        return (
            tiled and width % lanes == inner % lanes == 0 and op.activation in ACTIVATIONS and op.count <= _MOST_EXPERTS
        )

    plan = partial(_experts, lanes=lanes)
    candidate = Candidate(
        "sorted experts", Experts, plan, rank=10, accepts=accepts, native=True, options=frozenset({"first"})
    )
    return [in_both_orders(candidate, lanes)]


def _experts(site: Site[Experts], lanes: int, one_stream: bool) -> list[Launch]:
    op, settings = site.op, site.settings
    x, routing, gates, ups, downs = site.inputs
    chosen, width, inner = op.sizes(site)

    def scratch(name: str, nbytes: int, *, needed: bool = True) -> Operand[Scratch] | int:
        """So many bytes for each choice, or a null pointer."""
        return Operand(name, Scratch(chosen * nbytes)) if needed else 0

    order = scratch("order", _ENTRY_BYTES), chosen, op.count

    def launch(symbol: str, *arguments: object, grid: tuple[int, int | PerRows]) -> Launch:
        return Launch(Native("experts.c", symbol, (("ENTRY_BYTES", _ENTRY_BYTES),)), (*order, *arguments), grid)

    def stage(symbol: str, source: tuple[object, ...], out: object, *stacks: Operand[Any]) -> Launch:
        outputs = stacks[0].spec.rows // op.count
        panels = math.ceil(outputs / (lanes * TILES))
        ways = [panels_of(stack.spec, lanes, settings) for stack in stacks]
        arguments = [*source, out, outputs, panels, STEP, one_stream_rows(ways, one_stream)]
        for stack, how in zip(stacks, ways, strict=True):
            arguments += how.code, stack, how.tile_bytes, how.takes_int8
        return launch(symbol, *arguments, grid=(chosen * panels, PerRows()))

    *first, last = (panels_of(stack.spec, lanes, settings).takes_int8 for stack in (gates, ups, downs))
    floats = scratch("dealt", 4 * width, needed=not all(first))
    dealt = floats, scratch("dealt chunks", quantized_bytes(width), needed=any(first)), width, 1
    chunks = scratch("hidden chunks", _HIDDEN_TERMS * quantized_bytes(inner), needed=last)
    hidden = scratch("hidden", 4 * inner), chunks, inner, _HIDDEN_TERMS
    return [
        launch("sort", STEP, routing, op.first, grid=(1, 1)),
        launch("deal", *dealt, x, grid=(1, PerRows())),
        stage(f"gated_{ACTIVATIONS[op.activation]}", dealt, hidden[0], gates, ups),
        *([launch("quantize", *hidden, grid=(1, PerRows()))] if last else []),
        stage("down", hidden, site.outputs[0], downs),
    ]
