"""The sections of a packed row that hold a small record for each chunk or block: factors, and the tail of the codes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from infer import lang
from infer.formats import Block, BlockFormat, CodebookFormat
from infer.formats.base import FloatKind, sample_blocks
from infer.gpu.codings import Coding
from infer.lang import Array, Float, Int, Kernel, bits_of, float_from_bits, fma, to_float
from infer.packing import CHUNK

_BYTES = {"u8": range(256), "i8": range(-128, 128)}


class Field(Protocol):
    """A part of a record."""

    @property
    def bits(self) -> int: ...

    def pack(self, block: Block, chunk: Int) -> Int:
        """The field's bits, for a chunk of a block of the file."""


@dataclass(frozen=True)
class Records:
    """A section with a record for every `span` weights. A record's fields are equally wide, and lie end to end."""

    span: int
    fields: tuple[Field, ...]

    @property
    def bits(self) -> int:
        return sum(field.bits for field in self.fields)

    def words(self, columns: int) -> int:
        return -(-(columns // self.span * self.bits) // 32)

    def word_of(self, chunk: Int) -> Int:
        """The word of the section in which a chunk's record starts."""
        record = chunk // (self.span // CHUNK)
        return record * (self.bits // 32) if self.bits >= 32 else record // (32 // self.bits)

    def bit_of(self, chunk: Int) -> Int:
        """The bit of that word at which it starts."""
        return 0 if self.bits >= 32 else chunk // (self.span // CHUNK) % (32 // self.bits) * self.bits

    def read(self, matrix: Array, row: Int, start: int, chunk: Int) -> dict[tuple[str, int], Float]:
        """A chunk's factors, by their name and their part of the chunk. The section is from word `start` of a row."""
        found = {}
        for n, field in enumerate(self.fields):
            assert isinstance(field, _BlockFactor | _GroupFactor)
            at = n * field.bits
            bits = matrix[row, self.word_of(chunk) + (start + at // 32)] >> self.bit_of(chunk) >> at % 32
            found[field.name, field.part] = field.unpack(bits)
        return found

    def pack(self, k: Kernel, locate: Callable[[Int], tuple[Block, Int]], n: Int, columns: int) -> list[Int]:
        """Word `n` of the section, or the words of record `n` if a record has several.

        `locate` gives the block that a chunk of the row is in, and the chunk's number there.
        """
        per_word = 32 // self.bits

        def record_words(record: Int) -> list[Int]:
            block, chunk = locate(lang.minimum(record, columns // self.span - 1) * (self.span // CHUNK))
            words: list[Int] = [0] * -(-self.bits // 32)
            for i, field in enumerate(self.fields):
                words[i * field.bits // 32] |= field.pack(block, chunk) << i * field.bits % 32
            return words

        if per_word <= 1:
            return record_words(n)
        word = k.variable(0)
        for slot in k.loop(0, per_word):
            word.value |= record_words(n * per_word + slot)[0] << slot * self.bits
        return [word.value]


def tail_records(coding: Coding) -> Iterator[Records]:
    """The section for what a chunk's codes have beyond whole words, if they have any."""
    if coding.tail_bits:
        yield Records(CHUNK, (_Tail(coding),))


def factor_records(format: BlockFormat | CodebookFormat, parts: int) -> Iterator[Records]:
    """The section of block factors, and that of group factors if there are any. A chunk has `parts` groups."""
    traits = format.traits
    samples = Block.of(sample_blocks(format.nbytes))
    names = [name for name in ("block_scale", "block_min") if getattr(traits, name)]
    float_kind = _float_kind(format, names, samples)
    yield Records(format.weights, tuple(_BlockFactor(format, name, float_kind) for name in names))

    kinds = {"group_scale": traits.group_scale, "group_min": traits.block_min and traits.group_min}
    ranges = {name: _BYTES[kind] for name, kind in kinds.items() if kind}
    if format.group_range and _fit_nibbles(format, list(ranges), samples):
        ranges = dict.fromkeys(ranges, format.group_range)
    if ranges:
        fields = (_GroupFactor(format, name, part, ranges[name]) for part in range(parts) for name in ranges)
        yield Records(CHUNK, tuple(fields))


def _float_kind(format: BlockFormat | CodebookFormat, names: list[str], samples: Block) -> FloatKind:
    """The narrowest float that holds all of these block factors."""
    if all(getattr(format.traits, name) == "f16" for name in names):
        return "f16"
    with np.errstate(all="ignore"):
        has_low_bits = any(np.any(bits_of(getattr(format, name)(samples)) & 0xFFFF) for name in names)
    return "f32" if has_low_bits else "bf16"


def _fit_nibbles(format: BlockFormat | CodebookFormat, names: list[str], samples: Block) -> bool:
    """A subclass may widen its parent's group factors and inherit its `group_range`, so the range is checked."""
    values = format.group_range
    if not values or len(values) > 16 or values.step < 0:
        return False
    groups = np.arange(format.weights // format.group, dtype=np.int32)
    return all(np.isin(getattr(format, name)(samples, groups), values).all() for name in names)


@dataclass(frozen=True)
class _Tail:
    """The bits of a chunk's codes that follow its whole words."""

    coding: Coding

    @property
    def bits(self) -> int:
        return self.coding.tail_bits

    def pack(self, block: Block, chunk: Int) -> Int:
        return self.coding.pack(block, chunk)[-1]


@dataclass(frozen=True)
class _BlockFactor:
    """A block's scale or minimum. `name` is the format's method that gives it."""

    format: BlockFormat | CodebookFormat
    name: str
    kind: FloatKind
    part = 0

    @property
    def bits(self) -> int:
        return 32 if self.kind == "f32" else 16

    def pack(self, block: Block, chunk: Int) -> Int:
        value = getattr(self.format, self.name)(block)
        if self.kind == "f16":
            return lang.pack_halves(value, 0.0)
        return bits_of(value) if self.kind == "f32" else bits_of(value) >> 16 & 0xFFFF

    def unpack(self, bits: Int) -> Float:
        if self.kind == "f16":
            return lang.float_from_half(bits & 0xFFFF)
        return float_from_bits(bits if self.kind == "f32" else bits << 16)


@dataclass(frozen=True)
class _GroupFactor:
    """The scale or minimum of a part of a chunk, as a byte or as its place among at most 16 `values`."""

    format: BlockFormat | CodebookFormat
    name: str
    part: int
    values: range

    @property
    def bits(self) -> int:
        return 4 if len(self.values) <= 16 else 8

    def pack(self, block: Block, chunk: Int) -> Int:
        group = (chunk * CHUNK + self.part * CHUNK // 2) // self.format.group
        value = getattr(self.format, self.name)(block, group)
        if self.bits == 8:
            return value & 255
        return (value - self.values.start) // self.values.step & 15

    def unpack(self, bits: Int) -> Float:
        if self.bits == 8:
            return to_float(bits << 24 >> 24 if self.values.start < 0 else bits & 255)
        place = to_float(bits & 15)
        is_plain = self.values.start == 0 and self.values.step == 1
        return place if is_plain else fma(place, self.values.step, self.values.start)
