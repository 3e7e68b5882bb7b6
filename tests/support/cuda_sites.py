"""Ops with their shapes, for planning kernels without a model."""

from infer import lang, ops
from infer.gpu.layout import tuned_layout
from infer.kernels import Operand, Site
from infer.lang import Element
from infer.plugins import Plugins
from infer.settings import Settings
from infer.tensor import Matrix, Pages, Rows, Slots, Vector

FORMATS = Plugins().formats
WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD_DIM = 4096, 14336, 32, 8, 128  # Llama 3.1 8B
DECODE, FEW, PREFILL = 1, 8, 256


def silu(x):
    return x / (1.0 + lang.exp(lang.minimum(-x, 80.0)))


def site(op, inputs, widths, rows):
    operands = [Operand(f"x{n}", spec) for n, spec in enumerate([*inputs, *map(Rows, widths)])]
    return Site(op, tuple(operands[: len(inputs)]), tuple(operands[len(inputs) :]), rows, Settings())


def layout_of(format):
    return tuned_layout(FORMATS[format], permutes=True)


def product(op, columns, rows, *matrices):
    specs = [Matrix(outputs, columns, layout_of(format)) for outputs, format in matrices]
    return site(op, [Rows(columns), *specs], op.widths(columns, *(spec.rows for spec in specs)), rows)


def qkv(rows, format, values):
    return product(ops.MatMul(), WIDTH, rows, (WIDTH, format), (1024, format), (1024, values))


def gated(rows, format):
    return product(ops.GatedMatMul(silu), WIDTH, rows, *[(HIDDEN, format)] * 2)


def down(rows, format):
    return product(ops.MatMul(), HIDDEN, rows, (WIDTH, format))


def attention(rows):
    op = ops.Attend(HEADS, KV_HEADS, HEAD_DIM, HEAD_DIM**-0.5, None, 0, ops.Rotary(ops.Rotate(HEAD_DIM, True)))
    keys, pages = Rows(KV_HEADS * HEAD_DIM), Pages(KV_HEADS * HEAD_DIM, Element.F16)
    return site(op, [Rows(WIDTH), keys, keys, pages, pages, Rows(HEAD_DIM)], [WIDTH], rows)


def plain_attention(rows, heads, kv_heads, head_dim, **options):
    op = ops.Attend(heads, kv_heads, head_dim, head_dim**-0.5, None, 0, **options)
    keys, pages = Rows(kv_heads * head_dim), Pages(kv_heads * head_dim, Element.F16)
    return site(op, [Rows(heads * head_dim), keys, keys, pages, pages], [heads * head_dim], rows)


def experts(rows, formats=("Q4_K", "Q4_K", "Q6_K"), count=128, chosen=8, width=2048, inner=768):  # Qwen3-30B-A3B
    shapes = [(count * inner, width)] * 2 + [(count * width, inner)]
    stacks = [Matrix(*shape, layout_of(format)) for shape, format in zip(shapes, formats, strict=True)]
    return site(ops.Experts(silu, count), [Rows(width), Rows(2 * chosen), *stacks], [chosen * width], rows)


def delta_net(rows, key_heads=16, heads=48, dim=128):  # Bonsai 27B
    op = ops.DeltaNet(key_heads, heads, dim, dim, tiled=True)
    inputs = [Rows((2 * key_heads + heads) * dim), Rows(heads), Rows(heads), Vector(heads), Vector(heads)]
    return site(op, [*inputs, Slots(op.state_width)], [heads * dim], rows)


def mamba2(rows, heads=48, dim=64, state_size=128):  # Granite 4.0 H Tiny
    op = ops.Mamba2(heads, dim, state_size, groups=1)
    inputs = [Rows(op.channels), Rows(heads), *[Vector(heads)] * 3, Slots(op.state_width)]
    return site(op, inputs, [heads * dim], rows)
