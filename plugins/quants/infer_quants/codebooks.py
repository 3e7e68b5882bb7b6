"""I-quants: each run of eight weights, or of four, is an entry of a codebook. Repacking would make them larger."""

from abc import abstractmethod

from infer.formats import Block, Format
from infer.lang import Float, Int, float_from_half, lookup, to_float
from infer_quants import grids
from infer_quants.fields import field, known


class Codebook(Format):
    """`block_scale · (2 · step + 1) · level`. Every product is exact."""

    weights = 256

    @abstractmethod
    def block_scale(self, block: Block) -> Float: ...

    @abstractmethod
    def step(self, block: Block, i: Int) -> Int:
        """Which odd number scales the group that weight `i` is in."""

    @abstractmethod
    def level(self, block: Block, i: Int) -> Int: ...

    def value(self, block: Block, i: Int) -> Float:
        return self.block_scale(block) * to_float(2 * self.step(block, i) + 1) * to_float(self.level(block, i))


class IQ1_S(Codebook):
    """Each 32 weights have 16 bits: the top three bits of four entries, a step, and the sign of their shift."""

    ggml_id = 19
    nbytes = 50
    known = known(nbytes, 2.52685547, -1497.03552)

    def block_scale(self, block: Block) -> Float:
        return block.f16(0) * 0.125

    def step(self, block: Block, i: Int) -> Int:
        return block.u16(34 + i // 32 * 2) >> 12 & 7

    def level(self, block: Block, i: Int) -> Int:
        shared = block.u16(34 + i // 32 * 2)
        entry = block.u8(2 + i // 8) | (shared >> i // 8 % 4 * 3 & 7) << 8
        return _shifted_trit(entry, shared >> 15, i)


class IQ1_M(Codebook):
    """The last four 16-bit words each hold four steps, under a nibble of the block's scale."""

    ggml_id = 29
    nbytes = 56
    known = known(nbytes, -2479680, 137712960)

    def block_scale(self, block: Block) -> Float:
        return float_from_half(sum(block.u8(49 + 2 * n) >> 4 << 4 * n for n in range(4))) * 0.125

    def step(self, block: Block, i: Int) -> Int:
        return block.u16(48 + i // 64 * 2) >> i // 16 % 4 * 3 & 7

    def level(self, block: Block, i: Int) -> Int:
        nibble = field(block, 32, i // 8, bits=4, run=1)
        return _shifted_trit(block.u8(i // 8) | (nibble & 7) << 8, nibble >> 3, i)


class IQ2_XXS(Codebook):
    """Each 32 weights have eight bytes: four entries, then four times seven signs, then a step."""

    ggml_id = 16
    nbytes = 66
    known = known(nbytes, 96.4942932, 4552.03537)

    def block_scale(self, block: Block) -> Float:
        return block.f16(0) * 0.125

    def step(self, block: Block, i: Int) -> Int:
        return block.u8(9 + i // 32 * 8) >> 4

    def level(self, block: Block, i: Int) -> Int:
        at = 2 + i // 32 * 8
        digits = lookup(grids.IQ2_XXS, block.u8(at + i // 8 % 4))
        return _signed(_magnitude(digits, i), _even(block.i32(at + 4) >> i // 8 % 4 * 7 & 127), i)


class IQ2_XS(Codebook):
    """Each eight weights have 16 bits: an entry, then seven signs."""

    ggml_id = 17
    nbytes = 74
    known = known(nbytes, 188.313904, 15376.8789)

    def block_scale(self, block: Block) -> Float:
        return block.f16(0) * 0.125

    def step(self, block: Block, i: Int) -> Int:
        return field(block, 66, i // 16, bits=4, run=1)

    def level(self, block: Block, i: Int) -> Int:
        bits = block.u16(2 + i // 8 * 2)
        return _signed(_magnitude(lookup(grids.IQ2_XS, bits & 511), i), _even(bits >> 9), i)


class IQ2_S(Codebook):
    """Each eight weights have a 10-bit entry and a byte of signs."""

    ggml_id = 22
    nbytes = 82
    known = known(nbytes, -101.153183, -7742.28516)

    def block_scale(self, block: Block) -> Float:
        return block.f16(0) * 0.125

    def step(self, block: Block, i: Int) -> Int:
        return field(block, 74, i // 16, bits=4, run=1)

    def level(self, block: Block, i: Int) -> Int:
        entry = block.u8(2 + i // 8) | field(block, 66, i // 8, bits=2, run=1) << 8
        return _signed(_magnitude(lookup(grids.IQ2_S, entry), i), block.u8(34 + i // 8), i)


class IQ3_XXS(Codebook):
    """After the entries, each 32 weights have a word: four times seven signs, then a step."""

    ggml_id = 18
    nbytes = 98
    known = known(nbytes, -86.418457, 468.352661)

    def block_scale(self, block: Block) -> Float:
        return block.f16(0) * 0.25

    def step(self, block: Block, i: Int) -> Int:
        return block.u8(69 + i // 32 * 4) >> 4

    def level(self, block: Block, i: Int) -> Int:
        magnitude = lookup(grids.IQ3_XXS, block.u8(2 + i // 4)) >> i % 4 * 8 & 255
        return _signed(magnitude, _even(block.i32(66 + i // 32 * 4) >> i // 8 % 4 * 7 & 127), i)


class IQ3_S(Codebook):
    """Each four weights have a 9-bit entry, and each weight has a sign bit."""

    ggml_id = 21
    nbytes = 110
    known = known(nbytes, 183.955078, 25437.0959)

    def block_scale(self, block: Block) -> Float:
        return block.f16(0)

    def step(self, block: Block, i: Int) -> Int:
        return field(block, 106, i // 32, bits=4, run=1)

    def level(self, block: Block, i: Int) -> Int:
        entry = block.u8(2 + i // 4) | field(block, 66, i // 4, bits=1, run=1) << 8
        return _signed(lookup(grids.IQ3_S, entry) >> i % 4 * 8 & 255, block.u8(74 + i // 8), i)


def _shifted_trit(entry: Int, down: Int, i: Int) -> Int:
    """In eighths: -1, 0 or 1, moved an eighth up or down."""
    return ((lookup(grids.IQ1, entry) >> i % 8 * 2 & 3) << 3) - (7 + 2 * down)


def _magnitude(digits: Int, i: Int) -> Int:
    """8, 25 or 43, picked as a byte of one constant."""
    return 0x2B1908 >> (digits << 3 >> i % 8 * 2 & 24) & 255


def _even(signs: Int) -> Int:
    """Seven sign bits, under an eighth that makes the number of minus signs even."""
    return signs | (0x6996 >> ((signs ^ signs >> 4) & 15) & 1) << 7


def _signed(magnitude: Int, signs: Int, i: Int) -> Int:
    minus = signs << 31 - i % 8 >> 31  # All ones, or none.
    return (magnitude ^ minus) - minus
