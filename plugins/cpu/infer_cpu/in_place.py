"""Products with matrices that stay as they lie in the file. A format's description runs on a row to each lane."""

from __future__ import annotations

import functools
import math
from typing import TypeGuard

from infer.formats import Block, BlockFormat, CodebookFormat, Format
from infer.lang import Element, Int, Kernel, to_float
from infer.tensor import CHUNK, InPlace, Matrix, packable, packable_codebook
from infer_cpu.bit_fields import BitFields
from infer_cpu.codebooks import CodebookCodes, block_format
from infer_cpu.lanes import Lanes, Span
from infer_cpu.native import SLICE, Native
from infer_cpu.tiles import CodeTiles, FloatTiles

_LARGEST_SPAN = 4096
"""The most bytes of a row that can be transposed at a time in a thread's scratch memory."""
_LARGEST_BLOCK = 512
"""The most weights in a block that is unpacked to int8. Its code is unrolled, and it must fit the scratch memory."""


def fits(matrix: Matrix) -> bool:
    format = matrix.layout.format
    is_small = format.size_of((_span(format),)) <= _LARGEST_SPAN
    return isinstance(matrix.layout, InPlace) and matrix.columns % CHUNK == 0 and is_small


def takes_int8(format: Format) -> TypeGuard[BlockFormat | CodebookFormat]:
    return (packable(format) or packable_codebook(format)) and format.weights <= _LARGEST_BLOCK


def _span(format: Format) -> int:
    """The fewest weights that are whole blocks and whole chunks."""
    return math.lcm(format.weights, CHUNK)


@functools.cache
def decoding_panel(format: Format) -> Native:
    k = Kernel("decode")
    span = _span(format)
    words = k.buffer("words", Element.I32)
    weights = k.buffer("weights", Element.F32, writable=True)
    row = Block(lambda at: words[at >> 2] >> (at & 3) * 8 & 255)
    for i, weight in enumerate(format.run(row, k.group_x if span > CHUNK else 0, CHUNK)):
        weights[i] = weight
    defines = ("SPAN", span), ("SPAN_BYTES", format.size_of((span,))), ("DECODE", Lanes().macro(k))
    return Native("panel_in_place.c", "panel_in_place", defines)


def float_panel(format: Format, lanes: int) -> Native:
    return Native("panel_in_place_float.c", "panel_in_place_float", tuple(FloatTiles(format, lanes).defines.items()))


@functools.cache
def int8_panel(format: BlockFormat | CodebookFormat, lanes: int) -> Native:
    """Its codes and factors come out as they do from `CodeTiles`, so the two share their arithmetic."""
    defines = CodeTiles(format, lanes).defines
    defines |= {
        "SPAN_BYTES": format.nbytes,
        "BLOCK_BYTES": format.nbytes * lanes,
        "RING": math.lcm(format.weights // CHUNK, SLICE),
        "READ_BLOCK": Lanes().macro(_read_block(block_format(format), int(defines["SPACING_BITS"]))),
    }
    return Native("panel_in_place_int8.c", "panel_in_place_int8", tuple(defines.items()))


def _read_block(format: BlockFormat, spacing: int) -> Kernel:
    k = Kernel("read_block")
    fields = None if isinstance(format, CodebookCodes) else BitFields.of(format)
    block = Span(k, format.nbytes, fields.first_byte if fields else 0)
    codes, group_scales, take = (k.buffer(key, Element.I32, writable=True) for key in ("codes", "group_scales", "TAKE"))
    block_scale, minima = (k.buffer(key, Element.F32, writable=True) for key in ("block_scale", "minima"))

    def described(n: int) -> Int:
        if isinstance(format, CodebookCodes):
            return format.four_codes(block, n) << spacing
        return sum(format.code(block, 4 * n + i) << 8 * i + spacing for i in range(4))

    # Codes that are no plain bit fields, such as packed trits, are worked out by the description itself.
    step = fields.steps(block.word, spacing) if fields else described
    block_scale[0] = format.block_scale(block)
    for chunk, first in enumerate(range(0, format.weights, CHUNK)):
        for part, i in enumerate(range(first, first + CHUNK, min(format.group, CHUNK))):
            group_scales[part] = format.group_scale(block, i // format.group)
            if format.traits.block_min:
                minima[part] = format.block_min(block) * to_float(format.group_min(block, i // format.group))
        for n in range(CHUNK // 4):
            codes[n] = step(first // 4 + n)
        take[0] = chunk
    return k
