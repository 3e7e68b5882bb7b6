"""Four-bit codes that index a table of levels, which lie closer together near zero."""

import numpy as np

from infer.formats import Block, BlockFormat
from infer.lang import Float, Int, float_from_bits, where
from infer_quants.fields import field, joined, known, packed
from infer_quants.fitting import best_scale, factored_scales, product
from infer_quants.groups import Bytes, Floats, Groups

LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_PEAK_LEVELS = (-127, -139, -133, -121, -115, -109, -103, -97, 113, 125, 119, 107, 101, 95)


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

    def encode(self, weights: Floats, importance: Floats | None = None) -> Bytes:
        groups = Groups(self, weights, importance)
        scale = best_scale(groups, _PEAK_LEVELS).astype(np.float16)
        return joined(scale[:, None], packed(groups.codes(scale), bits=4, run=16))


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

    def encode(self, weights: Floats, importance: Floats | None = None) -> Bytes:
        groups = Groups(self, weights, importance)
        scale, factors = factored_scales(groups, best_scale(groups, _PEAK_LEVELS), -32)
        codes = groups.codes(product(scale, factors))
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
    file_type = 38
    quant_method = "mxfp4"
    known = known(nbytes, 1.50463277e-34, 3.68935955e-33)

    def code(self, block: Block, i: Int) -> Int:
        return field(block, 1, i, bits=4, run=16)

    def block_scale(self, block: Block) -> Float:
        return _power_of_two(block.u8(0))

    def from_parts(self, codes: Bytes, scales: Bytes) -> Bytes:
        """Safetensors have neighbouring weights in a byte, and ggml has weights i and i + 16."""
        low_nibbles = np.uint64(0x0F0F0F0F0F0F0F0F)
        first, second = codes.view("<u8").T
        even = first & low_nibbles | (second & low_nibbles) << np.uint64(4)
        odd = first >> np.uint64(4) & low_nibbles | second & ~low_nibbles
        pairs = odd.view(np.uint8).astype("<u2") << 8 | even.view(np.uint8)
        return joined(scales[:, None], pairs.reshape(len(codes), 8))

    def encode(self, weights: Floats, importance: Floats | None = None) -> Bytes:
        """It tries the scale that puts a block's largest weight between 8 and 16, and twice that."""
        exponent = np.frexp(np.abs(weights).max(axis=1))[1].clip(-124, 127) - 4
        groups = Groups(self, np.ldexp(weights, -exponent[:, None]), importance)
        one = np.ones(len(weights), np.float32)
        is_doubled = groups.errors(2 * one) < groups.errors(one)
        byte = (exponent + is_doubled + 128).astype(np.uint8)
        return joined(byte[:, None], packed(groups.codes(one + is_doubled), bits=4, run=16))


class MXFP4_OLLAMA(BlockFormat):
    """MXFP4 as Ollama first wrote it: under a type that ggml has retired, with neighbouring weights in a byte."""

    ggml_id = 4
    weights = 32
    nbytes = 17
    group = 32
    bits = 4
    table = MXFP4.table
    known = known(nbytes, 1.50463277e-34, 2.71435752e-33)

    def code(self, block: Block, i: Int) -> Int:
        return field(block, 1, i, bits=4, run=1)

    def block_scale(self, block: Block) -> Float:
        return _power_of_two(block.u8(0))


def _power_of_two(byte: Int) -> Float:
    """2 ** (byte − 128), of which the lowest two are subnormal."""
    return float_from_bits(where(byte < 2, byte + 1 << 21, byte - 1 << 23))
