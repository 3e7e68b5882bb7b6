"""Codebook formats that no plugin ships, as a third party might describe them."""

import numpy as np

from infer.formats import CodebookFormat


def drawn(values, entries, size):
    return np.random.default_rng(entries).choice(values, (entries, size))


class MadeUp(CodebookFormat):
    """A half, a byte for each group, and then four bytes for each run: its entry, its signs, and its delta's."""

    weights = 64
    group = 32

    def __init_subclass__(cls):
        cls.nbytes = 6 + cls.weights // np.shape(cls.codebook)[1] * 4

    def entry(self, block, n):
        return block.u16(6 + 4 * n) % len(self.codebook)

    def delta_sign(self, block, n):
        return block.u8(9 + 4 * n) & 1

    def block_scale(self, block):
        return block.f16(0)

    def expected(self, data):
        """The weights of [blocks, bytes], worked out without the description."""
        size = np.shape(self.codebook)[1]
        runs = data[:, 6:].reshape(len(data), -1, 4).astype(int)
        levels = np.asarray(self.codebook)[(runs[..., 0] + 256 * runs[..., 1]) % len(self.codebook)]
        if isinstance(self, WithSigns):
            levels = levels * (1 - 2 * (runs[..., 2:3] >> np.arange(size) & 1))
        levels = levels + self.delta * (1 - 2 * (runs[..., 3:] & 1))
        scales = data[:, :2].copy().view(np.float16).astype(float) / 2**self.fraction_bits
        if isinstance(self, WithGroups):
            scales = scales * data[:, 2 : 2 + self.weights // self.group].view(np.int8).repeat(self.group, axis=1)
        return (scales * levels.reshape(len(data), -1)).astype(np.float32)


class WithSigns:
    def signs(self, block, n):
        return block.u8(8 + 4 * n)


class WithGroups:
    def group_scale(self, block, g):
        return block.i8(2 + g)


class Lattice(MadeUp):
    """Any signed bytes, with an index that straddles words and leaves a tail."""

    codebook = drawn(range(-128, 128), 1000, 8)


class FewFours(WithSigns, WithGroups, MadeUp):
    """Zeros that may be negated, and a codebook that is small enough to be a constant."""

    codebook = drawn((0, 1, 127), 20, 4)
    group = 16


class SignedDigits(WithSigns, MadeUp):
    codebook = drawn((0, 3, 6, 9), 2**13, 8)
    fraction_bits = 1


class ShiftedFours(WithGroups, MadeUp):
    codebook = drawn((-120, -1, 0, 2, 120), 64, 4)
    delta = 7


class TwoEntries(MadeUp):
    """A chunk of it is less than a word."""

    codebook = drawn((-5, 0, 5), 2, 8)


class SignsAndDelta(WithSigns, MadeUp):
    codebook = drawn((3, 5), 256, 8)
    delta = 1


class Overflowing(MadeUp):
    codebook = drawn((-128, 127), 256, 8)
    delta = 1


class NegatedTwice(WithSigns, MadeUp):
    codebook = drawn((-128, 5), 256, 4)


PACKED_CODEBOOKS = [Lattice(), FewFours(), SignedDigits(), ShiftedFours(), TwoEntries()]
UNPACKED_CODEBOOKS = [SignsAndDelta(), Overflowing(), NegatedTwice()]
