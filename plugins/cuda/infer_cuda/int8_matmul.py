"""Matmul of quantised weights and many tokens, on int8 tensor cores.

A workgroup of four warps brings DEPTH chunks of its weights and of its tokens into shared memory, as signed bytes.
Each warp has half of the rows and half of the tokens. One `mma.sync` multiplies 16 rows by 8 tokens, over columns that
share a scale. Scaling its sums is what limits the speed, so that is kept to two multiply-adds each, and a third for
formats with minima.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from infer.gpu import MatmulProblem, OutputTiles, PackedRows
from infer.kernels import Launch
from infer.lang import Element, Float, Int, Kernel, Schedule, Value, Variable, float_from_bits, fma, minimum
from infer.ops import RowKernel
from infer_cuda.dialect import WARP
from infer_cuda.intrinsics import ldmatrix, mma_bytes

CHUNK = PackedRows.unit
DEPTH = 4
STRIDE = DEPTH * 8 + 4
"""Words from one row of a tile to the next. The spare ones put neighbouring rows in different banks."""
BIAS = 1.5 * 2**23
BIAS_BITS = 0x4B400000
"""A sum that starts from these bits is the float BIAS + sum. That saves a conversion, which is four times slower."""


def int8_matmul(problem: MatmulProblem, schedule: Schedule) -> list[Launch]:
    quantize, words, scales = problem.quantize(schedule)
    k = RowKernel("matrix_int8", replace(schedule, workgroup=4 * WARP))
    columns = problem.columns
    batch = problem.tokens.size
    # Taller tiles read the activations less often, but for few tokens they would leave multiprocessors idle.
    height = 128 if problem.max_rows > 64 else 64
    tiles = OutputTiles(k, problem, height)
    x_words = k.buffer(words, Element.I32, columns // 4)
    x_scales = k.buffer(scales, Element.F32, columns // 8)
    weights = _SharedTile(k, height)
    tokens = _SharedTile(k, batch)
    scaling = _Scaling(problem)

    # A warp has runs of 16 rows and of 16 tokens: the same rows of a gate as of its up matrix.
    warp = k.local // WARP
    lane = k.local % WARP
    output_runs = [warp % 2 * (tiles.size // 2) + r for r in range(0, tiles.size // 2, 16)]
    row_runs = [run + side * tiles.size for side in range(tiles.sides) for run in output_runs]
    token_runs = [warp // 2 * (batch // 2) + t for t in range(0, batch // 2, 16)]
    own_tokens = [run + lane % 4 * 2 + t for run in token_runs for t in (0, 1, 8, 9)]

    with k.when(tiles.has_tokens):
        totals = [[[k.variable(0.0) for _ in own_tokens] for _ in (0, 8)] for _ in row_runs]
        for start in tiles.column_loop(DEPTH * CHUNK):
            for matrix, row, chunk, r, c in tiles.stage_weights(start, DEPTH * CHUNK):
                assert isinstance(matrix, PackedRows)
                weights.put(r, c, *scaling.read(matrix, row, chunk))
            for item in k.spread(batch * DEPTH):
                t = item // DEPTH
                c = item % DEPTH
                token = tiles.vector(t)
                chunk = minimum(start // CHUNK + c, columns // CHUNK - 1)
                levels = x_words.load4(token, chunk * 8) + x_words.load4(token, chunk * 8 + 4)
                tokens.put(t, c, levels, x_scales.load4(token, chunk * 4))
            k.barrier()
            for c in k.loop(0, minimum((columns - start) // CHUNK, DEPTH)):
                xs = [tokens.fragment(run, c) for run in token_runs]
                x_factors = [tokens.factors(t, c) for t in own_tokens]
                for run, pair in zip(row_runs, totals, strict=True):
                    w_factors = [weights.factors(run + lane // 4 + r, c) for r in (0, 8)]
                    scaling.accumulate(pair, weights.fragment(run, c), w_factors, xs, x_factors)
            k.barrier()

        for tile in tiles:
            for i, run in enumerate(output_runs):
                for half, r in enumerate((0, 8)):
                    for n, t in enumerate(own_tokens):
                        sides = [pair[half][n].value for pair in totals[i :: len(output_runs)]]
                        tiles.write(tile, t, run + lane // 4 + r, sides)
    return [quantize, tiles.launch()]


class _SharedTile:
    """Rows in shared memory. Each of their DEPTH chunks is eight words of levels, and up to four factors."""

    def __init__(self, k: Kernel, rows: int) -> None:
        self._k = k
        self._pitch = rows + 2  # The same row of neighbouring chunks lies in different banks.
        self._levels = k.shared(rows * STRIDE, Element.I32)
        self._factors = k.shared(DEPTH * self._pitch * 4)

    def put(self, row: Int, chunk: Int, levels: Sequence[Int], factors: Sequence[Float]) -> None:
        for n, word in enumerate(levels):
            self._levels[row * STRIDE + chunk * 8 + n] = word
        for n, factor in enumerate(factors):
            self._factors[(chunk * self._pitch + row) * 4 + n] = factor

    def factors(self, row: Int, chunk: Int) -> list[Value]:
        return self._factors.load4(0, (chunk * self._pitch + row) * 4)

    def fragment(self, first: Int, chunk: Int) -> list[Value]:
        """This lane's words of 16 rows: of the upper and the lower eight, in one half of the chunk, then the other."""
        lane = self._k.local % WARP
        at = (first + lane % 16) * STRIDE + chunk * 8 + lane // 16 * 4
        return ldmatrix(self._levels, at)


