"""Matmul for many tokens, on ordinary arithmetic units.

A workgroup has TILE rows of weights and up to TILE tokens. It brings a few columns of both into its own memory, as
[quad of words][row][4] so that neighbours read neighbouring banks, and each invocation then adds to a block of
outputs that it keeps in registers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from infer.gpu.layout import PackedRows
from infer.gpu.matmul import MatmulProblem, OutputTiles, add_chunk, add_dot
from infer.kernels import Launch
from infer.lang import Element, Float, Int, Kernel, Schedule, minimum
from infer.ops import RowKernel
from infer.packing import CHUNK

TILE = 64
WORKGROUP = 128
ACROSS = 16
"""Invocations along the outputs. The rest lie along the tokens."""
DEPTH = 2
"""Chunks of int8 in workgroup memory at a time, so that each row gives 32 bytes or more."""


def tiled_int8(problem: MatmulProblem, schedule: Schedule) -> list[Launch]:
    quantize, words, scales = problem.quantize(schedule)
    k = RowKernel("tiled_int8", replace(schedule, workgroup=WORKGROUP, subgroup=0))
    tiles = OutputTiles(k, problem, TILE)
    accumulators = _Accumulators(k, tiles, problem.tokens.size)
    columns = problem.columns
    tokens = problem.tokens.size
    x_words = k.buffer(words, Element.I32, columns // 4)
    x_scales = k.buffer(scales, Element.F32, columns // 8)
    w_tile, x_tile = (_SharedTile(k, rows, 2 * DEPTH, Element.I32) for rows in (TILE, tokens))
    w_factors, x_factors = (_SharedTile(k, rows, DEPTH) for rows in (TILE, tokens))
    parts = max(layout.parts for layout in problem.layouts)
    has_offset = any(layout.has_offset for layout in problem.layouts)

    def add(total: Float, w: list[Float], x: list[Float]) -> Float:
        factors = [(w[8 + 2 * part], w[9 + 2 * part] if has_offset else None) for part in range(parts)]
        return add_chunk(total, w[:8], factors, x[:8], x[8:])

    for start in accumulators.main_loop(DEPTH * CHUNK):
        for matrix, row, chunk, r, c in tiles.stage_weights(start, DEPTH * CHUNK):
            assert isinstance(matrix, PackedRows)
            w_tile.put(2 * c, r, matrix.levels(row, chunk))
            factors = (matrix.factors(row, chunk) * parts)[:parts]
            w_factors.put(c, r, [0.0 if value is None else value for pair in factors for value in pair])
        for item in k.spread(tokens * DEPTH):
            t = item // DEPTH
            c = item % DEPTH
            token = tiles.vector(t)
            chunk = minimum(start // CHUNK + c, columns // CHUNK - 1)
            x_tile.put(2 * c, t, x_words.load4(token, chunk * 8) + x_words.load4(token, chunk * 8 + 4))
            x_factors.put(c, t, x_scales.load4(token, chunk * 4))
        k.barrier()
        for c in k.loop(0, minimum((columns - start) // CHUNK, DEPTH)):
            w = [w_tile.get(2 * c, r) + w_tile.get(2 * c + 1, r) + w_factors.get(c, r) for r in accumulators.rows]
            x = (x_tile.get(2 * c, t) + x_tile.get(2 * c + 1, t) + x_factors.get(c, t) for t in accumulators.tokens)
            accumulators.add(w, x, add)
    return [quantize, tiles.launch()]


def tiled_float(problem: MatmulProblem, schedule: Schedule) -> list[Launch]:
    k = RowKernel("tiled_float", replace(schedule, workgroup=WORKGROUP, subgroup=0))
    tiles = OutputTiles(k, problem, TILE)
    accumulators = _Accumulators(k, tiles, problem.tokens.size)
    columns = problem.columns
    quads = CHUNK // 4
    x = k.buffer(problem.x, Element.F32, columns)
    w_tile, x_tile = (_SharedTile(k, rows, quads) for rows in (TILE, problem.tokens.size))

    for start in accumulators.main_loop(CHUNK):
        for matrix, row, unit, r, u in tiles.stage_weights(start, CHUNK):
            w_tile.put(u * (matrix.unit // 4), r, matrix.floats(row, unit))
        for item in k.spread(problem.tokens.size * quads):
            t = item // quads
            quad = item % quads
            x_tile.put(quad, t, x.load4(tiles.vector(t), minimum(start + 4 * quad, columns - 4)))
        k.barrier()
        for quad in k.loop(0, minimum((columns - start) // 4, quads) if columns % CHUNK else quads):
            w = [w_tile.get(quad, r) for r in accumulators.rows]
            accumulators.add(w, (x_tile.get(quad, t) for t in accumulators.tokens), add_dot)
    return [tiles.launch()]


class _SharedTile:
    def __init__(self, k: Kernel, rows: int, quads: int, element: Element = Element.F32) -> None:
        self._rows = rows
        self._words = k.shared(rows * quads * 4, element)

    def put(self, quad: Int, row: Int, values: Sequence[Float]) -> None:
        for n, value in enumerate(values):
            self._words[(quad * self._rows + row) * 4 + (n // 4 * self._rows * 4 + n % 4)] = value

    def get(self, quad: Int, row: Int) -> list[Float]:
        return self._words.load4(0, (quad * self._rows + row) * 4)


class _Accumulators:
    """The block of outputs that an invocation keeps in registers: its `rows` of weights for each of its `tokens`."""

    def __init__(self, k: RowKernel, tiles: OutputTiles, tokens: int) -> None:
        self._k = k
        self._tiles = tiles
        self.rows = [k.local % ACROSS + r for r in range(0, TILE, ACROSS)]
        self.tokens = [k.local // ACROSS + t for t in range(0, tokens, WORKGROUP // ACROSS)]
        self._totals = [[k.variable(0.0) for _ in self.rows] for _ in self.tokens]

    def main_loop(self, depth: int) -> Iterator[Int]:
        """A loop over the columns, `depth` at a time, after which the outputs are written."""
        with self._k.when(self._tiles.has_tokens):
            for start in self._tiles.column_loop(depth):
                yield start
                self._k.barrier()
            per_side = len(self.rows) // self._tiles.sides
            for tile in self._tiles:
                for t, totals in zip(self.tokens, self._totals, strict=True):
                    for n, r in enumerate(self.rows[:per_side]):
                        self._tiles.write(tile, t, r, [total.value for total in totals[n::per_side]])

    def add(self, weights: list[list[Float]], activations: Iterable[list[Float]], add: Callable[..., Float]) -> None:
        """`activations` is read lazily, so that only one token's are in registers at a time."""
        for x, totals in zip(activations, self._totals, strict=True):
            for total, w in zip(totals, weights, strict=True):
                total.value = add(total.value, w, x)
