"""What the backends' own layouts share: the codes of a chunk of 32 weights, in as many words as a code has bits.

A *step* is a word with a byte for each of four neighbouring weights, and a chunk is eight steps. Codes are cut into
planes of 8, 4, 2 or 1 bits, from the low bits up, and a plane of width w packs 8 / w steps into each of its w words.
So every width from 1 to 8 bits takes no more space than in the file, and unpacks with a shift and a mask a plane.
Codes of up to four bits can also be packed for steps that have a nibble for each of eight weights.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeGuard

import numpy as np

from infer.formats import Block, BlockFormat, CodebookFormat, Format, Traits
from infer.formats.base import sample_blocks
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
        _factors_fit(traits)
        and traits.bits <= (4 if traits.table else 8)
        and all(isinstance(level, int) for level in (traits.zero, *levels))
        and max(levels) - min(levels) < 256
        and _codes_fit(format)
    )


def packable_codebook(format: Format) -> TypeGuard[CodebookFormat]:
    """Whether it is a codebook format whose weights are signed bytes with the factors that tuned kernels know."""
    if not isinstance(format, CodebookFormat):
        return False
    if type(format).value is not CodebookFormat.value or type(format).level is not CodebookFormat.level:
        return False  # It has arithmetic of its own.
    least = format.distinct_values[0] - abs(format.delta)
    most = format.distinct_values[-1] + abs(format.delta)
    signs_fit = not format.has_signs or (least >= 0 and not format.delta)
    return _factors_fit(format.traits) and least >= -128 and most < 128 and signs_fit


def _factors_fit(traits: Traits) -> bool:
    return (
        traits.weights % CHUNK == 0
        and (traits.group == CHUNK // 2 or traits.group % CHUNK == 0)
        and "wide" not in (traits.group_scale, traits.group_min)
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


def pack_chunk(codes: Sequence[Int], bits: int, lane: int = 8) -> list[Int]:
    """The words of a chunk. `lane` is the number of bits that a step has for each weight: 8 or 4."""
    per_step = 32 // lane
    steps = [sum(codes[first + i] << lane * i for i in range(per_step)) for first in range(0, CHUNK, per_step)]
    return [
        sum((steps[first + n] >> low & _mask(width, lane)) << n * width for n in range(lane // width))
        for width, low in planes(bits)
        for first in range(0, len(steps), lane // width)
    ]


def unpack_step(word: Callable[[Int, int], Int], bits: int, step: Int, lane: int = 8, at: int = 0) -> Int:
    """The codes of a step, each from bit `at` of its lane.

    `word(n, low)` reads word n of the plane whose lowest bit is `low`.
    """
    result: Int = 0
    for width, low in planes(bits):
        source = word(step // (lane // width), low)
        stored_at = step % (lane // width) * width
        target = low + at
        if isinstance(stored_at, int):
            moved = source >> stored_at - target if stored_at > target else source << target - stored_at
        else:
            moved = source >> stored_at << target
        result |= moved if width == lane else moved & _mask(width, lane) << target
    return result


def _mask(width: int, lane: int) -> int:
    """The lowest `width` bits of each lane of a word."""
    return sum((1 << width) - 1 << at for at in range(0, 32, lane))
