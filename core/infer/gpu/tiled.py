"""Products for many tokens, on ordinary arithmetic units.

A workgroup has TILE rows of weights and TILE tokens. It brings a few columns of both into its own memory, as
[quad of words][row][4] so that neighbours read neighbouring banks, and each invocation then adds to a block of
outputs that it keeps in registers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from infer.gpu.layout import FloatRows, PackedRows
from infer.gpu.products import Blocks, Product, add_chunk, quantize_chunk
from infer.kernels import Launch, Operand
from infer.lang import Array, Element, Float, Int, Schedule, fma, minimum
from infer.ops import RowKernel
from infer.packing import CHUNK
from infer.tensor import Scratch

TILE = 64
WORKGROUP = 128
ACROSS = 16
"""Invocations along the outputs. The rest lie along the tokens."""
DEPTH = 2
"""Chunks of int8 in a round, so that each row gives 32 bytes or more."""


def stage_weights(
    k: RowKernel, blocks: Blocks, start: Int, stop: Int, columns: int
) -> Iterator[tuple[PackedRows | FloatRows, Int, Int, Int, Int]]:
    """Shares out a round of `columns` columns, which ends early at `stop`.

    Gives the matrix, the row and unit to read there, and the row and unit of the tile that they are for.
    """
    for block in blocks:
        for side, matrix in enumerate(block.matrices):
            units = columns // matrix.unit
            for item in k.spread(blocks.size * units):
                unit = minimum(start // matrix.unit + item % units, stop // matrix.unit - 1)
                yield matrix, block.row(item // units), unit, side * blocks.size + item // units, item % units


def quantize(site: Product, schedule: Schedule) -> tuple[Launch, Operand[Scratch], Operand[Scratch]]:
    """A launch that writes, for each chunk of each row, the eight words and four scales of `quantize_chunk`."""
    chunks = site.inputs[0].spec.width // CHUNK
    words, scales = Operand("words", Scratch(chunks * 32)), Operand("scales", Scratch(chunks * 16))
    k = RowKernel("quantize", replace(schedule, workgroup=min(schedule.workgroup, 64), subgroup=0))
    x = k.floats(site.inputs[0])
    outs = k.buffer(words, Element.I32, chunks * 8, writable=True), k.floats(scales, writable=True)
    with k.row() as row:
        for chunk in k.spread(chunks):
            for out, values in zip(outs, quantize_chunk(x, row, chunk), strict=True):
                for n, value in enumerate(values):
                    out[row, chunk * len(values) + n] = value
    return k.launch(), words, scales


def tiled_int8(site: Product, schedule: Schedule) -> list[Launch]:
    first, words, scales = quantize(site, schedule)
    frame = _Frame("tiled_int8", site, schedule)
    k, columns = frame.k, site.inputs[0].spec.width
    x_words, x_scales = k.buffer(words, Element.I32, columns // 4), k.floats(scales)
    w_tile, x_tile = (k.shared(TILE * DEPTH * 8, Element.I32) for _ in range(2))
    w_factors, x_factors = (k.shared(TILE * DEPTH * 4) for _ in range(2))
    parts = max(matrix.spec.layout.parts for matrix in site.inputs[1:])
    has_offset = any(matrix.spec.layout.has_offset for matrix in site.inputs[1:])

    for start in frame.rounds(DEPTH * CHUNK):
        for matrix, row, chunk, r, c in stage_weights(k, frame.blocks, start, columns, DEPTH * CHUNK):
            assert isinstance(matrix, PackedRows)
            _put(w_tile, 2 * c, r, matrix.levels(row, chunk))
            factors = (matrix.factors(row, chunk) * parts)[:parts]
            _put(w_factors, c, r, [0.0 if value is None else value for pair in factors for value in pair])
        for item in k.spread(TILE * DEPTH):
            t, c = item // DEPTH, item % DEPTH
            token, chunk = frame.token(t), minimum(start // CHUNK + c, columns // CHUNK - 1)
            _put(x_tile, 2 * c, t, x_words.load4(token, chunk * 8) + x_words.load4(token, chunk * 8 + 4))
            _put(x_factors, c, t, x_scales.load4(token, chunk * 4))
        k.barrier()
        for c in k.loop(0, minimum((columns - start) // CHUNK, DEPTH)):

            def product(total: Float, w: Sequence[Float], x: Sequence[Float]) -> Float:
                factors = [(w[8 + 2 * part], w[9 + 2 * part] if has_offset else None) for part in range(parts)]
                return add_chunk(total, w[:8], factors, x[:8], x[8:])

            frame.accumulate(
                lambda r, c=c: _get(w_tile, 2 * c, r) + _get(w_tile, 2 * c + 1, r) + _get(w_factors, c, r),
                lambda t, c=c: _get(x_tile, 2 * c, t) + _get(x_tile, 2 * c + 1, t) + _get(x_factors, c, t),
                product,
            )
    return [first, frame.launch()]


def tiled_float(site: Product, schedule: Schedule) -> list[Launch]:
    frame = _Frame("tiled_float", site, schedule)
    k, columns, quads = frame.k, site.inputs[0].spec.width, CHUNK // 4
    x, w_tile, x_tile = k.floats(site.inputs[0]), k.shared(TILE * CHUNK), k.shared(TILE * CHUNK)

    def product(total: Float, weights: Sequence[Float], values: Sequence[Float]) -> Float:
        for weight, value in zip(weights, values, strict=True):
            total = fma(weight, value, total)
        return total

    for start in frame.rounds(CHUNK):
        for matrix, row, unit, r, u in stage_weights(k, frame.blocks, start, columns, CHUNK):
            _put(w_tile, u * (matrix.unit // 4), r, matrix.floats(row, unit))
        for item in k.spread(TILE * quads):
            _put(x_tile, item % quads, item // quads, x.load4(frame.token(item // quads), start + item % quads * 4))
        k.barrier()
        for quad in k.loop(0, quads):
            frame.accumulate(lambda r, q=quad: _get(w_tile, q, r), lambda t, q=quad: _get(x_tile, q, t), product)
    return [frame.launch()]


def _put(tile: Array, quad: Int, row: Int, values: Sequence[Float]) -> None:
    for n, value in enumerate(values):
        tile[(quad * TILE + row) * 4 + (n // 4 * TILE * 4 + n % 4)] = value


def _get(tile: Array, quad: Int, row: Int) -> list[Float]:
    return tile.load4(0, (quad * TILE + row) * 4)


class _Frame:
    """The loop over columns, and each invocation's block of outputs."""

    def __init__(self, name: str, site: Product, schedule: Schedule) -> None:
        self.k = k = RowKernel(name, replace(schedule, workgroup=WORKGROUP, subgroup=0))
        self.blocks, self._columns = Blocks(k, site, TILE), site.inputs[0].spec.width
        self._rows = [k.local % ACROSS + r for r in range(0, TILE, ACROSS)]
        self._tokens = [k.local // ACROSS + t for t in range(0, TILE, WORKGROUP // ACROSS)]
        self._totals = [[k.variable(0.0) for _ in self._rows] for _ in self._tokens]

    def token(self, t: Int) -> Int:
        return minimum(self.k.group_y * TILE + t, self.k.step.rows - 1)

    def rounds(self, columns: int) -> Iterator[Int]:
        """Each round's first column. After the last, the outputs are written."""
        k, blocks = self.k, self.blocks
        with k.when(k.group_y * TILE < k.step.rows):
            for start in k.loop(0, self._columns, columns):
                yield start
                k.barrier()
            per_side = len(self._rows) // blocks.sides
            for block in blocks:
                for t, totals in zip(self._tokens, self._totals, strict=True):
                    for n, r in enumerate(self._rows[:per_side]):
                        blocks.write(block, k.group_y * TILE + t, r, [total.value for total in totals[n::per_side]])

    def accumulate(
        self,
        weights: Callable[..., Sequence[Float]],
        values: Callable[..., Sequence[Float]],
        product: Callable[[Float, Sequence[Float], Sequence[Float]], Float],
    ) -> None:
        rows = [weights(r) for r in self._rows]
        for t, totals in zip(self._tokens, self._totals, strict=True):
            x = values(t)
            for total, w in zip(totals, rows, strict=True):
                total.value = product(total.value, w, x)

    def launch(self) -> Launch:
        return self.k.launch(self.blocks.groups, TILE)
