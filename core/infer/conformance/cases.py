"""Ops at awkward sizes: the cases that conformance runs on every candidate of every backend."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace

from infer import ops
from infer.formats import Format
from infer.ops.cases import Cached, Case, Weights
from infer.ops.elementwise import exact_gelu, gelu, silu, soft_cap
from infer.ops.gather import EmbedTokenTypes, SelectFirst
from infer.ops.pooling import Maximum, Ordinal, RootOfCount
from infer.tensor import Rows, Slots, Vector


def format_cases(format: Format) -> Iterator[Case]:
    """A format's cases have an odd number of blocks in a row, and rows that fill no tile."""
    columns = 3 * format.weights if format.weights > 64 else 19 * max(format.weights, 32)
    yield Case(f"matmul/{format.name}", ops.MatMul(), (Rows(columns), Weights(77, columns, format)), (1, 67))
    for multiplied in (True, False):
        yield Case(f"embed/{format.name}", ops.Embed(columns), (Weights(77, columns, format, multiplied),))
    if format.weights == 1:
        yield Case(f"matmul/{format.name}", ops.MatMul(), (Rows(33), Weights(31, 33, format)))


def mixed_cases(formats: Sequence[Format]) -> Iterator[Case]:
    """These cases have several formats in one launch, over rows too long for a workgroup to hold."""
    named = {format.name: format for format in formats}
    if {"Q4_K", "Q6_K", "Q8_0", "F16"} <= named.keys():
        qkv = Weights(65, 1792, named["Q4_K"]), Weights(9, 1792, named["Q6_K"]), Weights(31, 1792, named["Q8_0"])
        yield Case("matmul/packed", ops.MatMul(), (Rows(1792), *qkv), (7, 67))
        gate_and_up = Weights(70, 256, named["Q4_K"]), Weights(70, 256, named["Q6_K"])
        yield Case("matmul/gated", ops.GatedMatMul(silu), (Rows(256), *gate_and_up), (1, 67))
        gate_and_up = Weights(33, 96, named["Q8_0"]), Weights(33, 96, named["F16"])
        yield Case("matmul/gated", ops.GatedMatMul(gelu), (Rows(96), *gate_and_up), (7,))

        def experts(op: ops.Experts, chosen: int, width: int, inner: int, formats: str, *max_rows: int) -> Case:
            gate, up, down = (named[name] for name in formats.split())
            stacks = Weights(op.count * inner, width, gate), Weights(op.count * inner, width, up)
            inputs = Rows(width), Rows(2 * chosen), *stacks, Weights(op.count * width, inner, down)
            return Case("experts", op, inputs, max_rows)

        yield experts(ops.Experts(silu, 11), 3, 256, 96, "Q4_K Q6_K Q8_0", 1, 37)
        yield experts(ops.Experts(gelu, 3, first=1), 2, 64, 32, "F16 F16 F16", 7, 67)
        yield experts(ops.Experts(silu, 2), 1, 33, 5, "F16 F16 F16", 5)
        clamped = ops.Experts(ops.Gating(ops.clamped_swiglu, (1.702, 2.0)), 3, first=1)
        unbiased = experts(clamped, 2, 96, 32, "Q8_0 Q8_0 Q8_0", 1, 37)
        yield replace(unbiased, name="experts/biased", inputs=(*unbiased.inputs, Vector(3 * (2 * 32 + 96))))
        yield Case("gather", ops.Interpolate(3, 160), (Rows(2), Weights(9, 160, named["F16"], multiplied=False)))
        yield Case("gather", EmbedTokenTypes(33), (Weights(2, 33, named["F16"], multiplied=False),))


