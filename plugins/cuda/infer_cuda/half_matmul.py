"""Matmul of many tokens, on tensor cores for 16-bit floats. Weights are widened in registers, as in Marlin.

Each warp has 32 rows of weights and all of the workgroup's tokens. A lane reads whole chunks of four of those rows
straight from the buffer, one trip ahead, and the four lanes that share a row take neighbouring chunks. That is not the
order of columns which `mma.sync` has in mind, but any order will do if the activations come in the same one.
They are copied into shared memory in that order, asynchronously, while the previous run is multiplied.

With few tokens it is bound by memory bandwidth, and with many by the tensor cores.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from infer.gpu import HalfActivations, MatmulProblem, PackedRows, SplitK
from infer.kernels import Launch
from infer.lang import Element, Int, Prefetch, Schedule, minimum, pack_halves, permute_bytes
from infer.ops import RowKernel
from infer_cuda.dialect import WARP
from infer_cuda.intrinsics import HalfKind, commit_copies, copy_async, fma_halves, mma, wait_for_copies

DEPTH = 128
"""Columns in a run: a chunk for each of the four lanes that share a row."""
SLOTS = DEPTH // 8
"""A token's pieces of 16 bytes in a run. Lane q's piece p lies in slot 4 p + q."""
WARP_ROWS = 32
MOST_TOKENS = 128
_NARROWING_WORKGROUP = 512

_BYTE_TO_HALF = 0x64646464
"""With this upper byte, a half is 1,024 plus its lower byte."""
_ONES = 0x3C003C00
_MINUS_1152 = 0xE480E480


def half_matmul(problem: MatmulProblem, schedule: Schedule, cores: int, kind: HalfKind) -> list[Launch]:
    return _HalfMatmul(problem, schedule, cores, kind).launches()


class _HalfMatmul:
    """Traces the kernel."""

    def __init__(self, problem: MatmulProblem, schedule: Schedule, cores: int, kind: HalfKind) -> None:
        self._problem = problem
        self._kind = kind
        self._tokens = problem.tokens.size
        # The largest tile has twice the rows, since reading its activations would otherwise saturate the second cache.
        warps = 8 if self._tokens == MOST_TOKENS else 4
        resident = {MOST_TOKENS: 1, MOST_TOKENS // 2: 2}.get(self._tokens, 3)
        self._k = k = RowKernel(f"tensor_cores_{kind}", replace(schedule, workgroup=warps * WARP))
        self._share = SplitK(k, problem, warps * WARP_ROWS, DEPTH, resident * cores)
        self._x = HalfActivations(k, problem, kind, DEPTH)
        self._stages = k.shared(2 * self._tokens * SLOTS * 4, Element.I32)
        self._sums = k.private(self._tokens)
        """As [8 tokens][fragment of 16 rows][upper or lower 8 rows][even or odd token]."""
        self._line = k.local % WARP // 4
        """The row of a fragment of weights, and the token of one of activations."""
        self._quarter = k.local % 4
        # A gated warp has one fragment from the gate, and one with the same outputs from the up matrix.
        per_warp = WARP_ROWS // self._share.tiles.sides
        self._outputs = [k.local // WARP * per_warp + self._line + row for row in range(0, per_warp, 8)]

    def launches(self) -> list[Launch]:
        k = self._k
        share = self._share
        with k.when(share.tiles.has_tokens):
            for n in k.loop(0, self._tokens, unroll=True):
                self._sums[n] = 0.0
            with k.when(share.start < share.stop):
                # The whole workgroup takes the same branch, and CUDA allows barriers there.
                for tile in share.tiles:
                    self._main_loop([(matrix, tile.row(each)) for matrix in tile.matrices for each in self._outputs])
            self._write()
        return [self._x.launch(replace(k.schedule, workgroup=_NARROWING_WORKGROUP)), *share.launches()]

    def _main_loop(self, rows: Sequence[tuple[Any, Int]]) -> None:
        """`rows` are this lane's four, each with its matrix."""
        k = self._k
        share = self._share
        is_interleaved = all(matrix.unit == 8 for matrix, _ in rows)
        readers = [list(self._readers(matrix, row, is_interleaved)) for matrix, row in rows]
        registers = {read: Prefetch(k) for row in readers for read in row}
        for read, prefetch in registers.items():
            prefetch.issue(read, share.start)
        self._copy_activations(share.start, is_interleaved)

        for column in k.loop(share.start, share.stop, DEPTH):
            wait_for_copies(k)
            k.barrier()
            with k.when(column + DEPTH < share.stop):
                self._copy_activations(column + DEPTH, is_interleaved)
            words: list[list[Int]] = [[] for _ in rows]
            for piece in range(4):
                for own, row in zip(words, readers, strict=True):
                    if len(own) == 4 * piece:
                        read = row[piece]
                        own += registers[read].take(read, column)
                        registers[read].issue(read, share.next_run(column))
                self._multiply(column, piece, [own[4 * piece : 4 * piece + 4] for own in words])

    def _readers(self, matrix: Any, row: Int, is_interleaved: bool) -> Iterator[partial[list[Int]]]:
        """A reader for each of the lane's units in a run. Interleaved, the four lanes read 64 bytes together."""
        units = DEPTH // 4 // matrix.unit
        for n in range(units):
            yield partial(
                self._read, matrix, row, 4 * n + self._quarter if is_interleaved else self._quarter * units + n
            )

    def _read(self, matrix: Any, row: Int, unit: Int, column: Int) -> list[Int]:
        """A unit of the run as halves. Past the end of a row it is the last unit, and the activations are zeros."""
        unit += column // matrix.unit
        if self._problem.columns % DEPTH:
            unit = minimum(unit, self._problem.columns // matrix.unit - 1)
        if isinstance(matrix, PackedRows) and self._kind == "f16":
            return _widen(matrix.levels(row, unit), matrix.factors(row, unit))
        return list(matrix.halves(row, unit, self._kind))

    def _copy_activations(self, column: Int, is_interleaved: bool) -> None:
        k = self._k
        slot = k.local % SLOTS
        piece = slot if is_interleaved else slot % 4 * 4 + slot // 4
        token = k.local // SLOTS
        for first in range(0, self._tokens, k.workgroup // SLOTS):
            target = self._place(column, token, slot) + first * SLOTS * 4
            copy_async(
                self._stages, target, self._x.words, self._share.tiles.vector(token + first), column // 2 + 4 * piece
            )
        commit_copies(k)

    def _place(self, column: Int, token: Int, slot: Int) -> Int:
        """Odd tokens swap their runs of four slots, so that the eight lanes which read together hit all banks."""
        return ((column // DEPTH % 2 * self._tokens + token) * SLOTS + (slot ^ token % 2 * 4)) * 4

    def _multiply(self, column: Int, piece: int, words: Sequence[Sequence[Int]]) -> None:
        """Add eight columns of each lane to the sums. `words` has four words of halves for each of its rows."""
        place = self._place(column, self._line, 4 * piece + self._quarter)
        for token in self._k.loop(0, self._tokens, 8, unroll=True):
            x = self._stages.load4(0, place + token * (SLOTS * 4))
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


def _widen(levels: Sequence[Int], factors: Sequence[tuple[Any, Any]]) -> list[Int]:
    """A chunk's weights as halves, in three instructions for each pair."""
    words = []
    for step, signed in enumerate(levels):
        scale, offset = factors[step * len(factors) // len(levels)]
        minus_offset = 0 if offset is None else pack_halves(-offset, -offset)
        for pair in (0x4140, 0x4342):
            biased = permute_bytes(signed ^ 0x80808080, _BYTE_TO_HALF, pair)
            words.append(fma_halves(fma_halves(biased, _ONES, _MINUS_1152), pack_halves(scale, scale), minus_offset))
    return words
