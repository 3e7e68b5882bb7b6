"""Matmul of many tokens, on tensor cores for 16-bit floats. Weights are widened in registers, as in Marlin.

Each warp has 32 rows of weights and all of the workgroup's tokens. A lane takes whole chunks of four of those rows, and
the four lanes that share a row take neighbouring chunks. That is not the order of columns which `mma.sync` has in mind,
but any order will do if the activations come in the same one. Activations and weights, still quantised, are copied into
a ring of stages in shared memory, asynchronously, while earlier runs are multiplied.

With few tokens it is bound by memory bandwidth, and with many by the tensor cores.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from infer.gpu import HalfActivations, MatmulProblem, PackedRows, SplitK
from infer.kernels import Launch
from infer.lang import DeferredRead, Element, Int, Schedule, Value, minimum, pack_halves, permute_bytes, where
from infer.ops import RowKernel
from infer_cuda.async_reads import AsyncReads, Reader
from infer_cuda.dialect import WARP
from infer_cuda.intrinsics import HalfKind, commit_copies, copy_async, fma_halves, mma, wait_for_copies

DEPTH = 128
"""Columns in a run: a chunk for each of the four lanes that share a row."""
SLOTS = DEPTH // 8
"""A token's pieces of 16 bytes in a run. Lane q's piece p lies in slot 4 p + q."""
WARP_ROWS = 32
MOST_TOKENS = 128
_MOST_STAGES = 4
_NARROWING_WORKGROUP = 512

_BYTE_TO_HALF = 0x64646464
"""With this upper byte, a half is 1,024 plus its lower byte."""
_GAIN = 64
"""Levels are divided by this and scales multiplied, so that the scales of small weights are not subnormal."""
_OVER_GAIN = 0x24002400
_MINUS_1152_OVER_GAIN = 0xCC80CC80


def half_matmul(
    problem: MatmulProblem, schedule: Schedule, cores: int, kind: HalfKind, shared_bytes: int
) -> list[Launch]:
    return _HalfMatmul(problem, schedule, cores, kind, shared_bytes).launches()


def _warps(problem: MatmulProblem, shared_bytes: int) -> int:
    """The largest tile has twice the rows if two stages fit, since its activations would saturate the second cache."""
    row_bytes = max(matrix.spec.nbytes // matrix.spec.rows for matrix in problem.matrices)
    stage_bytes = (8 * WARP_ROWS * row_bytes // problem.columns + 2 * problem.tokens.size) * DEPTH
    return 8 if problem.tokens.size == MOST_TOKENS and 2 * stage_bytes <= shared_bytes else 4


@dataclass(frozen=True)
class _LaneWeights:
    """What a lane reads of one output's matrices in each run."""

    rows: Sequence[Sequence[Reader]]
    """For each of its four rows, a reader of a chunk, or four of eight floats each."""
    reads: AsyncReads
    is_interleaved: bool
    """Whether the four lanes of a row take turns, so that together they read 64 bytes of floats."""


