"""K-quants: blocks of 256 weights, whose groups have small integer scales of their own."""

import numpy as np

from infer.formats import Block, BlockFormat
from infer.lang import Float, Int, where
from infer_quants.fields import field, joined, known, packed
from infer_quants.fitting import (
    Bytes,
    Floats,
    best_range,
    best_scale,
    factored,
    for_each_weight,
    groups_of,
    nearest_codes,
)


class Q2_K(BlockFormat):
    """2-bit codes, in groups of 16 that each have a 4-bit scale and minimum."""

    ggml_id = 10
    weights = 256
    nbytes = 84
    group = 16
    group_range = range(16)
    bits = 2
    known = known(nbytes, -6675.98041, -819626.03)

    def code(self, block: Block, i: Int) -> Int:
        return field(block, 16, i, bits=2, run=32)

    def block_scale(self, block: Block) -> Float:
        return block.f16(80)

    def group_scale(self, block: Block, g: Int) -> Int:
        return block.u8(g) & 15

    def block_min(self, block: Block) -> Float:
        return block.f16(82)

    def group_min(self, block: Block, g: Int) -> Int:
        return block.u8(g) >> 4


class Q3_K(BlockFormat):
    """3-bit codes, in groups of 16 that each have a signed 6-bit scale."""

    ggml_id = 11
    weights = 256
    nbytes = 110
    group = 16
    bits = 3
    zero = 4
    known = known(nbytes, -17827.7812, -3278729.95)

    def code(self, block: Block, i: Int) -> Int:
        return field(block, 32, i, bits=2, run=32) | field(block, 0, i, bits=1, run=32) << 2

    def block_scale(self, block: Block) -> Float:
        return block.f16(108)

    def group_scale(self, block: Block, g: Int) -> Int:
        return (field(block, 96, g, bits=4, run=8) | field(block, 104, g, bits=2, run=4) << 4) - 32


class Q4_K(BlockFormat):
    """4-bit codes, in groups of 32 that each have a 6-bit scale and minimum."""

    ggml_id = 12
    weights = 256
    nbytes = 144
    group = 32
    bits = 4
    file_type = 14
    known = known(nbytes, -438207244, -4.89130415e10)

    def code(self, block: Block, i: Int) -> Int:
        return field(block, 16, i, bits=4, run=32)

    def block_scale(self, block: Block) -> Float:
        return block.f16(0)

    def group_scale(self, block: Block, g: Int) -> Int:
        return _six_bits(block.u8(4 + g % 4), block.u8(12 + g % 4) & 15, g)

    def block_min(self, block: Block) -> Float:
        return block.f16(2)

    def group_min(self, block: Block, g: Int) -> Int:
        return _six_bits(block.u8(8 + g % 4), block.u8(12 + g % 4) >> 4, g)

    def encode(self, weights: Floats) -> Bytes:
        header, codes = self._fit(weights)
        return joined(header, packed(codes, bits=4, run=32))

    def _fit(self, weights: Floats) -> tuple[Bytes, Bytes]:
        """The 16 bytes of scales and minimums, and the codes."""
        scales, offsets = best_range(self, groups_of(self, weights), spans_zero=True)
        block_scale, group_scales = factored(scales, len(weights), 63)
        block_min, group_mins = factored(-offsets, len(weights), 63)
        raised = weights + for_each_weight(self, block_min, group_mins)
        six_bits = np.stack([group_scales, group_mins], axis=1).astype(np.uint8)
        early = six_bits[..., :4].reshape(-1, 8)
        late = six_bits[..., 4:].reshape(-1, 8)
        header = joined(block_scale, block_min, early | late >> 4 << 6, packed(late, bits=4, run=4))
        return header, nearest_codes(self, raised, for_each_weight(self, block_scale, group_scales))


def _six_bits(byte: Int, nibble: Int, g: Int) -> Int:
    """Groups 0 to 3 have the low six bits of a byte. Groups 4 to 7 have its top two, above a nibble from elsewhere."""
    return where(g < 4, byte & 63, nibble | byte >> 6 << 4)


class Q5_K(Q4_K):
    """Q4_K with a fifth bit for each code, stored before the low four."""

    ggml_id = 13
    nbytes = 176
    bits = 5
    file_type = 16
    known = known(nbytes, -438199440, -4.89119813e10)

    def code(self, block: Block, i: Int) -> Int:
        return field(block, 48, i, bits=4, run=32) | field(block, 16, i, bits=1, run=32) << 4

    def encode(self, weights: Floats) -> Bytes:
        header, codes = self._fit(weights)
        return joined(header, packed(codes >> 4, bits=1, run=32), packed(codes, bits=4, run=32))


class Q6_K(BlockFormat):
    """6-bit codes, in groups of 16 that each have a signed 8-bit scale."""

    ggml_id = 14
    weights = 256
    nbytes = 210
    group = 16
    bits = 6
    zero = 32
    file_type = 18
    known = known(nbytes, 9467.21094, 1600738.69)

    def code(self, block: Block, i: Int) -> Int:
        return field(block, 0, i, bits=4, run=64) | field(block, 128, i, bits=2, run=32) << 4

    def block_scale(self, block: Block) -> Float:
        return block.f16(208)

    def group_scale(self, block: Block, g: Int) -> Int:
        return block.i8(192 + g)

    def encode(self, weights: Floats) -> Bytes:
        scales = best_scale(self, groups_of(self, weights), (-32, -32.4, -31.6, -31.2, -30.8, -30.4, -30, -29.5))
        scale, factors = factored(scales, len(weights), -128)
        codes = nearest_codes(self, weights, for_each_weight(self, scale, factors))
        return joined(packed(codes, 4, run=64), packed(codes >> 4, 2, run=32), factors.astype(np.int8), scale)


class Q8_K(BlockFormat):
    """An f32 scale, then a signed byte for each weight. The sums that ggml stores after them are not read."""

    ggml_id = 15
    weights = 256
    nbytes = 292
    group = 256
    bits = 8
    zero = 128
    known = known(nbytes, -3.54218771e37, 1.26101871e40)

    def code(self, block: Block, i: Int) -> Int:
        return block.u8(4 + i) ^ 128

    def block_scale(self, block: Block) -> Float:
        return block.f32(0)
