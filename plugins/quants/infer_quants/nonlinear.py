"""Four-bit codes that index a table of levels, which lie closer together near zero."""

import numpy as np

from infer.formats import Block, BlockFormat
from infer.lang import Float, Int, float_from_bits, where
from infer_quants.fields import field, joined, known, packed
from infer_quants.fitting import (
    Bytes,
    Floats,
    best_scale,
    factored,
    for_each_weight,
    groups_of,
    nearest_codes,
)

LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_PEAK_LEVELS = (-127, -135, -131, -123, -119, -112, 113, 121, 117, 109, 105)


class IQ4_NL(BlockFormat):
    """An f16 scale, then 4-bit codes that index the table of levels."""

    ggml_id = 20
    weights = 32
    nbytes = 18
    group = 32
    bits = 4
    table = LEVELS
    file_type = 25
    known = known(nbytes, -32.4700928, -841.695557)

    def code(self, block: Block, i: Int) -> Int:
        return field(block, 2, i, bits=4, run=16)

    def block_scale(self, block: Block) -> Float:
        return block.f16(0)

    def encode(self, weights: Floats) -> Bytes:
        scale = best_scale(self, weights, _PEAK_LEVELS).astype(np.float16)
        return joined(scale, packed(nearest_codes(self, weights, scale), bits=4, run=16))


class IQ4_XS(BlockFormat):
    """The codes of IQ4_NL, in groups of 32 that each have a signed 6-bit scale."""

    ggml_id = 23
    weights = 256
    nbytes = 136
    group = 32
    bits = 4
    table = LEVELS
    file_type = 30
    known = known(nbytes, -1390.40222, -262809.267)

    def code(self, block: Block, i: Int) -> Int:
        return field(block, 8, i, bits=4, run=16)

    def block_scale(self, block: Block) -> Float:
        return block.f16(0)

    def group_scale(self, block: Block, g: Int) -> Int:
        return (field(block, 4, g, bits=4, run=1) | field(block, 2, g, bits=2, run=1) << 4) - 32

    def encode(self, weights: Floats) -> Bytes:
        scale, factors = factored(best_scale(self, groups_of(self, weights), _PEAK_LEVELS), len(weights), -32)
        codes = nearest_codes(self, weights, for_each_weight(self, scale, factors))
        stored = (factors + 32).astype(np.uint8)
        return joined(scale, packed(stored >> 4, 2, run=1), packed(stored, 4, run=1), packed(codes, 4, run=16))


class MXFP4(BlockFormat):
    """Four-bit floats, doubled to make them integers, under a scale that is a power of two."""

    ggml_id = 39
    weights = 32
    nbytes = 17
    group = 32
    bits = 4
    table = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
    known = known(nbytes, 1.50463277e-34, 3.68935955e-33)

    def code(self, block: Block, i: Int) -> Int:
        return field(block, 1, i, bits=4, run=16)

    def block_scale(self, block: Block) -> Float:
        """2 ** (byte − 128), of which the lowest two are subnormal."""
        byte = block.u8(0)
        return float_from_bits(where(byte < 2, byte + 1 << 21, byte - 1 << 23))
