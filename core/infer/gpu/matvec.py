"""Products for a few tokens, bound by memory bandwidth.

Neighbouring invocations take neighbouring chunks of the same ROWS rows, so loads coalesce, and each activation that
is fetched serves all of those rows. With int8 dot products, the workgroup first quantises the activations into its own
memory, which saves a launch. An output is summed in one order for any number of tokens.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from infer.gpu.layout import FloatRows, PackedRows
from infer.gpu.products import Blocks, Product, add_chunk, quantize_chunk, takes_int8
from infer.kernels import Launch
from infer.lang import Array, Element, Int, Kernel, Schedule, Variable, fma, minimum
from infer.ops import RowKernel
from infer.packing import CHUNK

WORKGROUP = 128
ROWS = 4
TOKENS = 4
"""Tokens that share each read of the weights, when there is more than one."""
SHARED_CHUNKS = 192
"""Chunks of activations that a workgroup holds at a time: 9 KiB."""

Stream = tuple[Int, Sequence[Variable]]
"""A row of weights, with its total for each token."""


def matvec(site: Product, schedule: Schedule, *, int8: bool) -> list[Launch]:
    k = RowKernel("matvec", replace(schedule, workgroup=min(schedule.workgroup, WORKGROUP)))
    chunks, tokens = site.inputs[0].spec.width // CHUNK, 1 if site.max_rows == 1 else TOKENS
    lanes = _lanes(chunks, k)
    blocks, x = Blocks(k, site, k.workgroup // lanes * ROWS), k.floats(site.inputs[0])
    lane, slot, per_side = k.local % lanes, k.local // lanes, ROWS // blocks.sides
    span = min(max(SHARED_CHUNKS // tokens // lanes, 1) * lanes, chunks) if int8 else chunks
    quantized = _Quantized(k, tokens, span) if int8 and any(takes_int8(site)) else None

    with k.rows(tokens) as rows:
        totals = [[k.variable(0.0) for _ in rows] for _ in range(ROWS)]
        for start in k.loop(0, chunks, span) if span < chunks else [0]:
            stop = minimum(start + span, chunks) if span < chunks else chunks
            if quantized:
                quantized.fill(x, rows, start, stop)
            for block in blocks:
                for side, matrix in enumerate(block.matrices):
                    streams = [(block.row(slot * per_side + r), totals[side * per_side + r]) for r in range(per_side)]
                    if quantized and isinstance(matrix, PackedRows):
                        for chunk in k.loop(start + lane, stop, lanes):
                            quantized.multiply(matrix, streams, chunk, start)
                    else:
                        units = CHUNK // matrix.unit
                        for unit in k.loop(start * units + lane, stop * units, lanes):
                            _multiply_floats(matrix, streams, unit, x, rows)
            if span < chunks:
                k.barrier()

        sums = [k.sum_lanes([each[t].value for each in totals], lanes) for t in range(tokens)]
        for block in blocks:
            with k.when(lane == 0):
                for t in range(tokens):
                    for r in range(per_side):
                        blocks.write(block, k.group_y * tokens + t, slot * per_side + r, sums[t][r::per_side])
    return [k.launch(blocks.groups, tokens)]


def _lanes(chunks: int, k: Kernel) -> int:
    """Invocations to a row: enough for 128 bytes together, and then the most that leave fewest idle."""
    choices = [lanes for lanes in (32, 16, 8) if lanes <= min(max(k.subgroup or 32, 8), k.workgroup)]
    return min(choices or [k.workgroup], key=lambda lanes: -chunks % lanes)


def _multiply_floats(
    matrix: PackedRows | FloatRows, streams: Sequence[Stream], unit: Int, x: Array, rows: Sequence[Int]
) -> None:
    weights = [matrix.floats(row, unit) for row, _ in streams]
    for t, token in enumerate(rows):
        values = [value for at in range(0, matrix.unit, 4) for value in x.load4(token, unit * matrix.unit + at)]
        for (_, totals), row in zip(streams, weights, strict=True):
            total = totals[t].value
            for weight, value in zip(row, values, strict=True):
                total = fma(weight, value, total)
            totals[t].value = total


class _Quantized:
    """Activations in workgroup memory: words as [token][half][chunk][4], and scales as [token][chunk][4]."""

    def __init__(self, k: Kernel, tokens: int, span: int) -> None:
        self._k, self._tokens, self._span = k, tokens, span
        self._words, self._scales = k.shared(tokens * span * 8, Element.I32), k.shared(tokens * span * 4)

    def fill(self, x: Array, rows: Sequence[Int], start: Int, stop: Int) -> None:
        k, span = self._k, self._span
        for item in k.spread(self._tokens * span):
            t, c = (item // span, item % span) if self._tokens > 1 else (0, item)
            words, scales = quantize_chunk(x, minimum(rows[0] + t, rows[-1]), minimum(start + c, stop - 1))
            for n, word in enumerate(words):
                self._words[((2 * t + n // 4) * span + c) * 4 + n % 4] = word
            for n, scale in enumerate(scales):
                self._scales[item * 4 + n] = scale
        k.barrier()

    def multiply(self, matrix: PackedRows, streams: Sequence[Stream], chunk: Int, start: Int) -> None:
        weights = [(matrix.levels(row, chunk), matrix.factors(row, chunk)) for row, _ in streams]
        for t in range(self._tokens):
            c, span = chunk - start, self._span
            words = [word for half in (0, 1) for word in self._words.load4(0, ((2 * t + half) * span + c) * 4)]
            scales = self._scales.load4(0, (t * span + c) * 4)
            for (_, totals), (levels, factors) in zip(streams, weights, strict=True):
                totals[t].value = add_chunk(totals[t].value, levels, factors, words, scales)
