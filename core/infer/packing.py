"""What the backends' own layouts share: the codes of a chunk of 32 weights, in as many words as a code has bits.

A *step* is a word with a byte for each of four neighbouring weights, and a chunk is eight steps. Codes are cut into
planes of 8, 4, 2 or 1 bits, from the low bits up, and a plane of width w packs 8 / w steps into each of its w words.
So every width from 1 to 8 bits takes no more space than in the file, and unpacks with a shift and a mask a plane.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeGuard

import numpy as np

from infer.formats import Block, BlockFormat, Format, sample_blocks
from infer.lang import Int

CHUNK = 32
STEPS = CHUNK // 4


def packable(format: Format) -> TypeGuard[BlockFormat]:
    """Whether the tuned kernels know its traits. Any other format is read in place by the portable ones."""
    if not isinstance(format, BlockFormat) or type(format).value is not BlockFormat.value:
        return False  # Traits do not tell all of a format that has arithmetic of its own.
    traits = format.traits
    levels = format.table or (0,)
    return (
        traits.weights % CHUNK == 0
        and (traits.group == CHUNK // 2 or traits.group % CHUNK == 0)
        and traits.bits <= (4 if traits.table else 8)
        and all(isinstance(level, int) for level in (traits.zero, *levels))
        and max(levels) - min(levels) < 256
        and "wide" not in (traits.group_scale, traits.group_min)
        and _codes_fit(format)
    )


@functools.lru_cache(64)
def _codes_fit(format: BlockFormat) -> bool:
    """A subclass may widen its parent's codes and inherit its `bits`. Repacking would cut those codes short."""
    blocks = Block.of(sample_blocks(format.nbytes)[::5])
    codes = format.code(blocks, np.arange(format.weights, dtype=np.int32))
    return bool(np.min(codes) >= 0 and np.max(codes) < 1 << format.bits)


def planes(bits: int) -> list[tuple[int, int]]:
    """Each plane's width and lowest bit. That bit's number is also its first word's."""
    widths = [width for width in (8, 4, 2, 1) if bits & width]
    return [(width, sum(widths[:i])) for i, width in enumerate(widths)]


def pack_chunk(codes: Sequence[Int], bits: int) -> list[Int]:
    steps = [sum(codes[4 * step + i] << 8 * i for i in range(4)) for step in range(STEPS)]
    return [
        sum((step >> low & _mask(width)) << n * width for n, step in enumerate(steps[first : first + 8 // width]))
        for width, low in planes(bits)
        for first in range(0, STEPS, 8 // width)
    ]


def unpack_step(word: Callable[[Int, int], Int], bits: int, step: Int) -> Int:
    """Four codes, a byte each. `word(n, low)` reads word n of the plane whose lowest bit is `low`."""
    result: Int = 0
    for width, low in planes(bits):
        result |= (word(step // (8 // width), low) >> step % (8 // width) * width & _mask(width)) << low
    return result


def _mask(width: int) -> int:
    return 0x01010101 * int(2**width - 1)
