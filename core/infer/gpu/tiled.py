"""Products for many tokens, on ordinary arithmetic units.

A workgroup has TILE rows of weights and up to TILE tokens. It brings a few columns of both into its own memory, as
[quad of words][row][4] so that neighbours read neighbouring banks, and each invocation then adds to a block of
outputs that it keeps in registers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from infer.gpu.layout import FloatRows, PackedRows
from infer.gpu.products import Blocks, Product, add_chunk, quantize_chunk
from infer.kernels import Launch, Operand
from infer.lang import Element, Float, Int, Kernel, Schedule, fma, minimum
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


def quantize(product: Product, schedule: Schedule) -> tuple[Launch, Operand[Scratch], Operand[Scratch]]:
    """A launch that writes, for each chunk of each row, the eight words and four scales of `quantize_chunk`."""
    chunks = product.vectors * product.columns // CHUNK
    words, scales = Operand("words", Scratch(chunks * 32)), Operand("scales", Scratch(chunks * 16))
    k = RowKernel("quantize", replace(schedule, workgroup=min(schedule.workgroup, 64), subgroup=0))
    x = k.floats(product.x)
    outs = k.buffer(words, Element.I32, chunks * 8, writable=True), k.floats(scales, writable=True)
    with k.row() as row:
        for chunk in k.spread(chunks):
            for out, values in zip(outs, quantize_chunk(x, row, chunk), strict=True):
                for n, value in enumerate(values):
                    out[row, chunk * len(values) + n] = value
    return k.launch(), words, scales


def tiled_int8(product: Product, schedule: Schedule) -> list[Launch]:
    first, words, scales = quantize(product, schedule)
    frame = _Frame("tiled_int8", product, schedule)
    k, columns, tokens = frame.k, product.columns, product.batching.size
    x_words, x_scales = k.buffer(words, Element.I32, columns // 4), k.buffer(scales, Element.F32, columns // 8)
    w_tile, x_tile = (_Tile(k, rows, 2 * DEPTH, Element.I32) for rows in (TILE, tokens))
    w_factors, x_factors = (_Tile(k, rows, DEPTH) for rows in (TILE, tokens))
    parts = max(layout.parts for layout in product.layouts)
    has_offset = any(layout.has_offset for layout in product.layouts)

    for start in frame.rounds(DEPTH * CHUNK):
        for matrix, row, chunk, r, c in stage_weights(k, frame.blocks, start, columns, DEPTH * CHUNK):
            assert isinstance(matrix, PackedRows)
            w_tile.put(2 * c, r, matrix.levels(row, chunk))
            factors = (matrix.factors(row, chunk) * parts)[:parts]
            w_factors.put(c, r, [0.0 if value is None else value for pair in factors for value in pair])
        for item in k.spread(tokens * DEPTH):
            t, c = item // DEPTH, item % DEPTH
            token, chunk = frame.blocks.vector(t), minimum(start // CHUNK + c, columns // CHUNK - 1)
            x_tile.put(2 * c, t, x_words.load4(token, chunk * 8) + x_words.load4(token, chunk * 8 + 4))
            x_factors.put(c, t, x_scales.load4(token, chunk * 4))
        k.barrier()
        for c in k.loop(0, minimum((columns - start) // CHUNK, DEPTH)):

            def add(total: Float, w: Sequence[Float], x: Sequence[Float]) -> Float:
                factors = [(w[8 + 2 * part], w[9 + 2 * part] if has_offset else None) for part in range(parts)]
                return add_chunk(total, w[:8], factors, x[:8], x[8:])

            frame.accumulate(
                lambda r, c=c: w_tile.get(2 * c, r) + w_tile.get(2 * c + 1, r) + w_factors.get(c, r),
                lambda t, c=c: x_tile.get(2 * c, t) + x_tile.get(2 * c + 1, t) + x_factors.get(c, t),
                add,
            )
    return [first, frame.blocks.launch()]


def tiled_float(product: Product, schedule: Schedule) -> list[Launch]:
    frame = _Frame("tiled_float", product, schedule)
    k, columns, tokens, quads = frame.k, product.columns, product.batching.size, CHUNK // 4
    x, w_tile, x_tile = product.bind_x(k), _Tile(k, TILE, quads), _Tile(k, tokens, quads)

    def add(total: Float, weights: Sequence[Float], values: Sequence[Float]) -> Float:
        for weight, value in zip(weights, values, strict=True):
            total = fma(weight, value, total)
        return total

    for start in frame.rounds(CHUNK):
        for matrix, row, unit, r, u in stage_weights(k, frame.blocks, start, columns, CHUNK):
            w_tile.put(u * (matrix.unit // 4), r, matrix.floats(row, unit))
        for item in k.spread(tokens * quads):
            t, quad = item // quads, item % quads
            x_tile.put(quad, t, x.load4(frame.blocks.vector(t), minimum(start + 4 * quad, columns - 4)))
        k.barrier()
        for quad in k.loop(0, minimum((columns - start) // 4, quads) if columns % CHUNK else quads):
            frame.accumulate(lambda r, q=quad: w_tile.get(q, r), lambda t, q=quad: x_tile.get(q, t), add)
    return [frame.blocks.launch()]


class _Tile:
    def __init__(self, k: Kernel, rows: int, quads: int, element: Element = Element.F32) -> None:
        self._rows, self._words = rows, k.shared(rows * quads * 4, element)

    def put(self, quad: Int, row: Int, values: Sequence[Float]) -> None:
        for n, value in enumerate(values):
            self._words[(quad * self._rows + row) * 4 + (n // 4 * self._rows * 4 + n % 4)] = value

    def get(self, quad: Int, row: Int) -> list[Float]:
        return self._words.load4(0, (quad * self._rows + row) * 4)


class _Frame:
    """The loop over columns, and each invocation's block of outputs."""

    def __init__(self, name: str, product: Product, schedule: Schedule) -> None:
        self.k = k = RowKernel(name, replace(schedule, workgroup=WORKGROUP, subgroup=0))
        self.blocks = Blocks(k, product, TILE)
        self._rows = [k.local % ACROSS + r for r in range(0, TILE, ACROSS)]
        self._tokens = [k.local // ACROSS + t for t in range(0, product.batching.size, WORKGROUP // ACROSS)]
        self._totals = [[k.variable(0.0) for _ in self._rows] for _ in self._tokens]

    def rounds(self, columns: int) -> Iterator[Int]:
        """Each round's first column. After the last, the outputs are written."""
        k, blocks = self.k, self.blocks
        with k.when(blocks.has_tokens):
            for start in blocks.rounds(columns):
                yield start
                k.barrier()
            per_side = len(self._rows) // blocks.sides
            for block in blocks:
                for t, totals in zip(self._tokens, self._totals, strict=True):
                    for n, r in enumerate(self._rows[:per_side]):
                        blocks.write(block, t, r, [total.value for total in totals[n::per_side]])

    def accumulate(
        self,
        weights: Callable[..., Sequence[Float]],
        values: Callable[..., Sequence[Float]],
        add: Callable[[Float, Sequence[Float], Sequence[Float]], Float],
    ) -> None:
        rows = [weights(r) for r in self._rows]
        for t, totals in zip(self._tokens, self._totals, strict=True):
            x = values(t)
            for total, w in zip(totals, rows, strict=True):
                total.value = add(total.value, w, x)
