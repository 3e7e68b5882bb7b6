"""The launches of `kernels/experts.c`."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from infer.kernels import STEP, Candidate, Launch, Operand, PerRows, Site
from infer.ops import Experts, Gating, clamped_swiglu
from infer.tensor import Scratch
from infer_cpu.native import ACTIVATIONS, TILES, Native
from infer_cpu.panels import has_panels, in_both_orders, one_stream_rows, panel_kernel
from infer_cpu.structs import launch, size_of
from infer_cpu.tiles import quantized_bytes

_HIDDEN_TERMS = 2
"""Rows of int8 for a row inside an expert, 1 or 2. The rounding of one alone exceeds conformance's tolerance."""
_MOST_EXPERTS = 2**16
"""The most experts whose choices can be counted in a thread's scratch memory."""


def expert_candidates(lanes: int) -> list[Candidate]:
    def accepts(site: Site[Experts]) -> bool:
        _, width, inner = site.op.sizes(site)
        return (
            all(has_panels(stack.spec) for stack in (site.inputs.gates, site.inputs.ups, site.inputs.downs))
            and width % lanes == inner % lanes == 0
            and _gating_name(site.op) is not None
            and site.op.count <= _MOST_EXPERTS
        )

    plan = partial(_experts, lanes=lanes)
    options = frozenset({"first", "gating", "biases"})
    candidate = Candidate("sorted experts", Experts, plan, rank=10, accepts=accepts, native=True, options=options)
    return [in_both_orders(candidate, lanes)]


def _gating_name(op: Experts) -> str | None:
    """The name that `experts.c` has for the way that the op joins gate and up, if it has that way."""
    if isinstance(op.activation, Gating):
        return "clamped_swiglu" if op.activation.formula is clamped_swiglu else None
    return ACTIVATIONS.get(op.activation)


def _experts(site: Site[Experts], lanes: int, one_stream: bool) -> list[Launch]:
    op = site.op
    inputs = site.inputs
    chosen, width, inner = op.sizes(site)
    bias_starts = dict(zip((inputs.gates, inputs.ups, inputs.downs), op.bias_starts(site), strict=True))
    alpha, limit = op.activation.constants if isinstance(op.activation, Gating) else (0, 0)

    def scratch(name: str, nbytes: int) -> Operand[Scratch]:
        """Temporary memory, with `nbytes` for each of a row's choices."""
        return Operand(name, Scratch(chosen * nbytes))

    order = {"entries": scratch("order", size_of("experts.c", "Entry")), "chosen": chosen, "experts": op.count}

    def run(symbol: str, grid: tuple[int, int | PerRows], **fields: object) -> Launch:
        return launch(Native("experts.c", symbol), grid, order=order, **fields)

    def stage(symbol: str, source: dict[str, object], out: object, *stacks: Operand[Any]) -> Launch:
        outputs = stacks[0].spec.rows // op.count
        panels = math.ceil(outputs / (lanes * TILES))
        kernels = [panel_kernel(stack.spec, lanes, site.settings) for stack in stacks]
        return run(
            symbol,
            (chosen * panels, PerRows()),
            input=source,
            out=out,
            outputs=outputs,
            panels=panels,
            step=STEP,
            one_stream_rows=one_stream_rows(kernels, one_stream),
            biases=inputs.biases,
            bias_stride=2 * inner + width,
            alpha=alpha,
            limit=limit,
            stacks=[
                {
                    "panel": each.code,
                    "weights": stack,
                    "tile_bytes": each.tile_bytes,
                    "takes_int8": each.takes_int8,
                    "bias_start": bias_starts[stack],
                }
                for stack, each in zip(stacks, kernels, strict=True)
            ],
        )

    # Each stage's input is kept as floats, as int8 chunks, or as both, according to what its matrices take.
    gate, up, down = (
        panel_kernel(each.spec, lanes, site.settings) for each in (inputs.gates, inputs.ups, inputs.downs)
    )
    is_int8 = [gate.takes_int8, up.takes_int8]
    scattered: dict[str, object] = {
        "floats": None if all(is_int8) else scratch("scattered", 4 * width),
        "chunks": scratch("scattered chunks", quantized_bytes(width)) if any(is_int8) else None,
        "columns": width,
        "wide_codes": gate.wide_codes or up.wide_codes,
        "terms": 1,
    }
    hidden_bytes = _HIDDEN_TERMS * quantized_bytes(inner)
    hidden: dict[str, object] = {
        "floats": scratch("hidden", 4 * inner),
        "chunks": scratch("hidden chunks", hidden_bytes) if down.takes_int8 else None,
        "columns": inner,
        "wide_codes": down.wide_codes,
        "terms": _HIDDEN_TERMS,
    }
    return [
        run("sort", (1, 1), step=STEP, routing=inputs.routing, first_expert=op.first),
        run("scatter", (1, PerRows()), input=scattered, x=inputs.x),
        stage(f"gated_{_gating_name(op)}", scattered, hidden["floats"], inputs.gates, inputs.ups),
        *([run("quantize", (1, PerRows()), input=hidden)] if hidden["chunks"] else []),
        stage("down", hidden, site.outputs.out, inputs.downs),
    ]
