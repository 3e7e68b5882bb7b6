"""Blocks of 32 weights with one scale, and perhaps one offset."""

from infer.formats import Block, BlockFormat
from infer.lang import Float, Int
from infer_quants.fields import field, known


class Q4_0(BlockFormat):
    ggml_id, weights, nbytes, group, bits, zero = 2, 32, 18, 32, 4, 8
    known = known(nbytes, -2.65319824, -62.7923584)

    def code(self, block: Block, i: Int) -> Int:
        return field(block, 2, i, bits=4, run=16)

    def block_scale(self, block: Block) -> Float:
        return block.f16(0)


class Q4_1(BlockFormat):
    ggml_id, weights, nbytes, group, bits = 3, 32, 20, 32, 4
    known = known(nbytes, 1659934.95, 25728984.1)

    def code(self, block: Block, i: Int) -> Int:
        return field(block, 4, i, bits=4, run=16)

    def block_scale(self, block: Block) -> Float:
        return block.f16(0)

    def block_min(self, block: Block) -> Float:
        return -block.f16(2)


class Q5_0(BlockFormat):
    ggml_id, weights, nbytes, group, bits, zero = 6, 32, 22, 32, 5, 16
    known = known(nbytes, 1.8951416, 12.255249)

    def code(self, block: Block, i: Int) -> Int:
        return field(block, 6, i, bits=4, run=16) | field(block, 2, i, bits=1, run=1) << 4

    def block_scale(self, block: Block) -> Float:
        return block.f16(0)


class Q5_1(BlockFormat):
    ggml_id, weights, nbytes, group, bits = 7, 32, 24, 32, 5
    known = known(nbytes, 1659967.8, 25729446.5)

    def code(self, block: Block, i: Int) -> Int:
        return field(block, 8, i, bits=4, run=16) | field(block, 4, i, bits=1, run=1) << 4

    def block_scale(self, block: Block) -> Float:
        return block.f16(0)

    def block_min(self, block: Block) -> Float:
        return -block.f16(2)


class Q8_0(BlockFormat):
    ggml_id, weights, nbytes, group, bits, zero = 8, 32, 34, 32, 8, 128
    known = known(nbytes, -22.2363281, -998.613281)

    def code(self, block: Block, i: Int) -> Int:
        return block.u8(2 + i) ^ 128

    def block_scale(self, block: Block) -> Float:
        return block.f16(0)
