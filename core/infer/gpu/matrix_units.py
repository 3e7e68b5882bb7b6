"""Products for many tokens, on tensor cores or cooperative matrices.

Weights are widened to 16-bit floats only in workgroup memory. A workgroup is four subgroups, each with half of its
TILE rows and half of its tokens. Each vector of activations is first scaled into a half's range, so none can overflow.
"""

from __future__ import annotations

from dataclasses import replace

from infer.gpu.layout import HalfKind, as_halves
from infer.gpu.products import Blocks, Product
from infer.gpu.tiled import TILE, stage_weights
from infer.kernels import Launch, Operand
from infer.lang import Element, Schedule, bits_of, float_from_bits, maximum, minimum, where
from infer.ops import RowKernel
from infer.tensor import Scratch

DEPTH = 64
"""Columns in a round."""
STRIDE = DEPTH // 2 + 4
"""Words from one row of a tile to the next. The spare ones put neighbouring rows in different banks."""


def on_matrix_units(product: Product, schedule: Schedule, kind: HalfKind) -> list[Launch]:
    assert schedule.tile
    (m, n, depth), columns, tokens = schedule.tile, product.columns, product.batching.size
    halves = Operand("halves", Scratch(2 * columns * product.vectors))
    scales = Operand("scales", Scratch(4 * product.vectors))
    k = RowKernel(f"matrix_{kind}", replace(schedule, workgroup=4 * schedule.subgroup))
    blocks = Blocks(k, product, TILE)
    x, x_scales = k.buffer(halves, Element.I32, columns // 2), k.buffer(scales, Element.F32)
    w_tile, x_tile = (k.shared(rows * STRIDE, Element.I32) for rows in (TILE, tokens))
    results = k.shared(2 * m * TILE)
    token_half, first_row = k.local // k.subgroup // 2, k.local // k.subgroup % 2 * (TILE // 2)

    with k.when(blocks.has_tokens):
        sums = [[k.fragment("sum") for _ in range(0, TILE // 2, n)] for _ in range(0, tokens // 2, m)]
        a, bs = k.fragment("a", kind), [k.fragment("b", kind) for _ in sums[0]]
        for start in blocks.rounds(DEPTH):
            for matrix, row, unit, r, u in stage_weights(k, blocks, start, columns, DEPTH):
                for i, word in enumerate(matrix.halves(row, unit, kind)):
                    w_tile[r * STRIDE + u * (matrix.unit // 2) + i] = word
            for item in k.spread(tokens * DEPTH // 8):
                t, at = item // (DEPTH // 8), item % (DEPTH // 8) * 4
                words = x.load4(blocks.vector(t), minimum(start // 2 + at, columns // 2 - 4))
                for i, word in enumerate(words):
                    x_tile[t * STRIDE + at + i] = where(columns % depth == 0 or start + 2 * at < columns, word, 0)
            k.barrier()
            for at in k.loop(0, minimum(columns - start, DEPTH) // 2 if columns % DEPTH else DEPTH // 2, depth // 2):
                for j, b in enumerate(bs):
                    k.move_tile(b, w_tile, (first_row + j * n) * STRIDE + at, STRIDE)
                for i, row_of_sums in enumerate(sums):
                    k.move_tile(a, x_tile, (token_half * (tokens // 2) + i * m) * STRIDE + at, STRIDE)
                    for total, b in zip(row_of_sums, bs, strict=True):
                        k.multiply_tiles(total, a, b)
            k.barrier()

        # How a fragment lies in registers is the device's secret, so sums go out through workgroup memory.
        for i, row_of_sums in enumerate(sums):
            for j, total in enumerate(row_of_sums):
                k.move_tile(total, results, token_half * m * TILE + first_row + j * n, TILE)
            k.barrier()
            for block in blocks:
                for item in k.spread(2 * m * blocks.size):
                    t, r = item // blocks.size, item % blocks.size
                    token = t // m * (tokens // 2) + i * m + t % m
                    scale = x_scales[blocks.vector(token)]
                    sides = [results[t * TILE + side * blocks.size + r] * scale for side in range(blocks.sides)]
                    blocks.write(block, token, r, sides)
            k.barrier()
    return [_narrow(product, schedule, kind, halves, scales), blocks.launch()]


def _narrow(
    product: Product, schedule: Schedule, kind: HalfKind, halves: Operand[Scratch], scales: Operand[Scratch]
) -> Launch:
    k, quads = RowKernel(f"narrow_{kind}", schedule), product.columns // 4
    x, out = product.bind_x(k), k.buffer(halves, Element.I32, 2 * quads, writable=True)
    out_scale = k.buffer(scales, Element.F32, writable=True)
    with k.row() as token:
        row = token * product.vectors + k.group_x
        top = k.variable(0)  # The bits of the largest magnitude, or of a NaN.
        for quad in k.spread(quads):
            for value in x.load4(row, 4 * quad):
                top.value = maximum(top.value, bits_of(value) & 0x7FFFFFFF)
        scale = float_from_bits(maximum(k.reduce("max", top.value), 32 << 23)) * 2.0**-14
        for quad in k.spread(quads):
            words = as_halves([value * (1.0 / scale) for value in x.load4(row, 4 * quad)], kind)
            out[row, 2 * quad], out[row, 2 * quad + 1] = words
        with k.when(k.local == 0):
            out_scale[row] = scale
    return k.launch(product.vectors)
