"""Four-bit codes that index a table of levels, which lie closer together near zero."""

from infer.formats import Block, BlockFormat
from infer.lang import Float, Int, float_from_bits, where
from infer_quants.fields import field, known

LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class IQ4_NL(BlockFormat):
    ggml_id, weights, nbytes, group, bits, table = 20, 32, 18, 32, 4, LEVELS
    known = known(nbytes, -32.4700928, -841.695557)

    def code(self, block: Block, i: Int) -> Int:
        return field(block, 2, i, bits=4, run=16)

    def block_scale(self, block: Block) -> Float:
        return block.f16(0)


class IQ4_XS(BlockFormat):
    ggml_id, weights, nbytes, group, bits, table = 23, 256, 136, 32, 4, LEVELS
    known = known(nbytes, -1390.40222, -262809.267)

    def code(self, block: Block, i: Int) -> Int:
        return field(block, 8, i, bits=4, run=16)

    def block_scale(self, block: Block) -> Float:
        return block.f16(0)

    def group_scale(self, block: Block, g: Int) -> Int:
        return (field(block, 4, g, bits=4, run=1) | field(block, 2, g, bits=2, run=1) << 4) - 32


class MXFP4(BlockFormat):
    """Four-bit floats, doubled to make them whole, under a scale that is a power of two."""

    ggml_id, weights, nbytes, group, bits = 39, 32, 17, 32, 4
    table = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
    known = known(nbytes, 1.50463277e-34, 3.68935955e-33)

    def code(self, block: Block, i: Int) -> Int:
        return field(block, 1, i, bits=4, run=16)

    def block_scale(self, block: Block) -> Float:
        """2 ** (byte − 128), of which the lowest two are subnormal."""
        byte = block.u8(0)
        return float_from_bits(where(byte < 2, byte + 1 << 21, byte - 1 << 23))
