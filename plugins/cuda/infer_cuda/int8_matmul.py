"""Matmul of quantised weights and many tokens, on int8 tensor cores.

A workgroup of four warps brings DEPTH chunks of its weights and of its tokens into shared memory, as signed bytes.
Each warp has half of the rows and half of the tokens. One `mma.sync` multiplies 16 rows by 8 tokens, over columns that
share a scale. Scaling its sums is what limits the speed, so that is kept to two multiply-adds each, and a third for
formats with minima.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from infer.gpu import MatmulProblem, PackedRows, SplitK, StagedLoop, Stager
from infer.kernels import Launch
from infer.lang import Element, Float, Int, Kernel, Schedule, Value, Variable, float_from_bits, fma, minimum
from infer.ops import RowKernel
from infer_cuda.dialect import WARP
from infer_cuda.intrinsics import ldmatrix, mma_bytes

CHUNK = PackedRows.unit
DEPTH = 4
STRIDE = DEPTH * 8 + 4
"""Words from one row of a tile to the next. The spare ones put neighbouring rows in different banks."""
RESIDENT = 2
"""Workgroups that a multiprocessor runs at once."""
BIAS = 1.5 * 2**23
BIAS_BITS = 0x4B400000
"""A sum that starts from these bits is the float BIAS + sum. That saves a conversion, which is four times slower."""


def int8_matmul(problem: MatmulProblem, schedule: Schedule, cores: int) -> list[Launch]:
    quantize, words, scales = problem.quantize(schedule)
    k = RowKernel("matrix_int8", replace(schedule, workgroup=4 * WARP))
    columns = problem.columns
    batch = problem.tokens.size
    # Taller tiles read the activations less often, but for few tokens they would leave multiprocessors idle.
    height = 128 if problem.max_rows > 64 else 64
    share = SplitK(k, problem, height, DEPTH * CHUNK, RESIDENT * cores)
    tiles = share.tiles
    x_words = k.buffer(words, Element.I32, columns // 4)
    x_scales = k.buffer(scales, Element.F32, columns // 8)
    weights = _SharedTile(k, height)
    tokens = _SharedTile(k, batch)
    layouts = problem.layouts
    scalings = [_Scaling.of(layouts[n : n + tiles.sides]) for n in range(0, len(layouts), tiles.sides)]

    # A warp has runs of 16 rows and of 16 tokens: the same rows of a gate as of its up matrix.
    warp = k.local // WARP
    lane = k.local % WARP
    output_runs = [warp % 2 * (tiles.size // 2) + r for r in range(0, tiles.size // 2, 16)]
    row_runs = [run + side * tiles.size for side in range(tiles.sides) for run in output_runs]
    token_runs = [warp // 2 * (batch // 2) + t for t in range(0, batch // 2, 16)]
    own_tokens = [run + lane % 4 * 2 + t for run in token_runs for t in (0, 1, 8, 9)]

    def read_weights(matrix: PackedRows, row: Int, chunk: Int) -> list[Float]:
        """A chunk's levels, and the scale and offset of each of its halves."""
        factors = (matrix.factors(row, chunk) * 2)[:2]
        return matrix.levels(row, chunk) + [0.0 if value is None else value for pair in factors for value in pair]

    def read_tokens(row: Int, chunk: Int) -> list[Float]:
        return x_words.load4(row, chunk * 8) + x_words.load4(row, chunk * 8 + 4) + x_scales.load4(row, chunk * 4)

    def own_scaling() -> Iterator[_Scaling]:
        """The scaling of this workgroup's matrix. Where the matrices differ in it, each has a branch."""
        if len(set(scalings)) == 1:
            return iter(scalings[:1])
        return (scaling for _, scaling in zip(tiles, scalings, strict=True))

    stagers = Stager(read_weights, lambda matrix, *place: weights.put(*place)), Stager(read_tokens, tokens.put)
    with k.when(tiles.has_tokens):
        totals = [[[k.variable(0.0) for _ in own_tokens] for _ in (0, 8)] for _ in row_runs]
        for start in StagedLoop(k, share, columns, batch, CHUNK, columns // CHUNK).runs(*stagers):
            for scaling in own_scaling():
                for c in k.loop(0, minimum((columns - start) // CHUNK, DEPTH)):
                    xs = [tokens.fragment(run, c) for run in token_runs]
                    x_factors = [tokens.factors(t, c) for t in own_tokens]
                    for run, pair in zip(row_runs, totals, strict=True):
                        w_factors = [weights.factors(run + lane // 4 + r, c) for r in (0, 8)]
                        scaling.accumulate(pair, weights.fragment(run, c), w_factors, xs, x_factors)

        for write in share.writers():
            for i, run in enumerate(output_runs):
                for half, r in enumerate((0, 8)):
                    for n, t in enumerate(own_tokens):
                        write(t, run + lane // 4 + r, [pair[half][n].value for pair in totals[i :: len(output_runs)]])
    return [quantize, *share.launches()]


class _SharedTile:
    """Rows in shared memory. Each of their DEPTH chunks is eight words of levels, and up to four factors."""

    def __init__(self, k: Kernel, rows: int) -> None:
        self._k = k
        self._pitch = rows + 2  # The same row of neighbouring chunks lies in different banks.
        self._levels = k.shared(rows * STRIDE, Element.I32)
        self._factors = k.shared(DEPTH * self._pitch * 4)

    def put(self, row: Int, chunk: Int, values: Sequence[Float]) -> None:
        for at in (0, 4):
            self._levels.store4(0, row * STRIDE + chunk * 8 + at, values[at : at + 4])
        self._factors.store4(0, (chunk * self._pitch + row) * 4, values[8:])

    def factors(self, row: Int, chunk: Int) -> list[Value]:
        return self._factors.load4(0, (chunk * self._pitch + row) * 4)

    def fragment(self, first: Int, chunk: Int) -> list[Value]:
        """This lane's words of 16 rows: of the upper and the lower eight, in one half of the chunk, then the other."""
        lane = self._k.local % WARP
        at = (first + lane % 16) * STRIDE + chunk * 8 + lane // 16 * 4
        return ldmatrix(self._levels, at)


@dataclass(frozen=True)
class _Scaling:
    """The cheapest way to scale the sums of one matrix, or of a gate and an up matrix."""

    parts: int
    has_offset: bool
    has_short_scales: bool
    """A half times a byte has so few digits that its product with BIAS is exact."""

    @classmethod
    def of(cls, layouts: Sequence[Any]) -> _Scaling:
        is_short = all(layout.format.traits.block_scale == "f16" for layout in layouts)
        return cls(max(layout.parts for layout in layouts), any(layout.has_offset for layout in layouts), is_short)

    def accumulate(
        self,
        totals: Sequence[Sequence[Variable]],
        w: Sequence[Value],
        w_factors: Sequence[Sequence[Value]],
        xs: Sequence[Sequence[Value]],
        x_factors: Sequence[Sequence[Value]],
    ) -> None:
        """Add a chunk to the totals of this lane's two rows in the fragment `w`, for its tokens in all of `xs`."""
        for part in range(self.parts):
            words = slice(None) if self.parts == 1 else slice(2 * part, 2 * part + 2)
            products = [mma_bytes(BIAS_BITS, w[words], x[words][eight::2]) for x in xs for eight in (0, 1)]
            for half, (row, factors) in enumerate(zip(totals, w_factors, strict=True)):
                scale, offset = factors[2 * part : 2 * part + 2]
                sums = [float_from_bits(bits) for product in products for bits in product[2 * half : 2 * half + 2]]
                for total, biased, x in zip(row, sums, x_factors, strict=True):
                    scaled = fma(biased, scale, scale * -BIAS) if self.has_short_scales else (biased - BIAS) * scale
                    total.value = fma(scaled, x[0], total.value)
                    if self.has_offset:
                        total.value = fma(-offset, x[3 if self.parts == 1 else 1 + part], total.value)
