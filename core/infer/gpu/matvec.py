"""Matmul for a few tokens, bound by memory bandwidth.

Neighbouring invocations take neighbouring chunks of the same few rows, so loads coalesce, and each activation that is
fetched serves all of those rows. Codes of one or two bits are taken in runs of chunks that fill a 16-byte load.

With int8 dot products, a step of one row is quantised by each workgroup into its own memory, which saves a launch. So
that this and any merged norm are repeated as seldom as can be, there are no more workgroups than the device holds at a
time, and each makes several passes down the matrix. More rows are quantised once, by a launch of their own.

An output is summed in one order for any number of tokens: that order follows from the lanes to a row alone.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from infer.gpu.activations import Int8Vector
from infer.gpu.lane_sums import sum_lanes
from infer.gpu.layout import FloatRows, Packed, PackedRows, has_levels
from infer.gpu.matmul import MatmulProblem, OutputTile, OutputTiles, add_chunk, add_dot
from infer.gpu.shared_codebooks import share_codebooks
from infer.kernels import Launch, Operand
from infer.lang import Element, Float, Int, Schedule, Variable, where
from infer.lang.hoisting import hoist_prefetches
from infer.ops import RowKernel
from infer.packing import CHUNK
from infer.tensor import Scratch

RESIDENT = 3
"""Workgroups that a core holds at a time, if with a merged norm each has up to 168 registers a lane and 32 KiB."""
_LEAST_BYTES = 8 << 10
"""Weights that are worth a workgroup of their own, if a core would otherwise be idle."""
_UNROLLED_TRIPS = 4
"""A loop along a row that has so few trips is unrolled, which puts all of its loads in flight at once."""

Totals = Sequence[Sequence[Variable]]
"""An invocation's accumulators, as [row of weights][token]."""


@dataclass(frozen=True)
class TileConfig:
    """How a matvec is divided among invocations. `infer tune` tries several."""

    rows: int = 4  # Most rows of weights that an invocation has at a time. The number is a power of two, from 2.
    lanes: int = 32  # Most invocations to a row, unless the matrix has so few rows that each gets a workgroup.
    tokens: int = 8  # Tokens that share each read of the weights, when there is more than one.
    workgroups: int = 384  # Workgroups that the device holds at a time.
    shared: int = 12 << 10  # Most bytes of workgroup memory for quantised activations and codebooks.
    codebooks: int = 8 << 10  # Most of those bytes for codebooks.


