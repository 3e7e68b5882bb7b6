"""Ops at awkward sizes: the cases that conformance runs on every candidate of every backend."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace

from infer.formats import Format
from infer.ops import (
    AddNorm,
    Angles,
    Attend,
    Average,
    Concatenate,
    Convolve,
    DeltaNet,
    Elementwise,
    Embed,
    Experts,
    GatedMatMul,
    Interpolate,
    LayerNorm,
    MatMul,
    Mix,
    Overlay,
    RmsNorm,
    Rotary,
    Rotate,
    Route,
    Select,
    Slice,
    TopK,
)
from infer.ops.cases import Cached, Case, Weights
from infer.ops.elementwise import exact_gelu, gelu, silu, soft_cap
from infer.tensor import Rows, Slots, Vector


def format_cases(format: Format) -> Iterator[Case]:
    """An odd number of blocks in a row, and rows that fill no tile."""
    columns = 3 * format.weights if format.weights > 64 else 19 * max(format.weights, 32)
    yield Case(f"matmul/{format.name}", MatMul(), (Rows(columns), Weights(77, columns, format)), (1, 67))
    for multiplied in (True, False):
        yield Case(f"embed/{format.name}", Embed(columns), (Weights(77, columns, format, multiplied),))
    if format.weights == 1:
        yield Case(f"matmul/{format.name}", MatMul(), (Rows(33), Weights(31, 33, format)))


def mixed_cases(formats: Sequence[Format]) -> Iterator[Case]:
    """Several formats in one launch, over rows too long for a workgroup to hold."""
    named = {format.name: format for format in formats}
    if {"Q4_K", "Q6_K", "Q8_0", "F16"} <= named.keys():
        q, k, v = Weights(65, 1792, named["Q4_K"]), Weights(9, 1792, named["Q6_K"]), Weights(31, 1792, named["Q8_0"])
        yield Case("matmul/packed", MatMul(), (Rows(1792), q, k, v), (7, 67))
        gate, up = Weights(70, 256, named["Q4_K"]), Weights(70, 256, named["Q6_K"])
        yield Case("matmul/gated", GatedMatMul(silu), (Rows(256), gate, up), (1, 67))
        gate, up = Weights(33, 96, named["Q8_0"]), Weights(33, 96, named["F16"])
        yield Case("matmul/gated", GatedMatMul(gelu), (Rows(96), gate, up), (7,))

        def experts(op: Experts, chosen: int, width: int, inner: int, formats: str, *max_rows: int) -> Case:
            gate, up, down = (named[name] for name in formats.split())
            stacks = Weights(op.count * inner, width, gate), Weights(op.count * inner, width, up)
            inputs = Rows(width), Rows(2 * chosen), *stacks, Weights(op.count * width, inner, down)
            return Case("experts", op, inputs, max_rows)

        yield experts(Experts(silu, 11), 3, 256, 96, "Q4_K Q6_K Q8_0", 1, 37)
        yield experts(Experts(gelu, 3, first=1), 2, 64, 32, "F16 F16 F16", 7, 67)
        yield experts(Experts(silu, 2), 1, 33, 5, "F16 F16 F16", 5)
        yield Case("gather", Interpolate(3, 160), (Rows(2), Weights(9, 160, named["F16"], multiplied=False)))


def plain_cases() -> Iterator[Case]:
    for width, size in ((1, 1), (93, 31), (257, 257)):
        yield Case("rms_norm", RmsNorm(1e-3), (Rows(width), Vector(size)))
    yield Case("add_norm", AddNorm(1e-3), (Rows(33), Rows(33), Vector(33)))
    yield Case("add_norm", AddNorm(1e-3), (Rows(257), Rows(257), Vector(257), Vector(257)))
    yield Case("elementwise", Elementwise(operator.add), (Rows(4099), Vector(4099)))
    yield Case("elementwise", Elementwise(operator.mul), (Rows(1), Rows(33)))
    for op in (Elementwise(silu), Elementwise(gelu), Elementwise(exact_gelu), Elementwise(soft_cap, (0.5,))):
        yield Case("elementwise", op, (Rows(257),))
    yield Case("layer_norm", LayerNorm(1e-3), (Rows(257), Vector(257), Vector(257)))
    yield Case("rope", Angles(1.1), (Vector(33),))
    yield Case("rope", Angles(axes=(0, 1, 2, 0, 1, 0, 0)), (Vector(7),))
    yield Case("rope", Rotate(12, adjacent=True), (Rows(36), Rows(8)))
    yield Case("rope", Rotate(132, adjacent=False), (Rows(264), Rows(132)))
    yield Case("gather", Select(), (Rows(257),))
    yield Case("gather", Concatenate(), (Rows(4099), Rows(31)))
    yield from (Case("gather", op, (Rows(131),)) for op in (Select(4), Average(), Slice(7, 33)))
    yield from (Case("gather", Overlay(adds), (Rows(131), Rows(131))) for adds in (False, True))
    yield Case("route", Route(8), (Rows(257),))
    yield Case("route", Route(2, normalize=False), (Rows(2),))
    yield Case("route", Route(3, sigmoid=True, eps=1e-6, scale=2.5), (Rows(33), Vector(33)))
    yield Case("route", Mix(), (Rows(3 * 257), Rows(6), Vector(3)))
    yield Case("convolve", Convolve(4, silu), (Rows(531), Vector(4 * 531), Slots(3 * 531)), (1, 67))
    yield Case("convolve", Convolve(3), (Rows(33), Vector(3 * 33), Slots(2 * 33)), (2,))

    def delta_net(op: DeltaNet, *max_rows: int) -> Case:
        qkv, heads = Rows(2 * op.key_heads * op.key_dim + op.value_heads * op.value_dim), op.value_heads
        inputs = qkv, Rows(heads), Rows(heads), Vector(heads), Vector(heads), Slots(op.state_width)
        return Case("delta_net", op, inputs, max_rows)

    yield delta_net(DeltaNet(2, 4, 128, 128, tiled=True), 1, 67)
    yield delta_net(DeltaNet(2, 6, 16, 48, tiled=False), 7)
    yield delta_net(DeltaNet(1, 1, 5, 3, tiled=False), 7)
    yield Case("pick", TopK(), (Rows(2081),))

    def attention(name: str, op: Attend, pairs: int, *max_rows: int, kv_dtype: str | None = None) -> Case:
        q, kv = op.heads * op.head_dim, op.kv_heads * op.head_dim
        extra: list[Rows | Vector] = (
            [Rows(2 * pairs), *[Vector(op.head_dim)] * 2 * (op.rotary.eps is not None)] if op.rotary else []
        )
        cache = Cached(kv, op.head_dim, kv_dtype)
        return Case(name, op, (Rows(q), Rows(kv), Rows(kv), cache, cache, *extra), max_rows)

    normed, adjacent = Rotary(Rotate(48, adjacent=False), 1e-3), Rotary(Rotate(16, adjacent=True))
    yield attention("attention", Attend(6, 2, 48, 0.1, None, 0, normed), 24, 1, 67)
    yield attention("attention", Attend(2, 1, 6, 0.3, None, 0), 0, 67)
    yield attention("attention", Attend(1, 1, 256, 0.06, None, 0), 0, 7)
    # More pages than a GPU has splits of the context.
    yield replace(attention("attention/deep", Attend(1, 1, 8, 0.3, None, 0), 0, 8), pages=32)
    yield attention("attention/window", Attend(2, 2, 16, 0.2, 9, 1, adjacent), 4, 7, 67)
    # Heads of several runs, of one long run, and of one that does not fill its words.
    runs = Attend(4, 2, 64, 0.1, None, 0, Rotary(Rotate(64, adjacent=False), 1e-3))
    yield attention("attention/q8", runs, 32, 9, kv_dtype="q8")
    yield attention("attention/q8", Attend(2, 2, 6, 0.3, None, 0), 0, 9, kv_dtype="q8")
    yield attention("attention/q4", runs, 32, 1, kv_dtype="q4")
    yield attention("attention/q4", Attend(1, 1, 40, 0.2, 9, 1), 0, 9, kv_dtype="q4")
    # Scores lie near 100, far above the cap.
    yield attention("attention/soft_cap", Attend(2, 1, 16, 25.0, None, 0, cap=50.0), 0, 7, 9)
    yield attention("attention/both_ways", Attend(2, 2, 72, 0.1, None, 0, causal=False), 0, 67)
    yield attention("attention/both_ways", Attend(2, 1, 16, 0.2, 9, 0, causal=False), 0, 19)
