"""Formats that no plugin ships, as a third party might describe them. GGUF can hold them under their unused ids."""

from infer.formats import BlockFormat


class Packed(BlockFormat):
    """A half, then `head` bytes, then the codes end to end."""

    head = 0

    def __init_subclass__(cls):
        cls.nbytes = 2 + cls.head + cls.weights * cls.bits // 8

    def code(self, block, i):
        first, last = (2 + self.head + bit // 8 for bit in (i * self.bits, (i + 1) * self.bits - 1))
        return (block.u8(first) | block.u8(last) << 8) >> i * self.bits % 8 & 2**self.bits - 1

    def block_scale(self, block):
        return block.f16(0)


class Signs(Packed):
    ggml_id, weights, group, bits, table = 901, 128, 128, 1, (-1, 1)


class TwoBits(Packed):
    ggml_id, weights, group, bits, zero = 902, 64, 64, 2, 1


class ByteScales(Packed):
    """Three chunks to a block, with group scales up to 255 and signed group minima."""

    ggml_id, weights, group, bits, head = 903, 96, 32, 3, 10

    def group_scale(self, block, g):
        return block.u8(6 + g)

    def block_min(self, block):
        return block.f32(2)

    def group_min(self, block, g):
        return (block.u8(9 + g) >> 1) - 16


class SevenBits(Packed):
    """The widest codes that are multiplied as they are, with a scale that no half can hold."""

    ggml_id, weights, group, bits, zero, head = 904, 32, 16, 7, 64, 2

    def block_scale(self, block):
        return block.bf16(0)

    def group_scale(self, block, g):
        return block.i8(2 + g)


class ShortGroups(Packed):
    ggml_id, weights, group, bits, zero, head = 905, 24, 8, 4, 8, 3

    def group_scale(self, block, g):
        return block.u8(2 + g)


class WideScales(Packed):
    ggml_id, weights, group, bits, zero, head = 906, 32, 32, 4, 8, 2

    def group_scale(self, block, g):
        return block.u16(2) & 1023


class FloatTable(Packed):
    ggml_id, weights, group, bits, table = 907, 32, 32, 2, (-1.5, -0.25, 0.25, 1.5)


class Squared(Packed):
    """Its traits are ordinary, but they are not all that there is to its values."""

    ggml_id, weights, group, bits, zero = 908, 32, 32, 4, 8

    def value(self, block, i):
        return super().value(block, i) * super().value(block, i)


TILED = {format.name: format for format in (Signs(), TwoBits(), ByteScales(), SevenBits())}
UNTILED = {format.name: format for format in (ShortGroups(), WideScales(), FloatTable(), Squared())}