class _HalfMatmul:
    """Traces the kernel."""

    def __init__(
        self, problem: MatmulProblem, schedule: Schedule, cores: int, kind: HalfKind, shared_bytes: int
    ) -> None:
        self._problem = problem
        self._kind = kind
        self._tokens = problem.tokens.size
        warps = _warps(problem, shared_bytes)
        resident = {MOST_TOKENS: 1, MOST_TOKENS // 2: 2}.get(self._tokens, 3)
        self._k = k = RowKernel(f"tensor_cores_{kind}", replace(schedule, workgroup=warps * WARP))
        self._share = SplitK(k, problem, warps * WARP_ROWS, DEPTH, resident * cores)
        self._x = HalfActivations(k, problem, kind, DEPTH)
        self._sums = k.private(self._tokens)
        """As [8 tokens][fragment of 16 rows][upper or lower 8 rows][even or odd token]."""
        self._line = k.local % WARP // 4
        """The row of a fragment of weights, and the token of one of activations."""
        self._quarter = k.local % 4
        self._zero = k.step.rows >> 31
        """What is combined with this stays in a register. The compiler would make it again for each use otherwise."""
        # A gated warp has one fragment from the gate, and one with the same outputs from the up matrix.
        per_warp = WARP_ROWS // self._share.tiles.sides
        self._outputs = [k.local // WARP * per_warp + self._line + row for row in range(0, per_warp, 8)]

        # A stage is the activations of a run, and then its weights.
        self._x_words = self._tokens * SLOTS * 4
        tiles = list(self._share.tiles)
        self._lanes = [self._lane(tile) for tile in tiles]
        # Given one number to compare, the compiler sees that the outputs' branches exclude each other.
        self._output = sum((where(k.group_x >= tile.workgroups.start, 1, 0) for tile in tiles[1:]), self._zero)
        weight_words = max(lane.reads.stage_words for lane in self._lanes)
        self._stage_words = self._x_words + weight_words
        self._stages = min(max(shared_bytes // resident // (4 * self._stage_words), 2), _MOST_STAGES)
        self._ring = k.shared(self._stages * self._stage_words, Element.I32)

    def launches(self) -> list[Launch]:
        k = self._k
        share = self._share
        with k.when(share.tiles.has_tokens):
            for at in k.loop(0, self._tokens, unroll=True):
                self._sums[at] = 0.0
            # The whole workgroup takes the same branch, and CUDA allows barriers there.
            for n, lane in enumerate(self._lanes):
                with k.when(len(self._lanes) == 1 or self._output == n):
                    self._main_loop(lane)
            self._write()
        return [self._x.launch(replace(k.schedule, workgroup=_NARROWING_WORKGROUP)), *share.launches()]

    def _lane(self, tile: Any) -> _LaneWeights:
        is_interleaved = all(matrix.unit == 8 for matrix in tile.matrices)
        rows = []
        for matrix in tile.matrices:
            count = DEPTH // 4 // matrix.unit
            units = [4 * n + self._quarter if is_interleaved else self._quarter * count + n for n in range(count)]
            rows += [[partial(self._read, matrix, tile.row(each), unit) for unit in units] for each in self._outputs]
        return _LaneWeights(rows, AsyncReads(self._k, [read for row in rows for read in row]), is_interleaved)

    def _main_loop(self, weights: _LaneWeights) -> None:
        k = self._k
        share = self._share
        ahead = (self._stages - 1) * DEPTH
        for column in k.loop(share.start - ahead, share.stop, DEPTH):
            wait_for_copies(k, self._stages - 2)
            k.barrier()
            with k.when(column + ahead < share.stop):
                self._copy_activations(column + ahead, weights.is_interleaved)
                weights.reads.issue(self._ring, self._stage(column + ahead) + self._x_words, column + ahead)
            commit_copies(k)
            # The first trips only fill the ring.
            with k.when(column >= share.start):
                stage = self._stage(column) + self._x_words
                rows = [[weights.reads.take(read, self._ring, stage, column) for read in row] for row in weights.rows]
                for piece in range(4):
                    self._multiply(column, piece, [_piece(row, piece) for row in rows])

    def _stage(self, column: Int) -> Int:
        """The word at which the stage of a run starts."""
        return column // DEPTH % self._stages * self._stage_words

    def _read(self, matrix: Any, row: Int, unit: Int, column: Int) -> list[Int]:
        """A unit of the run as halves. Past the end of a row it is the last unit, and the activations are zeros."""
        unit += column // matrix.unit
        if self._problem.columns % DEPTH:
            unit = minimum(unit, self._problem.columns // matrix.unit - 1)
        if isinstance(matrix, PackedRows) and self._kind == "f16":
            return _widen(matrix.levels(row, unit), matrix.factors(row, unit), self._zero)
        return [word ^ self._zero for word in matrix.halves(row, unit, self._kind)]

    def _copy_activations(self, column: Int, is_interleaved: bool) -> None:
        k = self._k
        lanes = max(k.workgroup // self._tokens, 8)
        token = k.local // lanes
        for first_token in range(0, self._tokens, k.workgroup // lanes):
            vector = self._share.tiles.vector(token + first_token)
            for first_slot in range(0, SLOTS, lanes):
                slot = k.local % lanes
                piece, first_piece = (
                    each if is_interleaved else each % 4 * 4 + each // 4 for each in (slot, first_slot)
                )
                target = self._place(column, token, slot) + (first_token * SLOTS + first_slot) * 4
                copy_async(self._ring, target, self._x.words, vector, column // 2 + 4 * piece + 4 * first_piece)

    def _place(self, column: Int, token: Int, slot: Int) -> Int:
        """Odd tokens swap their runs of four slots, so that the eight lanes which read together hit all banks."""
        return self._stage(column) + (token * SLOTS + (slot ^ token % 2 * 4)) * 4

    def _multiply(self, column: Int, piece: int, words: Sequence[Sequence[Int]]) -> None:
        """Add eight columns of each lane to the sums. `words` has four words of halves for each of its rows."""
        place = self._place(column, self._line, 4 * piece + self._quarter)
        for token in self._k.loop(0, self._tokens, 8, unroll=True):
            x = self._ring.load4(0, place + token * (SLOTS * 4))
            for at in (0, 2):
                for fragment in (0, 1):
                    upper, lower = words[2 * fragment : 2 * fragment + 2]
                    weights = upper[at], lower[at], upper[at + 1], lower[at + 1]
                    mma(self._kind, self._sums, token + 4 * fragment, weights, x[at : at + 2])

    def _write(self) -> None:
        tiles = self._share.tiles
        for write in self._share.writers():
            for first in self._k.loop(0, self._tokens, 8, unroll=True):
                for odd in (0, 1):
                    token = first + 2 * self._quarter + odd
                    scale = self._x.scales[tiles.vector(token)]
                    sums = [self._sums[first + 2 * row + odd] * scale for row in range(4)]
                    for n, output in enumerate(self._outputs):
                        write(token, output, sums[n :: len(self._outputs)])


def _piece(units: Sequence[DeferredRead], piece: int) -> list[Value]:
    """Four words of a row's halves. Widened only now, they take few registers."""
    unit, first = divmod(4 * piece, 16 // len(units))
    return units[unit].results(first, first + 4)


def _widen(levels: Sequence[Int], factors: Sequence[tuple[Any, Any]], zero: Int) -> list[Int]:
    """A chunk's weights as halves, in three instructions for each pair."""
    words = []
    for step, signed in enumerate(levels):
        scale, offset = factors[step * len(factors) // len(levels)]
        minus_offset = 0 if offset is None else pack_halves(-offset, -offset)
        for pair in (0x4140, 0x4342):
            biased = permute_bytes(signed ^ (zero + 0x80808080), zero + _BYTE_TO_HALF, pair)
            level = fma_halves(biased, _OVER_GAIN, _MINUS_1152_OVER_GAIN)
            words.append(fma_halves(level, pack_halves(scale * _GAIN, scale * _GAIN), minus_offset))
    return words