class _Scaling:
    """The cheapest way to scale sums that serves all the matrices of a launch."""

    def __init__(self, problem: MatmulProblem) -> None:
        layouts = problem.layouts
        traits = [layout.format.traits for layout in layouts]
        self._parts = max(layout.parts for layout in layouts)
        # A zero point that is taken off each level once need not be taken off each sum.
        zeros = {None if each.block_min or each.table or each.bits == 8 else each.zero for each in traits}
        self._zero = zeros.pop() if len(zeros) == 1 and zeros <= set(range(128)) else None
        self._offsets = self._zero is None and any(layout.has_offset for layout in layouts)
        # A half times a byte has so few digits that its product with BIAS is exact.
        self._short_scales = all(each.block_scale == "f16" for each in traits)

    def read(self, matrix: PackedRows, row: Int, chunk: Int) -> tuple[list[Int], list[Float]]:
        """A chunk's levels, and the scale and offset of each of its parts."""
        levels = matrix.levels(row, chunk)
        factors = (matrix.factors(row, chunk) * self._parts)[: self._parts]
        if self._zero:
            levels = [word + (128 - self._zero) * 0x01010101 ^ 0x80808080 for word in levels]
        return levels, [x for scale, offset in factors for x in (scale, 0.0 if offset is None else offset)]

    def accumulate(
        self,
        totals: Sequence[Sequence[Variable]],
        w: Sequence[Value],
        w_factors: Sequence[Sequence[Value]],
        xs: Sequence[Sequence[Value]],
        x_factors: Sequence[Sequence[Value]],
    ) -> None:
        """Add a chunk to the totals of this lane's two rows in the fragment `w`, for its tokens in all of `xs`."""
        for part in range(self._parts):
            words = slice(None) if self._parts == 1 else slice(2 * part, 2 * part + 2)
            products = [mma_bytes(BIAS_BITS, w[words], x[words][eight::2]) for x in xs for eight in (0, 1)]
            for half, (row, factors) in enumerate(zip(totals, w_factors, strict=True)):
                scale, offset = factors[2 * part : 2 * part + 2]
                sums = [float_from_bits(bits) for product in products for bits in product[2 * half : 2 * half + 2]]
                for total, biased, x in zip(row, sums, x_factors, strict=True):
                    scaled = fma(biased, scale, scale * -BIAS) if self._short_scales else (biased - BIAS) * scale
                    total.value = fma(scaled, x[0], total.value)
                    if self._offsets:
                        total.value = fma(-offset, x[3 if self._parts == 1 else 1 + part], total.value)
