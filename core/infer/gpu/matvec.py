"""Matmul for a few tokens, bound by memory bandwidth.

Neighbouring invocations take neighbouring chunks of the same few rows, so loads coalesce, and each activation that
is fetched serves all of those rows. Codes of one or two bits are taken in runs of chunks that fill a 16-byte load. With
int8 dot products, the workgroup first quantises the activations into its own memory, which saves a launch. Once there
are enough workgroups to fill the device, each makes several passes down the matrix, so that this is not done again. An
output is summed in one order for any number of tokens.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from infer.gpu.layout import Factors, Packed, PackedRows, has_levels
from infer.gpu.matmul import MatmulProblem, OutputTiles, add_chunk, add_dot, quantize_chunk
from infer.kernels import Launch
from infer.lang import Array, Element, Float, Int, Kernel, Schedule, Variable, minimum, where
from infer.ops import RowKernel
from infer.packing import CHUNK

SHARED_CHUNKS = 192
"""Chunks of activations that a workgroup holds at a time: 9 KiB, or up to 12 KiB if a row's lanes take more at once."""

Totals = Sequence[Sequence[Variable]]
"""An invocation's accumulators, as [row of weights][token]."""


@dataclass(frozen=True)
class TileConfig:
    """How a matvec is divided among invocations. `infer tune` tries several."""

    rows: int = 4  # Rows of weights that an invocation has at a time. The number is even.
    lanes: int = 32  # Most invocations to a row.
    tokens: int = 4  # Tokens that share each read of the weights, when there is more than one.
    workgroups: int = 1024  # Workgroups that it takes to fill the device.


