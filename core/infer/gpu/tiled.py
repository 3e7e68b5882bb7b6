"""Matmul for many tokens, on ordinary arithmetic units.

A workgroup has TILE rows of weights and a tile of tokens. It brings a few columns of both into its own memory, as
[quad of words][row][4] so that neighbours read neighbouring banks, and each invocation then adds to a block of
outputs that it keeps in registers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from infer.gpu.layout import FloatRows, PackedRows
from infer.gpu.matmul import MatmulProblem, add_chunk, add_dot
from infer.gpu.split_k import SplitK
from infer.gpu.staging import StagedLoop, Stager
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
RESIDENT = 4
"""Workgroups that a core of the device runs at once."""


def tiled_int8(problem: MatmulProblem, schedule: Schedule, cores: int) -> list[Launch]:
    quantize, words, scales = problem.quantize(schedule)
    k = RowKernel("tiled_int8", replace(schedule, workgroup=WORKGROUP, subgroup=0))
    share = SplitK(k, problem, TILE, DEPTH * CHUNK, RESIDENT * cores)
    columns = problem.columns
    tokens = problem.tokens.size
    accumulators = _Accumulators(k, share, tokens)
    x_words = k.buffer(words, Element.I32, columns // 4)
    x_scales = k.buffer(scales, Element.F32, columns // 8)
    w_tile, x_tile = (_SharedTile(k, rows, 2 * DEPTH, Element.I32) for rows in (TILE, tokens))
    w_factors, x_factors = (_SharedTile(k, rows, DEPTH) for rows in (TILE, tokens))
    parts = max(layout.parts for layout in problem.layouts)
    has_offset = any(layout.has_offset for layout in problem.layouts)

    def read_weights(matrix: PackedRows, row: Int, chunk: Int) -> list[Float]:
        factors = (matrix.factors(row, chunk) * parts)[:parts]
        return matrix.levels(row, chunk) + [0.0 if value is None else value for pair in factors for value in pair]

    def put_weights(matrix: PackedRows, row: Int, chunk: Int, values: list[Float]) -> None:
        w_tile.put(2 * chunk, row, values[:8])
        w_factors.put(chunk, row, (values[8:] * 2)[:4])

    def read_tokens(row: Int, chunk: Int) -> list[Float]:
        return x_words.load4(row, chunk * 8) + x_words.load4(row, chunk * 8 + 4) + x_scales.load4(row, chunk * 4)

    def put_tokens(token: Int, chunk: Int, values: list[Float]) -> None:
        x_tile.put(2 * chunk, token, values[:8])
        x_factors.put(chunk, token, values[8:])

    def add(total: Float, w: list[Float], x: list[Float]) -> Float:
        factors = [(w[8 + 2 * part], w[9 + 2 * part] if has_offset else None) for part in range(parts)]
        return add_chunk(total, w[:8], factors, x[:8], x[8:])

    with k.when(share.tiles.has_tokens):
        loop = StagedLoop(k, share, columns, tokens, CHUNK, columns // CHUNK)
        for start in loop.runs(Stager(read_weights, put_weights), Stager(read_tokens, put_tokens)):
            for c in k.loop(0, minimum((columns - start) // CHUNK, DEPTH)):
                w = [w_tile.get(2 * c, r, 2) + w_factors.get(c, r) for r in accumulators.rows]
                x = (x_tile.get(2 * c, t, 2) + x_factors.get(c, t) for t in accumulators.tokens)
                accumulators.add(w, x, add)
        accumulators.write()
    return [quantize, *share.launches()]


def tiled_float(problem: MatmulProblem, schedule: Schedule, cores: int) -> list[Launch]:
    k = RowKernel("tiled_float", replace(schedule, workgroup=WORKGROUP, subgroup=0))
    share = SplitK(k, problem, TILE, CHUNK, RESIDENT * cores)
    columns = problem.columns
    tokens = problem.tokens.size
    accumulators = _Accumulators(k, share, tokens)
    quads = CHUNK // 4
    x = k.buffer(problem.x, Element.F32, columns)
    w_tile, x_tile = (_SharedTile(k, rows, quads) for rows in (TILE, tokens))

    def put_weights(matrix: PackedRows | FloatRows, row: Int, unit: Int, values: list[Float]) -> None:
        w_tile.put(unit * (matrix.unit // 4), row, values)

    weights = Stager(lambda matrix, row, unit: matrix.floats(row, unit), put_weights)
    activations = Stager(lambda row, quad: x.load4(row, 4 * quad), lambda t, quad, values: x_tile.put(quad, t, values))
    with k.when(share.tiles.has_tokens):
        for start in StagedLoop(k, share, columns, tokens, 4, columns // 4).runs(weights, activations):
            for quad in k.loop(0, minimum((columns - start) // 4, quads) if columns % CHUNK else quads):
                w = [w_tile.get(quad, r) for r in accumulators.rows]
                accumulators.add(w, (x_tile.get(quad, t) for t in accumulators.tokens), add_dot)
        accumulators.write()
    return share.launches()


class _SharedTile:
    """Rows of a few quads of words, in workgroup memory."""

    def __init__(self, k: Kernel, rows: int, quads: int, element: Element = Element.F32) -> None:
        self._rows = rows
        self._words = k.shared(rows * quads * 4, element)

    def put(self, quad: Int, row: Int, values: Sequence[Float]) -> None:
        for n in range(0, len(values), 4):
            self._words.store4(0, (quad * self._rows + row) * 4 + n * self._rows, values[n : n + 4])

    def get(self, quad: Int, row: Int, count: int = 1) -> list[Float]:
        first = (quad * self._rows + row) * 4
        return [word for n in range(count) for word in self._words.load4(0, first + 4 * n * self._rows)]


class _Accumulators:
    """The block of outputs that an invocation keeps in registers: its `rows` of weights for each of its `tokens`."""

    def __init__(self, k: RowKernel, share: SplitK, tokens: int) -> None:
        self._share = share
        self.rows = [k.local % ACROSS + r for r in range(0, TILE, ACROSS)]
        self.tokens = [k.local // ACROSS + t for t in range(0, tokens, WORKGROUP // ACROSS)]
        self._totals = [[k.variable(0.0) for _ in self.rows] for _ in self.tokens]

    def add(self, weights: list[list[Float]], activations: Iterable[list[Float]], add: Callable[..., Float]) -> None:
        """`activations` is read lazily, so that only one token's are in registers at a time."""
        for x, totals in zip(activations, self._totals, strict=True):
            for total, w in zip(totals, weights, strict=True):
                total.value = add(total.value, w, x)

    def write(self) -> None:
        per_side = len(self.rows) // self._share.tiles.sides
        for write in self._share.writers():
            for t, totals in zip(self.tokens, self._totals, strict=True):
                for n, r in enumerate(self.rows[:per_side]):
                    write(t, r, [total.value for total in totals[n::per_side]])
