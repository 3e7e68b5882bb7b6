"""The launches of `kernels/convolve.c` and `kernels/delta_net.c`."""

from __future__ import annotations

import math
from functools import partial

from infer.kernels import STEP, Candidate, Launch, Operand, PerRows, Site
from infer.ops import Convolve, DeltaNet
from infer.ops.recurrent import L2_EPS
from infer.tensor import Scratch
from infer_cpu.native import ACTIVATIONS, Defines, Native

_GATES_BYTES = 16


def recurrent_candidates(lanes: int) -> list[Candidate]:
    def known_activation(site: Site[Convolve]) -> bool:
        return site.op.activation in (None, *ACTIVATIONS)

    def whole_vectors(site: Site[DeltaNet]) -> bool:
        return site.op.value_dim % lanes == 0

    native = partial(Candidate, rank=10, native=True)
    return [
        native("vector convolution", Convolve, _convolve, accepts=known_activation, options=frozenset({"activation"})),
        native("delta strips", DeltaNet, partial(_delta_net, lanes), accepts=whole_vectors, page_order="in strips"),
    ]


def _convolve(site: Site[Convolve]) -> list[Launch]:
    op, width = site.op, site.inputs[0].spec.width
    activation = [("ACTIVATION", ACTIVATIONS[op.activation].upper())] if op.activation else []
    defines: Defines = ("TAPS", op.taps), *activation
    arguments = STEP, *site.inputs, *site.outputs, width
    return [Launch(Native("convolve.c", name, defines), arguments, (1, PerRows())) for name in ("convolve", "remember")]


def _delta_net(lanes: int, site: Site[DeltaNet]) -> list[Launch]:
    op, (*inputs, slots) = site.op, site.inputs
    # Enough independent sums to hide the multipliers' latency, in a strip that is still small beside L1.
    vectors = op.value_dim // lanes
    wide = math.gcd(vectors, 2 if lanes > 4 else 4)
    sizes = ((name.upper(), int(getattr(op, name))) for name in ("key_heads", "value_heads", "key_dim", "value_dim"))
    defines: Defines = *sizes, ("TILED", int(op.tiled)), ("WIDE", wide), ("L2_EPS", f"{L2_EPS}f")
    gates = Operand("gates", Scratch(op.value_heads * _GATES_BYTES))
    scanning = STEP, inputs[0], gates, slots, *site.outputs
    return [
        Launch(Native("delta_net.c", "prepare", defines), (*inputs, gates), (1, PerRows())),
        Launch(Native("delta_net.c", "scan", defines), scanning, (1, op.value_heads * vectors // wide)),
    ]