def matvec(problem: MatmulProblem, schedule: Schedule, config: TileConfig, *, int8: bool) -> list[Launch]:
    k = RowKernel("matvec", schedule)
    columns = problem.columns
    tokens = problem.tokens.size
    run = _run_length(problem)
    lanes = _lanes(columns // CHUNK, run, k, config.lanes)
    int8 = int8 and any(map(has_levels, problem.layouts))
    span = min(max(SHARED_CHUNKS // (tokens * lanes * run), 1) * lanes * run * CHUNK, columns) if int8 else columns
    rows_per_pass = k.workgroup // lanes * config.rows
    weight_rows = sum(matrix.spec.rows for matrix in problem.matrices) // problem.experts * problem.tokens.grid[0]
    passes = max(weight_rows // (rows_per_pass * config.workgroups), 1) if span == columns else 1
    tiles = OutputTiles(k, problem, passes * rows_per_pass)
    x = k.buffer(problem.x, Element.F32, columns)
    lane = k.local % lanes
    per_side = config.rows // tiles.sides
    quantized = _SharedActivations(k, tokens, span // CHUNK, run) if int8 else None

    def chunks(matrix: PackedRows, rows: Sequence[Int], start: Int, stop: Int) -> Iterator[tuple[Int, list[list[Int]]]]:
        """A loop over this lane's chunks between two columns, with each row's codes."""
        for first in k.loop(start // CHUNK + lane * run, stop // CHUNK, lanes * run):
            words = [matrix.codes(row, first, run) for row in rows]
            for n in k.loop(0, run) if run > 1 else [0]:
                yield first + n, [_part(each, run, n) for each in words]

    def add(totals: Totals, offset: Int, start: Int, stop: Int) -> None:
        """Add the products between two columns, for the rows from an offset in the tile."""
        for tile, side, matrix in tiles.weights():
            rows = [tile.row(offset + r) for r in range(per_side)]
            own = totals[side * per_side : (side + 1) * per_side]
            if not isinstance(matrix, PackedRows):
                for unit in k.loop(start // matrix.unit + lane, stop // matrix.unit, lanes):
                    _add_floats(own, [matrix.floats(row, unit) for row in rows], x, vectors, unit)
                continue
            for chunk, codes in chunks(matrix, rows, start, stop):
                read = matrix.levels_and_factors if quantized else matrix.floats
                weights: list[Any] = [read(row, chunk, each) for row, each in zip(rows, codes, strict=True)]
                if quantized:
                    quantized.add(own, weights, chunk - start // CHUNK)
                else:
                    _add_floats(own, weights, x, vectors, chunk)

    with k.when(tiles.has_tokens):
        vectors = [tiles.vector(t) for t in range(tokens)]
        if quantized and span == columns:
            quantized.fill(x, tiles, 0, columns // CHUNK)
        for first in k.loop(0, tiles.count(), tiles.size // passes) if passes > 1 else [0]:
            offset = first + k.local // lanes * per_side
            totals = [[k.variable(0.0) for _ in vectors] for _ in range(config.rows)]
            if quantized and span < columns:
                for start in k.loop(0, columns, span):
                    stop = minimum(start + span, columns)
                    quantized.fill(x, tiles, start // CHUNK, stop // CHUNK)
                    add(totals, offset, start, stop)
                    k.barrier()
            else:
                add(totals, offset, 0, columns)
            sums = [k.sum_lanes([each[t].value for each in totals], lanes) for t in range(tokens)]
            for tile in tiles:
                with k.when(lane == 0):
                    for t in range(tokens):
                        for r in range(per_side):
                            tiles.write(tile, t, offset + r, sums[t][r::per_side])
    return [tiles.launch()]


def _run_length(problem: MatmulProblem) -> int:
    """The number of neighbouring chunks that an invocation takes together."""
    bits = {layout.format.bits if isinstance(layout, Packed) else 0 for layout in problem.layouts}
    run = 4 // bits.pop() if bits in ({1}, {2}) else 1
    return 1 if problem.columns % (run * CHUNK) else run


def _lanes(chunks: int, run: int, k: Kernel, most: int) -> int:
    """Invocations to a row: enough for 128 bytes together, and then the most that leave fewest idle."""
    most = min(most, max(k.subgroup or 32, 8), k.workgroup, 64 // run)
    choices = [lanes for lanes in (64, 32, 16, 8) if lanes <= most]
    return min(choices or [k.workgroup], key=lambda lanes: -chunks % (lanes * run))


def _part(words: Sequence[Int], parts: int, n: Int) -> list[Int]:
    """The `n`th of so many equal parts. A compiler that unrolls the loop over `n` is left with no choice to make."""
    size = len(words) // parts
    chosen = list(words[:size])
    for part in range(1, parts):
        chosen = [where(n == part, words[part * size + i], word) for i, word in enumerate(chosen)]
    return chosen


def _add_floats(totals: Totals, weights: Sequence[list[Float]], x: Array, vectors: Sequence[Int], unit: Int) -> None:
    size = len(weights[0])
    for t, vector in enumerate(vectors):
        values = [value for at in range(0, size, 4) for value in x.load4(vector, unit * size + at)]
        for each, row in zip(totals, weights, strict=True):
            each[t].value = add_dot(each[t].value, row, values)


class _SharedActivations:
    """Int8 activations in workgroup memory: words as [token][half][chunk][4], and scales as [token][chunk][4]."""

    def __init__(self, k: Kernel, tokens: int, span: int, run: int) -> None:
        self._k = k
        self._tokens = tokens
        self._span = span
        self._run = run
        self._words = k.shared(tokens * span * 8, Element.I32)
        self._scales = k.shared(tokens * span * 4)

    def fill(self, x: Array, tiles: OutputTiles, start: Int, stop: Int) -> None:
        span = self._span
        for item in self._k.spread(self._tokens * span):
            t, c = (item // span, item % span) if self._tokens > 1 else (0, item)
            words, scales = quantize_chunk(x, tiles.vector(t), minimum(start + c, stop - 1))
            for n, word in enumerate(words):
                self._words[((2 * t + n // 4) * span + self._place(c)) * 4 + n % 4] = word
            for n, scale in enumerate(scales):
                self._scales[(t * span + self._place(c)) * 4 + n] = scale
        self._k.barrier()

    def add(self, totals: Totals, weights: Sequence[tuple[list[Int], Factors]], chunk: Int) -> None:
        c = self._place(chunk)
        for t in range(self._tokens):
            words = [word for half in (0, 1) for word in self._words.load4(0, ((2 * t + half) * self._span + c) * 4)]
            scales = self._scales.load4(0, (t * self._span + c) * 4)
            for each, (levels, factors) in zip(totals, weights, strict=True):
                each[t].value = add_chunk(each[t].value, levels, factors, words, scales)

    def _place(self, chunk: Int) -> Int:
        """Chunks that neighbouring invocations read at the same time lie in neighbouring banks."""
        return chunk % self._run * (self._span // self._run) + chunk // self._run if self._run > 1 else chunk
