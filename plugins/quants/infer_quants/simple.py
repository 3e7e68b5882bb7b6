"""Blocks of 32 weights with one scale, and perhaps one offset."""

import numpy as np

from infer.formats import Block, BlockFormat
from infer.lang import Float, Int
from infer_quants.fields import field, joined, known, packed
from infer_quants.fitting import best_range, best_scale
from infer_quants.groups import Bytes, Floats, Groups

_PEAKS_4 = (-8, -8.9, -8.6, -8.3, -7.75, -7.5, -7.25, -7, -6.7, -6.4, 7, 7.4)
_PEAKS_5 = (-16, -16.8, -16.5, -16.25, -15.75, -15.5, -15.25, -15, -14.75, -14.5, -14.2, -13.9, 15)
_PEAKS_8 = tuple(127 - n / 2 for n in range(16))


class Q4_0(BlockFormat):
    """An f16 scale, then 4-bit codes around a zero point."""

    ggml_id = 2
    weights = 32
    nbytes = 18
    group = 32
    bits = 4
    zero = 8
    file_type = 2
    known = known(nbytes, -2.65319824, -62.7923584)

    def code(self, block: Block, i: Int) -> Int:
        return field(block, 2, i, bits=4, run=16)

    def block_scale(self, block: Block) -> Float:
        return block.f16(0)

    def encode(self, weights: Floats, importance: Floats | None = None) -> Bytes:
        groups = Groups(self, weights, importance)
        scale = best_scale(groups, _PEAKS_4).astype(np.float16)
        return joined(scale[:, None], packed(groups.codes(scale), bits=4, run=16))


class Q4_1(BlockFormat):
    """An f16 scale and offset, then 4-bit codes."""

    ggml_id = 3
    weights = 32
    nbytes = 20
    group = 32
    bits = 4
    file_type = 3
    known = known(nbytes, 1659934.95, 25728984.1)

    def code(self, block: Block, i: Int) -> Int:
        return field(block, 4, i, bits=4, run=16)

    def block_scale(self, block: Block) -> Float:
        return block.f16(0)

    def block_min(self, block: Block) -> Float:
        return -block.f16(2)

    def encode(self, weights: Floats, importance: Floats | None = None) -> Bytes:
        header, codes = _with_offset(Groups(self, weights, importance))
        return joined(header, packed(codes, bits=4, run=16))


class Q5_0(BlockFormat):
    """An f16 scale, the fifth bit of each code, then the low four bits."""

    ggml_id = 6
    weights = 32
    nbytes = 22
    group = 32
    bits = 5
    zero = 16
    file_type = 8
    known = known(nbytes, 1.8951416, 12.255249)

    def code(self, block: Block, i: Int) -> Int:
        return field(block, 6, i, bits=4, run=16) | field(block, 2, i, bits=1, run=1) << 4

    def block_scale(self, block: Block) -> Float:
        return block.f16(0)

    def encode(self, weights: Floats, importance: Floats | None = None) -> Bytes:
        groups = Groups(self, weights, importance)
        scale = best_scale(groups, _PEAKS_5).astype(np.float16)
        codes = groups.codes(scale)
        return joined(scale[:, None], packed(codes >> 4, bits=1, run=1), packed(codes, bits=4, run=16))


class Q5_1(BlockFormat):
    """An f16 scale and offset, the fifth bit of each code, then the low four bits."""

    ggml_id = 7
    weights = 32
    nbytes = 24
    group = 32
    bits = 5
    file_type = 9
    known = known(nbytes, 1659967.8, 25729446.5)

    def code(self, block: Block, i: Int) -> Int:
        return field(block, 8, i, bits=4, run=16) | field(block, 4, i, bits=1, run=1) << 4

    def block_scale(self, block: Block) -> Float:
        return block.f16(0)

    def block_min(self, block: Block) -> Float:
        return -block.f16(2)

    def encode(self, weights: Floats, importance: Floats | None = None) -> Bytes:
        header, codes = _with_offset(Groups(self, weights, importance))
        return joined(header, packed(codes >> 4, bits=1, run=1), packed(codes, bits=4, run=16))


class Q8_0(BlockFormat):
    """An f16 scale, then a signed byte for each weight."""

    ggml_id = 8
    weights = 32
    nbytes = 34
    group = 32
    bits = 8
    zero = 128
    file_type = 7
    known = known(nbytes, -22.2363281, -998.613281)

    def code(self, block: Block, i: Int) -> Int:
        return block.u8(2 + i) ^ 128

    def block_scale(self, block: Block) -> Float:
        return block.f16(0)

    def encode(self, weights: Floats, importance: Floats | None = None) -> Bytes:
        """Without −128, which has no negative for the kernels that move signs from one factor to the other."""
        groups = Groups(self, weights, importance)
        scale = np.abs(best_scale(groups, _PEAKS_8)).astype(np.float16)
        return joined(scale[:, None], np.maximum(groups.codes(scale), 1) ^ 128)


def _with_offset(groups: Groups) -> tuple[Bytes, Bytes]:
    """The four bytes of each block's scale and offset, and its codes."""
    scale, offset = (each.astype(np.float16) for each in best_range(groups, spans_zero=False))
    return joined(scale[:, None], offset[:, None]), groups.codes(scale, offset)
