"""The launches of `kernels/convolve.c`, `kernels/delta_net.c` and `kernels/mamba2.c`."""

from __future__ import annotations

import math
from functools import partial

from infer.kernels import STEP, Candidate, Launch, Operand, PerRows, Site
from infer.ops import L2_EPS, Convolve, DeltaNet, Mamba2
from infer.tensor import Scratch
from infer_cpu.native import ACTIVATIONS, Defines, Native
from infer_cpu.structs import by_name, launch, size_of
from infer_cpu.threads import parts_for, thread_count

_LOG_ROWS = 8
_LINE_FLOATS = 16
_MOST_CHANNELS = 512
"""The most that one task convolves, so that its weights and its last inputs stay in L1."""
_MOST_STRIP_VECTORS = 4
"""These have enough independent sums to hide the multipliers' latency, and those sums still fit in 16 registers."""
_MOST_STRIP_FLOATS = 4096
"""Half of the smallest L1."""


def recurrent_candidates(lanes: int) -> list[Candidate]:
    def known_activation(site: Site[Convolve]) -> bool:
        return site.op.activation in (None, *ACTIVATIONS)

    def fills_strips(site: Site[DeltaNet | Mamba2]) -> bool:
        op = site.op
        _, _, columns = op.state_shape
        width: int = site.inputs.state.spec.width
        return columns % lanes == 0 and width == op.state_width + op.log * op.entry_width

    native = partial(Candidate, rank=10, native=True)
    in_strips = partial(native, accepts=fills_strips, page_order="in strips")
    convolution_options = frozenset({"activation", "bias", "log"})
    mamba_options = frozenset({"min_step", "max_step", "log"})
    return [
        native("vector convolution", Convolve, _convolve, accepts=known_activation, options=convolution_options),
        in_strips("delta strips", DeltaNet, partial(_delta_net, lanes), options=frozenset({"log"})),
        in_strips("Mamba-2 strips", Mamba2, partial(_mamba2, lanes), options=mamba_options),
    ]


def _convolve(site: Site[Convolve]) -> list[Launch]:
    op = site.op
    activation = [("ACTIVATION", ACTIVATIONS[op.activation].upper())] if op.activation else []
    defines: Defines = ("TAPS", op.taps), ("LOG", op.log), *activation
    width = site.inputs.x.spec.width
    threads = thread_count(site.settings)
    tasks = math.ceil(width / (_MOST_CHANNELS * threads)) * threads
    block = max(width // tasks // _LINE_FLOATS, 1) * _LINE_FLOATS
    fields = {"step": STEP, **by_name(site.inputs, site.outputs), "width": width, "block": block}
    return [launch(Native("convolve.c", "convolve", defines), (math.ceil(width / block), 1), **fields)]


def _strips(lanes: int, site: Site[DeltaNet | Mamba2]) -> tuple[int, Defines]:
    """How many strips a slot has, and the constants of `strips.h`. Strips are as wide as leaves every thread some."""
    op = site.op
    heads, rows, columns = op.state_shape
    vectors = columns // lanes
    wide = math.gcd(vectors, _MOST_STRIP_VECTORS)
    while wide > 2 and rows * wide * lanes > _MOST_STRIP_FLOATS:
        wide //= 2
    wide //= parts_for(heads * vectors // wide, thread_count(site.settings), wide)
    defines: Defines = ("WIDE", wide), ("STATE_ROWS", rows), ("STATE_FLOATS", op.state_width)
    return heads * vectors // wide, (*defines, ("LOG", op.log), ("ENTRY_FLOATS", op.entry_width))


def _delta_net(lanes: int, site: Site[DeltaNet]) -> list[Launch]:
    op = site.op
    inputs = site.inputs
    strips, defines = _strips(lanes, site)
    defines += ("KEY_HEADS", op.key_heads), ("VALUE_HEADS", op.value_heads), ("VALUE_DIM", op.value_dim)
    defines += ("TILED", int(op.tiled)), ("L2_EPS", f"{L2_EPS}f")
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
    fields = {"step": STEP, "qkv": inputs.qkv, "gates": gates, "slots": inputs.state}
    scan = launch(Native("delta_net.c", "scan", defines), (1, strips), **fields, out=site.outputs.out)
    return [prepare, scan, *_log_launches(site, Native("delta_net.c", "log_drafts", defines), **fields)]


def _mamba2(lanes: int, site: Site[Mamba2]) -> list[Launch]:
    op = site.op
    inputs = site.inputs
    strips, defines = _strips(lanes, site)
    defines += ("HEADS", op.heads), ("HEAD_DIM", op.head_dim), ("GROUPS", op.groups)
    scan = launch(
        Native("mamba2.c", "scan_mamba2", defines),
        (1, strips),
        step=STEP,
        **by_name(inputs, site.outputs),
        min_step=op.min_step,
        max_step=math.inf if op.max_step is None else op.max_step,
    )
    log = Native("mamba2.c", "log_inputs", defines)
    return [scan, *_log_launches(site, log, step=STEP, xbc=inputs.xbc, dt=inputs.dt, slots=inputs.state)]


def _log_launches(site: Site[DeltaNet | Mamba2], code: Native, **fields: object) -> list[Launch]:
    """The launch that logs the drafts, if a step can have any."""
    if not site.op.log or site.max_rows == 1:
        return []
    return [launch(code, (1, PerRows(_LOG_ROWS)), **fields, rows=_LOG_ROWS)]
