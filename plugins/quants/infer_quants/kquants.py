"""K-quants: blocks of 256 weights, whose groups have small integer scales of their own."""

import numpy as np

from infer.formats import Block, BlockFormat
from infer.lang import Float, Int, where
from infer_quants.fields import field, joined, known, packed
from infer_quants.fitting import Halves, best_range, best_scale, factored_ranges, factored_scales, product
from infer_quants.groups import Bytes, Floats, Groups

_PEAKS_3 = (-4, -4.9, -4.6, -4.3, -3.75, -3.5, -3.25, -3, -2.7, 3, 3.4, 3.8)
_PEAKS_6 = (-32, -32.4, -31.6, -31.3, -31, -30.7, -30.4, -30.1, -29.8, -29.4, -29, -28.6, -28.2)


class Q2_K(BlockFormat):
    """2-bit codes, in groups of 16 that each have a 4-bit scale and minimum."""

    ggml_id = 10
    weights = 256
    nbytes = 84
    group = 16
    group_range = range(16)
    bits = 2
    file_type = 10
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

    def encode(self, weights: Floats, importance: Floats | None = None) -> Bytes:
        block_factors, scales, minimums, codes = _with_minimums(Groups(self, weights, importance), 15)
        return joined(scales | minimums << 4, packed(codes, bits=2, run=32), block_factors)


class Q3_K(BlockFormat):
    """3-bit codes, in groups of 16 that each have a signed 6-bit scale."""

    ggml_id = 11
    weights = 256
    nbytes = 110
    group = 16
    bits = 3
    zero = 4
    file_type = 11
    known = known(nbytes, -17827.7812, -3278729.95)

    def code(self, block: Block, i: Int) -> Int:
        return field(block, 32, i, bits=2, run=32) | field(block, 0, i, bits=1, run=32) << 2

    def block_scale(self, block: Block) -> Float:
        return block.f16(108)

    def group_scale(self, block: Block, g: Int) -> Int:
        return (field(block, 96, g, bits=4, run=8) | field(block, 104, g, bits=2, run=4) << 4) - 32

    def encode(self, weights: Floats, importance: Floats | None = None) -> Bytes:
        groups = Groups(self, weights, importance)
        scale, factors = factored_scales(groups, best_scale(groups, _PEAKS_3), -32)
        codes = groups.codes(product(scale, factors))
        stored = (factors + 32).astype(np.uint8)
        code_bytes = joined(packed(codes >> 2, bits=1, run=32), packed(codes, bits=2, run=32))
        return joined(code_bytes, packed(stored, bits=4, run=8), packed(stored >> 4, bits=2, run=4), scale)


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

    def encode(self, weights: Floats, importance: Floats | None = None) -> Bytes:
        header, codes = self._fit(weights, importance)
        return joined(header, packed(codes, bits=4, run=32))

    def _fit(self, weights: Floats, importance: Floats | None) -> tuple[Bytes, Bytes]:
        """The 16 bytes of scales and minimums, and the codes."""
        block_factors, scales, minimums, codes = _with_minimums(Groups(self, weights, importance), 63)
        six_bits = np.stack([scales, minimums], axis=1)
        early = six_bits[..., :4].reshape(-1, 8)
        late = six_bits[..., 4:].reshape(-1, 8)
        return joined(block_factors, early | late >> 4 << 6, packed(late, bits=4, run=4)), codes


def _with_minimums(groups: Groups, extreme: int) -> tuple[Halves, Bytes, Bytes, Bytes]:
    """Each block's scale and minimum side by side; its groups' scales and minimums, up to `extreme`; and its codes."""
    block_scale, scales, block_min, minimums = factored_ranges(groups, *best_range(groups, spans_zero=True), extreme)
    codes = groups.codes(product(block_scale, scales), -product(block_min, minimums))
    return np.hstack([block_scale, block_min]), scales.astype(np.uint8), minimums.astype(np.uint8), codes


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

    def encode(self, weights: Floats, importance: Floats | None = None) -> Bytes:
        header, codes = self._fit(weights, importance)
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

    def encode(self, weights: Floats, importance: Floats | None = None) -> Bytes:
        groups = Groups(self, weights, importance)
        scale, factors = factored_scales(groups, best_scale(groups, _PEAKS_6), -128)
        codes = groups.codes(product(scale, factors))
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