def matvec(
    problem: MatmulProblem, schedule: Schedule, config: TileConfig, *, int8: bool, has_outliers: bool = False
) -> list[Launch]:
    """With `has_outliers`, int8 dot products take activations of 16 bits."""
    grid = _Grid.of(problem, schedule, config)
    if not (int8 and any(map(has_levels, problem.layouts))):
        return [_Matvec(problem, schedule, grid).launch(config)]
    vector = Int8Vector(problem.columns // CHUNK, grid.run, has_outliers)
    if problem.max_rows == 1 and 4 * vector.words <= config.shared:
        return [_Matvec(problem, schedule, grid, vector).launch(config)]
    quantize, quantized = vector.quantize_all(problem, schedule)
    return [quantize, _Matvec(problem, schedule, grid, vector, quantized).launch(config)]


@dataclass(frozen=True)
class _Grid:
    """A row has so many `lanes`, which each take a `run` of chunks of so many `rows`, in each of so many `passes`."""

    run: int
    lanes: int
    rows: int
    passes: int

    @classmethod
    def of(cls, problem: MatmulProblem, schedule: Schedule, config: TileConfig) -> _Grid:
        run = _run_length(problem)
        unit = CHUNK if any(isinstance(layout, Packed) for layout in problem.layouts) else FloatRows.unit
        lanes = _lanes(problem.columns // unit, run, schedule, config.lanes)
        sides = 2 if problem.activation else 1
        widths = [matrix.spec.rows // problem.experts for matrix in problem.matrices[::sides]]
        row_bytes = max(matrix.spec.nbytes // matrix.spec.rows for matrix in problem.matrices)
        cores = max(config.workgroups // RESIDENT, 1)

        def workgroups(rows_in_each: int) -> int:
            return sum(-(-width * sides // rows_in_each) for width in widths) * problem.tokens.grid[0]

        # A small matrix, such as a router, is spread over the cores.
        if problem.experts * sum(widths) < 3 * cores and sides * row_bytes >= _LEAST_BYTES:
            return cls(run, schedule.workgroup, sides, 1)
        across = schedule.workgroup // lanes
        rows = config.rows
        while (
            rows > sides
            and workgroups(across * rows) <= 2 * cores // 3
            and across * rows * row_bytes > 2 * _LEAST_BYTES
        ):
            rows //= 2
        if problem.max_rows > 1:
            return cls(run, lanes, rows, 1)
        wave = max(config.workgroups, len(widths) * problem.tokens.grid[0])
        fewest = -(-workgroups(across * rows) // wave)
        passes = next(n for n in itertools.count(fewest) if workgroups(n * across * rows) <= wave)
        return cls(run, lanes, rows, passes)


class _Matvec:
    """Traces the kernel. It multiplies in int8 if it has a `vector`, which it fills itself unless it is `quantized`."""

    def __init__(
        self,
        problem: MatmulProblem,
        schedule: Schedule,
        grid: _Grid,
        vector: Int8Vector | None = None,
        quantized: Operand[Scratch] | None = None,
    ) -> None:
        k = self._k = RowKernel("matvec", schedule)
        self._problem = problem
        self._grid = grid
        self._vector = vector
        self._tiles = OutputTiles(k, problem, grid.passes * k.workgroup // grid.lanes * grid.rows)
        self._per_side = grid.rows // self._tiles.sides
        self._lane = k.local % grid.lanes
        self._fills = vector is not None and quantized is None
        if not (quantized and all(map(has_levels, problem.layouts))):
            self._x = k.buffer(problem.x, Element.F32, problem.columns)
        if vector and quantized:
            self._int8 = k.buffer(quantized, Element.I32, vector.words)
        elif vector:
            self._int8 = k.shared(vector.words, Element.I32)

    def launch(self, config: TileConfig) -> Launch:
        k = self._k
        tiles = self._tiles
        grid = self._grid
        problem = self._problem
        # A prefetch does not wait to learn whether its tile has tokens, so every tile must have some.
        if k.schedule.prefetches and problem.max_rows <= (problem.tokens.size if problem.experts == 1 else 1):
            self._prefetch()
        with k.when(tiles.has_tokens):
            vectors = [tiles.vector(t) for t in range(problem.tokens.size)]
            room = min(config.codebooks, config.shared - k.shared_bytes)
            has_copies = share_codebooks(k, tiles.matrices, tiles.size * tiles.sides * problem.columns, room)
            if self._vector and self._fills:
                self._vector.fill(k, self._int8, self._x, vectors[0])  # It ends with a barrier.
            elif has_copies:
                k.barrier()
            for first in k.loop(0, tiles.count(), tiles.size // grid.passes) if grid.passes > 1 else [0]:
                offset = first + k.local // grid.lanes * self._per_side
                totals = [[k.variable(0.0) for _ in vectors] for _ in range(grid.rows)]
                with k.when(tiles.has_weights):
                    for tile in tiles:
                        self._multiply(tile, offset, totals, vectors)
                self._write(totals, offset)
        return tiles.launch()

    def _prefetch(self) -> None:
        """Ask for the start of the first pass's rows: 64 bytes for each invocation, which even a small cache keeps."""
        k = self._k
        offset = k.local // self._grid.lanes * self._per_side + self._lane % self._per_side
        with k.when(self._tiles.has_weights):
            for tile in self._tiles:
                for matrix in tile.matrices:
                    matrix.prefetch(tile.row(offset), self._lane // self._grid.rows * 16)
        hoist_prefetches(k)

    def _multiply(self, tile: OutputTile, offset: Int, totals: Totals, vectors: Sequence[Int]) -> None:
        """Add this lane's share of the products. Gate and up are read in one loop, if they are read alike."""
        rows = [(matrix, tile.row(offset + r)) for matrix in tile.matrices for r in range(self._per_side)]
        packed = {n: (matrix, row) for n, (matrix, row) in enumerate(rows) if isinstance(matrix, PackedRows)}
        others = [n for n in range(len(rows)) if n not in packed]
        if packed:
            self._add_packed([totals[n] for n in packed], list(packed.values()), vectors)
        if others:
            for unit in self._share_of(self._problem.columns // FloatRows.unit, 1):
                floats = [matrix.floats(row, unit) for matrix, row in map(rows.__getitem__, others)]
                self._add_floats([totals[n] for n in others], floats, vectors, unit)

    def _add_packed(self, totals: Totals, rows: Sequence[tuple[PackedRows, Int]], vectors: Sequence[Int]) -> None:
        for chunk, codes in self._chunks(rows):
            reads = list(zip(rows, codes, strict=True))
            if not self._vector:
                floats = [matrix.floats(row, chunk, each) for (matrix, row), each in reads]
                self._add_floats(totals, floats, vectors, chunk)
                continue
            weights = [matrix.levels_and_factors(row, chunk, each) for (matrix, row), each in reads]
            for t in self._tokens():
                words, scales = self._vector.read(self._int8, 0 if self._fills else vectors[t], chunk)
                for each, (levels, factors) in zip(totals, weights, strict=True):
                    each[t].value = add_chunk(each[t].value, levels, factors, words, scales)

    def _add_floats(self, totals: Totals, weights: Sequence[list[Float]], vectors: Sequence[Int], unit: Int) -> None:
        size = len(weights[0])
        for t in self._tokens():
            values = [value for at in range(0, size, 4) for value in self._x.load4(vectors[t], unit * size + at)]
            for each, row in zip(totals, weights, strict=True):
                each[t].value = add_dot(each[t].value, row, values)

    def _share_of(self, units: int, run: int) -> Iterator[Int]:
        """A loop over the first unit of each of this lane's runs."""
        stride = self._grid.lanes * run
        if units % stride:
            return self._k.loop(self._lane * run, units, stride)
        # Told that all lanes go round equally often, a compiler unrolls, and issues several trips' loads together.
        unroll = units * self._problem.tokens.size <= _UNROLLED_TRIPS * self._grid.lanes
        return (self._lane * run + start for start in self._k.loop(0, units, stride, unroll=unroll))

    def _chunks(self, rows: Sequence[tuple[PackedRows, Int]]) -> Iterator[tuple[Int, list[list[Int]]]]:
        """A loop over this lane's chunks, with each row's codes."""
        run = self._grid.run
        for first in self._share_of(self._problem.columns // CHUNK, run):
            words = [matrix.codes(row, first, run) for matrix, row in rows]
            for n in self._k.loop(0, run, unroll=self._problem.tokens.size == 1) if run > 1 else [0]:
                yield first + n, [_part(each, run, n) for each in words]

    def _tokens(self) -> Iterator[int]:
        """Traces the loop's body for each token of the tile. A short tile skips the pairs of tokens that it lacks."""
        count = self._problem.tokens.size
        yield from range(min(count, 2))
        for first in range(2, count, 2):
            with self._k.when(self._tiles.has_token(first)):
                yield from range(first, min(first + 2, count))

    def _write(self, totals: Totals, offset: Int) -> None:
        per_side = self._per_side
        sides = [totals[at : at + per_side] for at in range(0, len(totals), per_side)]
        parts = [[row[t].value for t in range(len(totals[0])) for row in side] for side in sides]
        results = sum_lanes(self._k, parts, self._grid.lanes)
        for tile in self._tiles:
            for each in results:
                with self._k.when(each.is_mine):
                    self._tiles.write(tile, each.output // per_side, offset + each.output % per_side, each.sums)


def _run_length(problem: MatmulProblem) -> int:
    """The number of neighbouring chunks that an invocation takes together."""
    runs = {layout.run if isinstance(layout, Packed) else 1 for layout in problem.layouts}
    run = runs.pop() if len(runs) == 1 else 1
    return 1 if problem.columns % (run * CHUNK) else run


def _lanes(units: int, run: int, schedule: Schedule, most: int) -> int:
    """Invocations to a row: enough for 128 bytes together, and then the most that are idle for an eighth or less."""
    most = min(most, max(schedule.subgroup or 32, 8), schedule.workgroup, 64 // run)
    choices = [lanes for lanes in (64, 32, 16, 8) if lanes <= most]
    return min(choices or [schedule.workgroup], key=lambda lanes: max(-units % (lanes * run), units // 7))


def _part(words: Sequence[Int], parts: int, n: Int) -> list[Int]:
    """The `n`th of so many equal parts. A compiler that unrolls the loop over `n` is left with no choice to make."""
    size = len(words) // parts
    chosen = list(words[:size])
    for part in range(1, parts):
        chosen = [where(n == part, words[part * size + i], word) for i, word in enumerate(chosen)]
    return chosen
