"""Matmul for many tokens, on tensor cores or cooperative matrices.

Weights are widened to 16-bit floats only in workgroup memory. A workgroup is four subgroups, each with half of its
TILE rows and half of its tokens. Each vector of activations is first scaled into a half's range, so none can overflow.
"""

from __future__ import annotations

from dataclasses import replace

from infer.gpu.layout import HalfKind, as_halves
from infer.gpu.matmul import MatmulProblem, OutputTiles
from infer.gpu.tiled import TILE
from infer.kernels import Launch, Operand
from infer.lang import Element, Schedule, bits_of, float_from_bits, maximum, minimum, where
from infer.ops import RowKernel
from infer.tensor import Scratch

DEPTH = 64
"""Columns in workgroup memory at a time."""
STRIDE = DEPTH // 2 + 4
"""Words from one row of a tile to the next. The spare ones put neighbouring rows in different banks."""


def on_matrix_units(problem: MatmulProblem, schedule: Schedule, kind: HalfKind) -> list[Launch]:
    assert schedule.tile
    m, n, depth = schedule.tile
    columns = problem.columns
    tokens = problem.tokens.size
    halves = Operand("halves", Scratch(2 * columns * problem.vectors))
    scales = Operand("scales", Scratch(4 * problem.vectors))
    k = RowKernel(f"matrix_{kind}", replace(schedule, workgroup=4 * schedule.subgroup))
    tiles = OutputTiles(k, problem, TILE)
    x = k.buffer(halves, Element.I32, columns // 2)
    x_scales = k.buffer(scales, Element.F32)
    w_tile, x_tile = (k.shared(rows * STRIDE, Element.I32) for rows in (TILE, tokens))
    results = k.shared(2 * m * TILE)
    token_half = k.local // k.subgroup // 2
    first_row = k.local // k.subgroup % 2 * (TILE // 2)

    with k.when(tiles.has_tokens):
        sums = [[k.fragment("sum") for _ in range(0, TILE // 2, n)] for _ in range(0, tokens // 2, m)]
        a = k.fragment("a", kind)
        bs = [k.fragment("b", kind) for _ in sums[0]]
        for start in tiles.column_loop(DEPTH):
            for matrix, row, unit, r, u in tiles.stage_weights(start, DEPTH):
                for i, word in enumerate(matrix.halves(row, unit, kind)):
                    w_tile[r * STRIDE + u * (matrix.unit // 2) + i] = word
            for item in k.spread(tokens * DEPTH // 8):
                t = item // (DEPTH // 8)
                at = item % (DEPTH // 8) * 4
                words = x.load4(tiles.vector(t), minimum(start // 2 + at, columns // 2 - 4))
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

        # How a fragment lies in registers is up to the device, so sums go out through workgroup memory.
        for i, row_of_sums in enumerate(sums):
            for j, total in enumerate(row_of_sums):
                k.move_tile(total, results, token_half * m * TILE + first_row + j * n, TILE)
            k.barrier()
            for tile in tiles:
                for item in k.spread(2 * m * tiles.size):
                    t = item // tiles.size
                    r = item % tiles.size
                    token = t // m * (tokens // 2) + i * m + t % m
                    scale = x_scales[tiles.vector(token)]
                    sides = [results[t * TILE + side * tiles.size + r] * scale for side in range(tiles.sides)]
                    tiles.write(tile, token, r, sides)
            k.barrier()
    return [_narrow(problem, schedule, kind, halves, scales), tiles.launch()]


def _narrow(
    problem: MatmulProblem, schedule: Schedule, kind: HalfKind, halves: Operand[Scratch], scales: Operand[Scratch]
) -> Launch:
    k = RowKernel(f"narrow_{kind}", schedule)
    quads = problem.columns // 4
    x = k.buffer(problem.x, Element.F32, problem.columns)
    out = k.buffer(halves, Element.I32, 2 * quads, writable=True)
    out_scale = k.buffer(scales, Element.F32, writable=True)
    with k.row() as token:
        row = token * problem.vectors + k.group_x
        absmax = k.variable(0)  # The bits of the largest magnitude, or of a NaN.
        for quad in k.spread(quads):
            for value in x.load4(row, 4 * quad):
                absmax.value = maximum(absmax.value, bits_of(value) & 0x7FFFFFFF)
        scale = float_from_bits(maximum(k.reduce("max", absmax.value), 32 << 23)) * 2.0**-14
        for quad in k.spread(quads):
            words = as_halves([value * (1.0 / scale) for value in x.load4(row, 4 * quad)], kind)
            out[row, 2 * quad], out[row, 2 * quad + 1] = words
        with k.when(k.local == 0):
            out_scale[row] = scale
    return k.launch(problem.vectors)
