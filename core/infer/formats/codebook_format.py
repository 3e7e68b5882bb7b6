"""Formats that store an index into a codebook for each run of four or eight weights."""

from __future__ import annotations

from abc import abstractmethod
from functools import cached_property
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from infer.errors import InferError
from infer.formats.base import Block, Format, sample_blocks
from infer.formats.block_format import Traits, float_kind_of, int_kind_of
from infer.lang import Float, Int, lookup, to_float


class CodebookFormat(Format):
    """`block_scale · group_scale · (±codebook[entry] ± delta) / 2 ** fraction_bits`, for each run of weights.

    A run is as long as an entry of the codebook, and `n` numbers the runs of a block. Override the factors and the
    signs that the format has.
    """

    codebook: ClassVar[ArrayLike]
    """[entries, 4 or 8] integers that fit signed bytes."""
    group: ClassVar[int]
    """Weights that share a group scale."""
    group_range: ClassVar[range | None] = None
    """The values that group scales can take. If there are 16 or fewer, a layout may keep them in nibbles."""
    delta: ClassVar[int] = 0
    """What is added to each value of an entry, or taken from it."""
    fraction_bits: ClassVar[int] = 0
    """The codebook and the delta are fixed-point numbers, with this many bits after the point."""

    @abstractmethod
    def entry(self, block: Block, n: Int) -> Int:
        """The index into the codebook for run `n`."""

    @abstractmethod
    def block_scale(self, block: Block) -> Float: ...

    def group_scale(self, block: Block, g: Int) -> Int:
        return 1

    def signs(self, block: Block, n: Int) -> Int:
        """Bit j is set if value j of the run's entry is negated. Higher bits are ignored."""
        return 0

    def delta_sign(self, block: Block, n: Int) -> Int:
        """1 if the delta is taken from the run's values, and 0 if it is added."""
        return 0

    def value(self, block: Block, i: Int) -> Float:
        n = i // self.entry_size
        j = i % self.entry_size
        level = self.level(self.entry(block, n), j, self.signs(block, n), self.delta_sign(block, n))
        group_scale = to_float(self.group_scale(block, i // self.group)) * 2.0**-self.fraction_bits
        return self.block_scale(block) * group_scale * to_float(level)

    def level(self, entry: Int, j: Int, signs: Int, delta_sign: Int) -> Int:
        """Value `j` of an entry, with its sign and the delta."""
        if self.digit_words:
            digit = lookup(self.digit_words, entry) >> j * 4 & 3
            (descending,) = as_words([0, 0, 0, *reversed(self.distinct_values)][-4:])
            level = descending << digit * 8 >> 24
        else:
            word = lookup(self.byte_words, entry * (self.entry_size // 4) + j // 4)
            level = word << 24 - j % 4 * 8 >> 24
        if self.has_signs:
            minus = signs << 31 - j >> 31  # All ones, or none.
            level = (level ^ minus) - minus
        return level + (self.delta - 2 * self.delta * delta_sign) if self.delta else level

    @cached_property
    def entries(self) -> NDArray[np.int8]:
        """The codebook as an array, once it has been checked."""
        entries = np.asarray(self.codebook)
        if entries.shape[1:] not in ((4,), (8,)) or not np.array_equal(entries.astype(np.int8), entries):
            raise InferError(
                f"the codebook of the format {self.name} must be entries of 4 or 8 integers from -128 to 127. "
                "For any other, subclass `Format` and give its `value`."
            )
        return entries.astype(np.int8)

    @property
    def entry_size(self) -> int:
        return int(self.entries.shape[1])

    @property
    def bits(self) -> int:
        """The width of an index into the codebook."""
        return max(len(self.entries) - 1, 1).bit_length()

    @property
    def has_signs(self) -> bool:
        return type(self).signs is not CodebookFormat.signs

    @cached_property
    def distinct_values(self) -> tuple[int, ...]:
        """The values that occur in the codebook, in rising order."""
        return tuple(sorted(set(self.entries.ravel().tolist())))

    @cached_property
    def byte_words(self) -> tuple[int, ...]:
        """The codebook as words of four signed bytes."""
        return as_words(self.entries)

    @cached_property
    def digits(self) -> NDArray[np.intp]:
        """The codebook with each value's place among the `distinct_values`."""
        return np.searchsorted(self.distinct_values, self.entries)

    @cached_property
    def digit_words(self) -> tuple[int, ...] | None:
        """A word for each entry, with digit j in nibble j, if an entry has eight values and there are four digits."""
        if self.entry_size != 8 or len(self.distinct_values) > 4:
            return None
        return as_words(self.digits[:, ::2] | self.digits[:, 1::2] << 4)

    @cached_property
    def traits(self) -> Traits:
        """The table is the codebook's distinct values. The rest is found as it is for a `BlockFormat`."""
        block = Block.of(sample_blocks(self.nbytes))
        groups = np.arange(self.weights // self.group, dtype=np.int32)
        has_groups = type(self).group_scale is not CodebookFormat.group_scale
        with np.errstate(all="ignore"):
            return Traits(
                *(self.weights, self.group, self.bits, 0, self.distinct_values),
                block_scale=float_kind_of(self.block_scale(block)),
                block_min=None,
                group_scale=int_kind_of(self.group_scale(block, groups)) if has_groups else None,
                group_min=None,
            )


def as_words(values: ArrayLike) -> tuple[int, ...]:
    """The low bytes of integers, four to a signed word, with the first in the lowest bits."""
    return tuple(np.asarray(values).astype(np.uint8).ravel().view("<i4").tolist())
