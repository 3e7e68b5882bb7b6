"""Matmul for many tokens, on tensor cores or cooperative matrices.

Weights are widened to 16-bit floats only in workgroup memory. A workgroup is four subgroups. Each has half of the rows
and half of the tokens or, if there are few tokens, a quarter of the rows and all of the tokens.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from infer.gpu.halves import HalfActivations
from infer.gpu.layout import FloatRows, HalfKind, PackedRows
from infer.gpu.matmul import MatmulProblem
from infer.gpu.split_k import SplitK
from infer.gpu.staging import StagedLoop, Stager
from infer.kernels import Launch
from infer.lang import Array, Element, Int, Schedule
from infer.ops import RowKernel

SUBGROUPS = 4
LARGE_TILE = 128
"""With so many tokens, a workgroup takes as many rows too, and half as many columns at a time."""
LARGE_TILE_BYTES = 36 << 10
"""The most workgroup memory that such a tile takes."""


def takes_tile(tile: tuple[int, int, int] | None) -> bool:
    """Whether the matrix units' (m, n, k) divides the least that a subgroup has: 16 tokens, 16 rows and 32 columns."""
    return tile is not None and 16 % tile[0] == 0 and 16 % tile[1] == 0 and 32 % tile[2] == 0 and tile[2] >= 8


def on_matrix_units(problem: MatmulProblem, schedule: Schedule, cores: int, kind: HalfKind) -> list[Launch]:
    assert schedule.tile
    m, n, tile_depth = schedule.tile
    tokens = problem.tokens.size
    height, depth, resident = (LARGE_TILE, 32, 2) if tokens >= LARGE_TILE else (64, 64, 4)
    stride = depth // 2 + 4  # The spare words put neighbouring rows in different banks.
    token_parts = 2 if tokens >= 2 * m else 1
    row_parts = SUBGROUPS // token_parts

    k = RowKernel(f"matrix_{kind}", replace(schedule, workgroup=SUBGROUPS * schedule.subgroup))
    share = SplitK(k, problem, height, depth, resident * cores)
    tiles = share.tiles
    x = HalfActivations(k, problem, kind, depth)
    w_tile, x_tile = (k.shared(rows * stride, Element.I32) for rows in (height, tokens))
    results = k.shared(token_parts * m * height)
    token_part = k.local // k.subgroup // row_parts
    first_token = token_part * (tokens // token_parts)
    first_row = k.local // k.subgroup % row_parts * (height // row_parts)

    def put(tile: Array, row: Int, unit: Int, words: Sequence[Int]) -> None:
        for at in range(0, len(words), 4):
            tile.store4(0, row * stride + unit * len(words) + at, words[at : at + 4])

    def read_weights(matrix: PackedRows | FloatRows, row: Int, unit: Int) -> list[Int]:
        return matrix.halves(row, unit, kind)

    weights = Stager(read_weights, lambda matrix, *place: put(w_tile, *place))
    activations = Stager(lambda row, unit: x.words.load4(row, 4 * unit), lambda *place: put(x_tile, *place))
    with k.when(tiles.has_tokens):
        sums = [[k.fragment("sum") for _ in range(height // row_parts // n)] for _ in range(tokens // token_parts // m)]
        a = k.fragment("a", kind)
        bs = [k.fragment("b", kind) for _ in sums[0]]
        for _ in StagedLoop(k, share, problem.columns, tokens, 8, x.columns // 8).runs(weights, activations):
            for at in k.loop(0, depth // 2, tile_depth // 2, unroll=True):
                for j, b in enumerate(bs):
                    k.move_tile(b, w_tile, (first_row + j * n) * stride + at, stride)
                for i, row_of_sums in enumerate(sums):
                    k.move_tile(a, x_tile, (first_token + i * m) * stride + at, stride)
                    for total, b in zip(row_of_sums, bs, strict=True):
                        k.multiply_tiles(total, a, b)

        # How a fragment lies in registers is up to the device, so sums go out through workgroup memory.
        for i, row_of_sums in enumerate(sums):
            for j, total in enumerate(row_of_sums):
                k.move_tile(total, results, token_part * m * height + first_row + j * n, height)
            k.barrier()
            for write in share.writers():
                for item in k.spread(token_parts * m * tiles.size):
                    t = item // tiles.size
                    r = item % tiles.size
                    token = t // m * (tokens // token_parts) + i * m + t % m
                    scale = x.scales[tiles.vector(token)]
                    sides = [results[t * height + side * tiles.size + r] for side in range(tiles.sides)]
                    write(token, r, [total * scale for total in sides])
            k.barrier()
    return [x.launch(schedule), *share.launches()]
