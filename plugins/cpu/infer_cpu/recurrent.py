"""The launches of `kernels/convolve.c` and `kernels/delta_net.c`."""

from __future__ import annotations

import math
from functools import partial

from infer.kernels import STEP, Candidate, Launch, Operand, PerRows, Site
from infer.ops import L2_EPS, Convolve, DeltaNet
from infer.tensor import Scratch
from infer_cpu.native import ACTIVATIONS, Defines, Native
from infer_cpu.structs import by_name, launch, size_of
from infer_cpu.threads import thread_count

_LOG_ROWS = 8
_CHANNEL_BLOCK = 128


def recurrent_candidates(lanes: int) -> list[Candidate]:
    def known_activation(site: Site[Convolve]) -> bool:
        return site.op.activation in (None, *ACTIVATIONS)

    def fills_vectors(site: Site[DeltaNet]) -> bool:
        return site.op.value_dim % lanes == 0

    native = partial(Candidate, rank=10, native=True, options=frozenset({"log"}))
    either = frozenset({"activation", "log"})
    return [
        native("vector convolution", Convolve, _convolve, accepts=known_activation, options=either),
        native("delta strips", DeltaNet, partial(_delta_net, lanes), accepts=fills_vectors, page_order="in strips"),
    ]


def _convolve(site: Site[Convolve]) -> list[Launch]:
    op = site.op
    activation = [("ACTIVATION", ACTIVATIONS[op.activation].upper())] if op.activation else []
    defines: Defines = ("TAPS", op.taps), ("LOG", op.log), *activation
    width = site.inputs.x.spec.width
    # With fewer rows than threads, the rows alone would leave some idle.
    threads = thread_count(site.settings)
    block = _CHANNEL_BLOCK if threads > max(site.max_rows, 2) else width
    fields = {"step": STEP, **by_name(site.inputs, site.outputs), "width": width, "block": block}
    grid = -(-width // block), PerRows()
    return [launch(Native("convolve.c", name, defines), grid, **fields) for name in ("convolve", "save_state")]


def _delta_net(lanes: int, site: Site[DeltaNet]) -> list[Launch]:
    op = site.op
    inputs = site.inputs
    # Enough independent sums to hide the multipliers' latency, in a strip that is still small beside L1.
    vectors = op.value_dim // lanes
    wide = math.gcd(vectors, 2 if lanes > 4 else 4)
    sizes = ((name.upper(), int(getattr(op, name))) for name in ("key_heads", "value_heads", "key_dim", "value_dim"))
    defines: Defines = *sizes, ("TILED", int(op.tiled)), ("WIDE", wide), ("L2_EPS", f"{L2_EPS}f")
    defines += ("LOG", op.log), ("ENTRY_FLOATS", op.entry_width)
    gates = Operand("gates", Scratch(op.value_heads * size_of("delta_net.c", "Gates")))
    prepare = launch(
        Native("delta_net.c", "prepare", defines),
        (1, PerRows()),
        qkv=inputs.qkv,
        a=inputs.a,
        b=inputs.b,
        rates=inputs.rates,
        time_biases=inputs.time_biases,
        gates=gates,
    )
    scan = launch(
        Native("delta_net.c", "scan", defines),
        (1, op.value_heads * vectors // wide),
        step=STEP,
        qkv=inputs.qkv,
        gates=gates,
        slots=inputs.state,
        out=site.outputs.out,
    )
    if not op.log or site.max_rows == 1:
        return [prepare, scan]
    log = launch(
        Native("delta_net.c", "log_drafts", defines),
        (1, PerRows(_LOG_ROWS)),
        step=STEP,
        qkv=inputs.qkv,
        gates=gates,
        slots=inputs.state,
        rows=_LOG_ROWS,
    )
    return [prepare, scan, log]
