"""Products for many tokens, on tensor cores or cooperative matrices.

Weights are widened to 16-bit floats only in workgroup memory. A workgroup is four subgroups, each with a quarter of a
TILE × TILE block of outputs. Each row of activations is first scaled into a half's range, so none can overflow.
"""

from __future__ import annotations

from dataclasses import replace

from infer.gpu.layout import HalfKind, as_halves
from infer.gpu.products import Blocks, Product
from infer.gpu.tiled import TILE, stage_weights
from infer.kernels import Launch, Operand
from infer.lang import Element, Schedule, bits_of, float_from_bits, maximum, minimum
from infer.ops import RowKernel
from infer.tensor import Scratch

DEPTH = 64
"""Columns in a round."""
STRIDE = DEPTH // 2 + 4
"""Words from one row of a tile to the next. The spare ones put neighbouring rows in different banks."""
QUARTER = TILE // 2


def on_matrix_units(site: Product, schedule: Schedule, kind: HalfKind) -> list[Launch]:
    assert schedule.tile
    (m, n, depth), columns = schedule.tile, site.inputs[0].spec.width
    halves, scales = Operand("halves", Scratch(2 * columns)), Operand("scales", Scratch(4))
    k = RowKernel(f"matrix_{kind}", replace(schedule, workgroup=4 * schedule.subgroup))
    blocks, x, x_scales = Blocks(k, site, TILE), k.buffer(halves, Element.I32, columns // 2), k.floats(scales)
    w_tile, x_tile = (k.shared(TILE * STRIDE, Element.I32) for _ in range(2))
    results = k.shared(2 * m * TILE)
    token_half, row_half = k.local // k.subgroup // 2, k.local // k.subgroup % 2
    first_token = k.group_y * TILE

    with k.when(first_token < k.step.rows):
        sums = [[k.fragment("sum") for _ in range(0, QUARTER, n)] for _ in range(0, QUARTER, m)]
        a, bs = k.fragment("a", kind), [k.fragment("b", kind) for _ in sums[0]]
        for start in k.loop(0, columns, DEPTH):
            for matrix, row, unit, r, u in stage_weights(k, blocks, start, columns, DEPTH):
                for i, word in enumerate(matrix.halves(row, unit, kind)):
                    w_tile[r * STRIDE + u * (matrix.unit // 2) + i] = word
            for item in k.spread(TILE * DEPTH // 8):
                t, at = item // (DEPTH // 8), item % (DEPTH // 8) * 4
                words = x.load4(minimum(first_token + t, k.step.rows - 1), minimum(start // 2 + at, columns // 2 - 4))
                for i, word in enumerate(words):
                    x_tile[t * STRIDE + at + i] = word
            k.barrier()
            for at in k.loop(0, minimum(columns - start, DEPTH) // 2 if columns % DEPTH else DEPTH // 2, depth // 2):
                for j, b in enumerate(bs):
                    k.move_tile(b, w_tile, (row_half * QUARTER + j * n) * STRIDE + at, STRIDE)
                for i, row_of_sums in enumerate(sums):
                    k.move_tile(a, x_tile, (token_half * QUARTER + i * m) * STRIDE + at, STRIDE)
                    for total, b in zip(row_of_sums, bs, strict=True):
                        k.multiply_tiles(total, a, b)
            k.barrier()

        # How a fragment lies in registers is the device's secret, so sums go out through workgroup memory.
        for i, row_of_sums in enumerate(sums):
            for j, total in enumerate(row_of_sums):
                k.move_tile(total, results, token_half * m * TILE + row_half * QUARTER + j * n, TILE)
            k.barrier()
            for block in blocks:
                for item in k.spread(2 * m * blocks.size):
                    t, r = item // blocks.size, item % blocks.size
                    token = first_token + t // m * QUARTER + i * m + t % m
                    scale = x_scales[minimum(token, k.step.rows - 1), 0]
                    sides = [results[t * TILE + side * blocks.size + r] * scale for side in range(blocks.sides)]
                    blocks.write(block, token, r, sides)
            k.barrier()
    return [_narrow(site, schedule, kind, halves, scales), k.launch(blocks.groups, TILE)]


def _narrow(
    site: Product, schedule: Schedule, kind: HalfKind, halves: Operand[Scratch], scales: Operand[Scratch]
) -> Launch:
    k, quads = RowKernel(f"narrow_{kind}", schedule), site.inputs[0].spec.width // 4
    x, out = k.floats(site.inputs[0]), k.buffer(halves, Element.I32, 2 * quads, writable=True)
    out_scale = k.floats(scales, writable=True)
    with k.row() as row:
        top = k.variable(0)  # The bits of the largest magnitude, or of a NaN.
        for quad in k.spread(quads):
            for value in x.load4(row, 4 * quad):
                top.value = maximum(top.value, bits_of(value) & 0x7FFFFFFF)
        scale = float_from_bits(maximum(k.reduce("max", top.value), 32 << 23)) * 2.0**-14
        for quad in k.spread(quads):
            words = as_halves([value * (1.0 / scale) for value in x.load4(row, 4 * quad)], kind)
            out[row, 2 * quad], out[row, 2 * quad + 1] = words
        with k.when(k.local == 0):
            out_scale[row, 0] = scale
    return k.launch()
