"""Describes a codebook format by a small code for each weight, so that the int8 kernels of block formats can run it.

A codebook has few distinct values. A weight's code is the place of its value among them, under a bit for its sign or
its delta's sign, and a table turns that into its level. One look-up gives the codes of a whole run.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from infer.formats import Block, BlockFormat, CodebookFormat, Traits
from infer.lang import Float, Int, lookup

_EACH_BYTE = 0x01010101
_TABLE_BITS = 4
"""The widest code that a byte shuffle can put through a table."""


class CodebookCodes(BlockFormat):
    """The same blocks and the same weights as a `packable_codebook`, as a `BlockFormat`."""

    def __init__(self, source: CodebookFormat) -> None:
        self._source = source
        values = source.distinct_values
        self.digit_bits = max(len(values) - 1, 1).bit_length()
        digits = [*values, *[values[-1]] * (2**self.digit_bits - len(values))]
        levels = [value + source.delta for value in digits]
        if source.has_signs or source.delta:
            levels += [-value if source.has_signs else value - source.delta for value in digits]
        # A power of two moves from the levels to the scale. Smaller levels can be summed in 16 bits for longer.
        divisor = math.gcd(*levels, 128) if len(levels) <= 2**_TABLE_BITS else 1
        self._unit = divisor * 2.0**-source.fraction_bits
        traits = source.traits if self._unit == 1 else replace(source.traits, block_scale="f32", scale_fits_bf16=False)
        if len(levels) <= 2**_TABLE_BITS:
            table = tuple(level // divisor for level in levels)
            self._traits = replace(traits, bits=(len(table) - 1).bit_length(), table=table)
        else:
            self._traits = replace(traits, bits=8, table=None, zero=-min(levels))
        # Other formats state these in their class.
        stated = {name: getattr(self._traits, name) for name in ("weights", "group", "bits", "zero", "table")}
        vars(self).update(stated, nbytes=source.nbytes)

    @cached_property
    def traits(self) -> Traits:
        return self._traits

    def block_scale(self, block: Block) -> Float:
        return self._source.block_scale(block) * self._unit

    def group_scale(self, block: Block, g: Int) -> Int:
        return self._source.group_scale(block, g)

    def code(self, block: Block, i: Int) -> Int:
        return self.four_codes(block, i // 4) >> i % 4 * 8 & 255

    def four_codes(self, block: Block, step: Int) -> Int:
        """The codes of the weights from `4 * step` on, a byte each."""
        source = self._source
        steps_in_run = source.entry_size // 4
        run = step // steps_in_run
        first = step % steps_in_run * 4
        entry = source.entry(block, run)
        delta_sign = source.delta_sign(block, run)
        if not self.table:
            signs = source.signs(block, run)
            return sum(source.level(entry, first + j, signs, delta_sign) + self.zero << 8 * j for j in range(4))
        digits = lookup(self.digit_words, entry)
        if steps_in_run > 1:
            digits = digits >> first & 15 * _EACH_BYTE
        if source.has_signs:
            return digits | spread_bits(self.four_signs(block, step), self.digit_bits)
        return digits | -delta_sign & _EACH_BYTE << self.digit_bits if source.delta else digits

    def four_signs(self, block: Block, step: Int) -> Int:
        """The signs of the weights from `4 * step` on, a bit each."""
        steps_in_run = self._source.entry_size // 4
        return self._source.signs(block, step // steps_in_run) >> step % steps_in_run * 4 & 15

    @cached_property
    def digit_words(self) -> tuple[int, ...]:
        """A word for each entry. Its first four digits are in the low nibbles, and any others in the high ones."""
        digits = self._source.digits.astype(np.uint8)
        packed = digits[:, :4] | digits[:, 4:] << 4 if self._source.entry_size == 8 else digits
        return tuple(packed.ravel().view("<i4").tolist())


def spread_bits(four: Int, at: int) -> Int:
    """Move bit j of four to bit `at` of byte j. The product has four copies of them, seven bits apart."""
    return four * (0x00204081 << at) & _EACH_BYTE << at


@functools.cache
def codebook_codes(format: CodebookFormat) -> CodebookCodes:
    return CodebookCodes(format)


def block_format(format: BlockFormat | CodebookFormat) -> BlockFormat:
    """The description from which the int8 kernels get a format's codes and factors."""
    return codebook_codes(format) if isinstance(format, CodebookFormat) else format
