"""I-quants: each run of eight weights, or of four, is an entry of a codebook. Group scales are odd numbers."""

import numpy as np
from numpy.typing import NDArray

from infer.formats import Block, CodebookFormat
from infer.lang import Float, Int, float_from_half
from infer_quants import grids
from infer_quants.codebook_search import Fit, fit
from infer_quants.fields import field, joined, known, packed
from infer_quants.groups import Bytes, Floats


class IQ1_S(CodebookFormat):
    """Each 32 weights have 16 bits: the top three bits of four entries, a scale, and the sign of their delta."""

    ggml_id = 19
    weights = 256
    nbytes = 50
    group = 32
    group_range = range(1, 16, 2)
    codebook = grids.IQ1
    delta = 1
    fraction_bits = 3
    known = known(nbytes, 2.52685547, -1497.03552)

    def entry(self, block: Block, n: Int) -> Int:
        return block.u8(2 + n) | (block.u16(34 + n // 4 * 2) >> n % 4 * 3 & 7) << 8

    def delta_sign(self, block: Block, n: Int) -> Int:
        return block.u16(34 + n // 4 * 2) >> 15

    def block_scale(self, block: Block) -> Float:
        return block.f16(0)

    def group_scale(self, block: Block, g: Int) -> Int:
        return _odd(block.u16(34 + g * 2) >> 12 & 7)


class IQ1_M(CodebookFormat):
    """The last four 16-bit words each hold four group scales, under a nibble of the block's scale."""

    ggml_id = 29
    weights = 256
    nbytes = 56
    group = 16
    group_range = range(1, 16, 2)
    codebook = grids.IQ1
    delta = 1
    fraction_bits = 3
    known = known(nbytes, -2479680, 137712960)

    def entry(self, block: Block, n: Int) -> Int:
        return block.u8(n) | (field(block, 32, n, bits=4, run=1) & 7) << 8

    def delta_sign(self, block: Block, n: Int) -> Int:
        return field(block, 32, n, bits=4, run=1) >> 3

    def block_scale(self, block: Block) -> Float:
        return float_from_half(sum(block.u8(49 + 2 * n) >> 4 << 4 * n for n in range(4)))

    def group_scale(self, block: Block, g: Int) -> Int:
        return _odd(block.u16(48 + g // 4 * 2) >> g % 4 * 3 & 7)


class IQ2_XXS(CodebookFormat):
    """Each 32 weights have eight bytes: four entries, then four times seven signs, then a scale."""

    ggml_id = 16
    weights = 256
    nbytes = 66
    group = 32
    group_range = range(1, 32, 2)
    codebook = grids.IQ2_XXS
    fraction_bits = 3
    file_type = 19
    known = known(nbytes, 96.4942932, 4552.03537)

    def entry(self, block: Block, n: Int) -> Int:
        return block.u8(2 + n // 4 * 8 + n % 4)

    def signs(self, block: Block, n: Int) -> Int:
        return _even(block.i32(6 + n // 4 * 8) >> n % 4 * 7 & 127)

    def block_scale(self, block: Block) -> Float:
        return block.f16(0)

    def group_scale(self, block: Block, g: Int) -> Int:
        return _odd(block.u8(9 + g * 8) >> 4)

    def encode(self, weights: Floats, importance: Floats | None = None) -> Bytes:
        fitted = fit(self, weights, importance, even_signs=True)
        entries = fitted.entries.astype(np.uint8).view("<u4")
        return joined(fitted.scale, np.stack([entries, _signs_and_steps(fitted)], axis=2).reshape(len(weights), -1))


class IQ2_XS(CodebookFormat):
    """Each eight weights have 16 bits: an entry, then seven signs."""

    ggml_id = 17
    weights = 256
    nbytes = 74
    group = 16
    group_range = range(1, 32, 2)
    codebook = grids.IQ2_XS
    fraction_bits = 3
    file_type = 20
    known = known(nbytes, 188.313904, 15376.8789)

    def entry(self, block: Block, n: Int) -> Int:
        return block.u16(2 + n * 2) & 511

    def signs(self, block: Block, n: Int) -> Int:
        return _even(block.u16(2 + n * 2) >> 9)

    def block_scale(self, block: Block) -> Float:
        return block.f16(0)

    def group_scale(self, block: Block, g: Int) -> Int:
        return _odd(field(block, 66, g, bits=4, run=1))

    def encode(self, weights: Floats, importance: Floats | None = None) -> Bytes:
        fitted = fit(self, weights, importance, even_signs=True)
        runs = fitted.entries | fitted.signs.astype("<u2") << 9  # The eighth sign falls off the top.
        return joined(fitted.scale, runs, packed(fitted.steps, bits=4, run=1))


class IQ2_S(CodebookFormat):
    """Each eight weights have a 10-bit entry and a byte of signs."""

    ggml_id = 22
    weights = 256
    nbytes = 82
    group = 16
    group_range = range(1, 32, 2)
    codebook = grids.IQ2_S
    fraction_bits = 3
    file_type = 28
    known = known(nbytes, -101.153183, -7742.28516)

    def entry(self, block: Block, n: Int) -> Int:
        return block.u8(2 + n) | field(block, 66, n, bits=2, run=1) << 8

    def signs(self, block: Block, n: Int) -> Int:
        return block.u8(34 + n)

    def block_scale(self, block: Block) -> Float:
        return block.f16(0)

    def group_scale(self, block: Block, g: Int) -> Int:
        return _odd(field(block, 74, g, bits=4, run=1))

    def encode(self, weights: Floats, importance: Floats | None = None) -> Bytes:
        fitted = fit(self, weights, importance, even_signs=False)
        low, high = (each.astype(np.uint8) for each in (fitted.entries & 255, fitted.entries >> 8))
        return joined(fitted.scale, low, fitted.signs, packed(high, bits=2, run=1), packed(fitted.steps, bits=4, run=1))


class IQ3_XXS(CodebookFormat):
    """After the entries, each 32 weights have a word: four times seven signs, then a scale."""

    ggml_id = 18
    weights = 256
    nbytes = 98
    group = 32
    group_range = range(1, 32, 2)
    codebook = grids.IQ3_XXS
    fraction_bits = 2
    file_type = 23
    known = known(nbytes, -86.418457, 468.352661)

    def entry(self, block: Block, n: Int) -> Int:
        return block.u8(2 + n)

    def signs(self, block: Block, n: Int) -> Int:
        return _even(block.i32(66 + n // 8 * 4) >> n // 2 % 4 * 7 & 127) >> n % 2 * 4

    def block_scale(self, block: Block) -> Float:
        return block.f16(0)

    def group_scale(self, block: Block, g: Int) -> Int:
        return _odd(block.u8(69 + g * 4) >> 4)

    def encode(self, weights: Floats, importance: Floats | None = None) -> Bytes:
        fitted = fit(self, weights, importance, even_signs=True)
        return joined(fitted.scale, fitted.entries.astype(np.uint8), _signs_and_steps(fitted))


class IQ3_S(CodebookFormat):
    """Each four weights have a 9-bit entry, and each weight has a sign bit."""

    ggml_id = 21
    weights = 256
    nbytes = 110
    group = 32
    group_range = range(1, 32, 2)
    codebook = grids.IQ3_S
    file_type = 26
    known = known(nbytes, 183.955078, 25437.0959)

    def entry(self, block: Block, n: Int) -> Int:
        return block.u8(2 + n) | field(block, 66, n, bits=1, run=1) << 8

    def signs(self, block: Block, n: Int) -> Int:
        return block.u8(74 + n // 2) >> n % 2 * 4

    def block_scale(self, block: Block) -> Float:
        return block.f16(0)

    def group_scale(self, block: Block, g: Int) -> Int:
        return _odd(field(block, 106, g, bits=4, run=1))

    def encode(self, weights: Floats, importance: Floats | None = None) -> Bytes:
        fitted = fit(self, weights, importance, even_signs=False)
        low, high = (each.astype(np.uint8) for each in (fitted.entries & 255, fitted.entries >> 8))
        return joined(fitted.scale, low, packed(high, bits=1, run=1), fitted.signs, packed(fitted.steps, bits=4, run=1))


def _signs_and_steps(fitted: Fit) -> NDArray[np.uint32]:
    """A word for each 32 weights: four times seven signs, under the group's step."""
    sevens = (fitted.signs & 127).astype("<u4").reshape(*fitted.steps.shape, 4)
    return np.asarray(sum(sevens[..., n] << 7 * n for n in range(4)) | fitted.steps.astype("<u4") << 28)


def _odd(step: Int) -> Int:
    return 2 * step + 1


def _even(signs: Int) -> Int:
    """Seven sign bits, under an eighth that makes the number of minus signs even."""
    return signs | (0x6996 >> ((signs ^ signs >> 4) & 15) & 1) << 7