def plain_cases() -> Iterator[Case]:
    for width, size in ((1, 1), (93, 31), (257, 257), (548, 548), (624, 48)):
        yield Case("rms_norm", ops.RmsNorm(1e-3), (Rows(width), Vector(size)))
    yield Case("add_norm", ops.AddNorm(1e-3), (Rows(33), Rows(33), Vector(33)))
    yield Case("add_norm", ops.AddNorm(1e-3), (Rows(257), Rows(257), Vector(257), Vector(257)))
    yield Case("add_norm", ops.AddNorm(1e-3), (Rows(548), Rows(548), Vector(548), Vector(548)))
    yield Case("elementwise", ops.Elementwise(operator.add), (Rows(4099), Vector(4099)))
    yield from (Case("elementwise", ops.Elementwise(operator.mul), (Rows(1), Rows(width))) for width in (33, 548))
    yield from (Case("elementwise", ops.Elementwise(each), (Rows(257),)) for each in (silu, gelu, exact_gelu))
    yield Case("elementwise", ops.Elementwise(soft_cap, (0.5,)), (Rows(257),))
    yield Case("layer_norm", ops.LayerNorm(1e-3), (Rows(257), Vector(257), Vector(257)))
    yield Case("rope", ops.Angles(1.1), (Vector(33),))
    yield Case("rope", ops.Angles(axes=(0, 1, 2, 0, 1, 0, 0)), (Vector(7),))
    yield Case("rope", ops.Rotate(12, adjacent=True), (Rows(36), Rows(8)))
    yield Case("rope", ops.Rotate(132, adjacent=False), (Rows(264), Rows(132)))
    yield Case("gather", ops.Select(), (Rows(257),))
    yield Case("gather", ops.Concatenate(), (Rows(4099), Rows(31)))
    yield from (Case("gather", op, (Rows(131),)) for op in (ops.Select(4), ops.Average(), ops.Slice(7, 33)))
    yield from (Case("gather", op, (Rows(131),)) for op in (SelectFirst(), Maximum(), RootOfCount(), Ordinal()))
    yield from (Case("gather", ops.Overlay(adds), (Rows(131), Rows(131))) for adds in (False, True))
    yield Case("route", ops.Route(8), (Rows(257),))
    yield Case("route", ops.Route(2, normalize=False), (Rows(2),))
    yield Case("route", ops.Route(3, sigmoid=True, eps=1e-6, scale=2.5), (Rows(33), Vector(33)))
    by_best_two = ops.Route(4, sigmoid=True, groups=5, chosen_groups=2, best_two=True)
    yield Case("route/groups", by_best_two, (Rows(35), Vector(35)))
    yield Case("route/groups", ops.Route(6, normalize=False, groups=8, chosen_groups=3), (Rows(160),))
    yield from (Case("route", ops.Mix(), (Rows(3 * width), Rows(6), Vector(3))) for width in (257, 548))
    yield Case("convolve", ops.Convolve(4, silu), (Rows(531), Vector(4 * 531), Slots(3 * 531)), (1, 67))
    yield Case("convolve", ops.Convolve(3), (Rows(33), Vector(3 * 33), Slots(2 * 33), Vector(33)), (2,))

    def delta_net(op: ops.DeltaNet, *max_rows: int) -> Case:
        heads = op.value_heads
        qkv = Rows(2 * op.key_heads * op.key_dim + heads * op.value_dim)
        inputs = qkv, Rows(heads), Rows(heads), Vector(heads), Vector(heads), Slots(op.state_width)
        return Case("delta_net", op, inputs, max_rows)

    yield delta_net(ops.DeltaNet(2, 4, 128, 128, tiled=True), 1, 67)
    yield delta_net(ops.DeltaNet(2, 6, 16, 48, tiled=False), 7)
    yield delta_net(ops.DeltaNet(1, 1, 5, 3, tiled=False), 7)

    def mamba2(op: ops.Mamba2, max_rows: int) -> Case:
        by_head = Vector(op.heads)
        inputs = Rows(op.channels), Rows(op.heads), by_head, by_head, by_head, Slots(op.state_width)
        return Case("mamba2", op, inputs, (max_rows,))

    yield mamba2(ops.Mamba2(4, 64, 128, groups=2), 35)
    yield mamba2(ops.Mamba2(3, 5, 35, groups=1, min_step=0.5, max_step=2.0), 7)
    yield Case("pick", ops.Sample(), (Rows(2081), Rows(66)), (7,))

    def attention(name: str, op: ops.Attend, pairs: int, *max_rows: int, kv_dtype: str | None = None) -> Case:
        kv = op.kv_heads * op.head_dim
        cache = Cached(kv, op.head_dim, kv_dtype)
        angles = [Rows(2 * pairs)] if op.rotary else []
        norms = [Vector(op.head_dim)] * 2 if op.rotary and op.rotary.eps is not None else []
        inputs = Rows(op.heads * op.head_dim), Rows(kv), Rows(kv), cache, cache
        sinks = [Vector(op.heads)] if op.sinks else []
        return Case(name, op, (*inputs, *sinks, *angles, *norms), max_rows)

    normed = ops.Rotary(ops.Rotate(48, adjacent=False), 1e-3)
    adjacent = ops.Rotary(ops.Rotate(16, adjacent=True))
    yield attention("attention", ops.Attend(6, 2, 48, 0.1, None, 0, normed), 24, 1, 67)
    yield attention("attention", ops.Attend(2, 1, 6, 0.3, None, 0), 0, 67)
    yield attention("attention", ops.Attend(1, 1, 256, 0.06, None, 0), 0, 7)
    # More pages than a GPU has splits of the context.
    yield replace(attention("attention/deep", ops.Attend(1, 1, 8, 0.3, None, 0), 0, 8), pages=32)
    yield attention("attention/window", ops.Attend(2, 2, 16, 0.2, 9, 1, adjacent), 4, 7, 67)
    unnormed = attention("attention/window", ops.Attend(2, 1, 16, 0.2, 70, 1, replace(adjacent, eps=1e-3)), 4, 1, 7)
    yield replace(unnormed, inputs=(*unnormed.inputs, Vector(16)))  # With a norm for the values.
    # Heads of several runs, of one long run, and of one that does not fill its words.
    runs = ops.Attend(4, 2, 64, 0.1, None, 0, ops.Rotary(ops.Rotate(64, adjacent=False), 1e-3))
    yield attention("attention/q8", runs, 32, 9, kv_dtype="q8")
    yield attention("attention/q8", ops.Attend(2, 2, 6, 0.3, None, 0), 0, 9, kv_dtype="q8")
    yield attention("attention/q4", runs, 32, 1, kv_dtype="q4")
    yield attention("attention/q4", ops.Attend(1, 1, 40, 0.2, 9, 1), 0, 9, kv_dtype="q4")
    # Scores lie near 100, far above the cap.
    yield attention("attention/soft_cap", ops.Attend(2, 1, 16, 25.0, None, 0, cap=50.0), 0, 7, 9)
    yield attention("attention/sinks", ops.Attend(4, 2, 16, 0.2, 70, 1, adjacent, sinks=True), 4, 1, 67)
    yield attention("attention/images", ops.Attend(2, 1, 16, 0.2, 9, 1, bidirectional_images=True), 0, 7, 67)
    yield attention("attention/both_ways", ops.Attend(2, 2, 72, 0.1, None, 0, causal=False), 0, 67)
    yield attention("attention/both_ways", ops.Attend(2, 1, 16, 0.2, 9, 0, causal=False), 0, 19)
