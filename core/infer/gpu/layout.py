"""How a GPU holds a matrix: row after row, so that neighbouring invocations read neighbouring 16-byte words.

Floats stay as they are, and so do formats that cannot be packed. A row of packed weights is these sections, each
starting on 16 bytes:

    for each plane of the codes     [chunk][width of the plane] words, as `infer.packing` packs them
    block factors                   [block]: the scale, then the minimum; halves if the format's are
    group factors                   [chunk]: for each group in the chunk, a byte of scale, then one of minimum
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from infer import lang
from infer.formats import Block, BlockFormat, Format
from infer.kernels import Operand
from infer.lang import Element, Float, Int, Kernel, Schedule, bits_of, float_from_bits, fma, lookup, to_float
from infer.packing import CHUNK, STEPS, pack_chunk, packable, planes, unpack_step
from infer.tensor import InPlace, Layout, Matrix, MatrixReader

HalfKind = Literal["f16", "bf16"]
Factors = list[tuple[Float, Float | None]]
_BITS = {"u8": 8, "i8": 8, "f16": 16, "f32": 32}


def tuned_layout(format: Format) -> Layout:
    return Packed(format) if packable(format) else InPlace(format)


def has_levels(layout: Layout) -> bool:
    """Whether `bind_rows` reads the weights as signed bytes with factors, which int8 dot products need."""
    return isinstance(layout, Packed)


def has_whole_units(matrix: Matrix) -> bool:
    """Whether the matrix's rows divide into the units that `bind_rows` reads."""
    return matrix.columns % (PackedRows if isinstance(matrix.layout, Packed) else FloatRows).unit == 0


def bind_rows(k: Kernel, operand: Operand[Matrix]) -> PackedRows | FloatRows:
    layout = operand.spec.layout
    if isinstance(layout, Packed):
        return PackedRows(k, operand, layout, operand.spec.columns)
    return (FloatRows if layout.format.float_kind else InPlaceRows)(k, operand, layout.format, operand.spec.columns)


@dataclass(frozen=True)
class _Records:
    """A section of factors: a record for every `span` weights, of fields (factor, part of the chunk, kind)."""

    span: int
    fields: tuple[tuple[str, int, str], ...]

    @property
    def field_bits(self) -> int:
        return _BITS[self.fields[0][2]]

    @property
    def bits(self) -> int:
        return len(self.fields) * self.field_bits

    def words(self, columns: int) -> int:
        return -(-(columns // self.span * self.bits) // 32)


@dataclass(frozen=True)
class Packed:
    """The layout of a quantised matrix that has been repacked into the sections above."""

    format: BlockFormat

    @property
    def parts(self) -> int:
        """The number of scales in a chunk."""
        return 2 if self.format.group < CHUNK else 1

    @property
    def shift(self) -> int:
        """What is taken from a code, or from its entry in the table, to make it a signed byte."""
        levels = self.format.table or range(2**self.format.bits)
        return 0 if min(levels) >= -128 and max(levels) < 128 else min(levels) + 128

    @property
    def has_offset(self) -> bool:
        return self.format.zero != self.shift or self.format.traits.block_min is not None

    @property
    def linear_table(self) -> tuple[int, int] | None:
        """The level of code 0 and the slope, if there is a table and it is evenly spaced."""
        table = self.format.table or ()
        slopes = {high - low for low, high in itertools.pairwise(table)}
        return (table[0] - self.shift, slopes.pop()) if len(slopes) == 1 else None

    @cached_property
    def records(self) -> list[_Records]:
        traits = self.format.traits
        floats = "f32" if "f32" in (traits.block_scale, traits.block_min) else "f16"
        blocks = tuple((name, 0, floats) for name in ("block_scale", "block_min") if getattr(traits, name))
        kinds = {"group_scale": traits.group_scale, "group_min": traits.block_min and traits.group_min}
        groups = tuple((name, part, kind) for part in range(self.parts) for name, kind in kinds.items() if kind)
        return [_Records(span, fields) for span, fields in ((traits.weights, blocks), (CHUNK, groups)) if fields]

    def starts(self, columns: int) -> list[int]:
        """The word at which each section starts, and then the length of a row."""
        sizes = [columns // CHUNK * width for width, _ in planes(self.format.bits)]
        sizes += [records.words(columns) for records in self.records]
        return [sum(-(-size // 4) * 4 for size in sizes[:n]) for n in range(len(sizes) + 1)]

    def nbytes(self, rows: int, columns: int) -> int:
        return rows * 4 * self.starts(columns)[-1]

    def reader(self, kernel: Kernel, key: Hashable, columns: int) -> MatrixReader:
        return PackedRows(kernel, key, self, columns).weight

    def repack(self, columns: int, schedule: Schedule) -> Kernel:
        """A kernel of (sizes, source, target). `sizes` holds the source's row count, and their first row in the target.

        An invocation takes a chunk: its codes, and the word of each section of factors that has the chunk's number.
        """
        k = Kernel("repack", schedule)
        format = self.format
        starts = self.starts(columns)
        sizes = k.buffer("sizes", Element.I32)
        source = k.buffer("source", Element.U8, format.size_of((columns,)))
        target = k.buffer("target", Element.I32, starts[-1], writable=True)
        item = k.group_x * k.workgroup + k.local
        row = item // (columns // CHUNK)
        chunk = item % (columns // CHUNK)

        def block_at(column: Int) -> Block:
            return Block(lambda at: source[row, column // format.weights * format.nbytes + at])

        def field(records: _Records, bit: Int, n: int) -> Int:
            name, part, kind = records.fields[n % len(records.fields)]
            column = lang.minimum(bit // records.bits, columns // records.span - 1) * records.span
            if name.startswith("group"):
                group = (column % format.weights + part * CHUNK // 2) // format.group
                return getattr(format, name)(block_at(column), group) & 255
            value = getattr(format, name)(block_at(column))
            return bits_of(value) if kind == "f32" else lang.pack_halves(value, 0.0)

        with k.when(row < sizes[0]):
            target_row = sizes[1] + row
            block = block_at(chunk * CHUNK)
            first = chunk * CHUNK % format.weights if format.weights > CHUNK else 0
            words = pack_chunk([format.code(block, first + i) for i in range(CHUNK)], format.bits)
            for start, (width, low) in zip(starts, planes(format.bits), strict=False):
                for n in range(width):
                    target[target_row, start + chunk * width + n] = words[low + n]
            for start, records in zip(starts[len(planes(format.bits)) :], self.records, strict=False):
                count = max(records.bits // 32, 1)
                with k.when(chunk * count < records.words(columns)):
                    for n in range(count):
                        word = chunk * count + n
                        fields = enumerate(range(0, 32, records.field_bits), n)
                        value = sum(field(records, word * 32 + at, i) << at for i, at in fields)
                        target[target_row, start + word] = value
        return k


class PackedRows:
    """Traces reads of a packed matrix. A weight is `scale · level − offset`, where its level is a signed byte."""

    unit = CHUNK
    """Weights that an invocation reads at a time."""

    def __init__(self, k: Kernel, key: Hashable, layout: Packed, columns: int) -> None:
        self._layout = layout
        self._format = layout.format
        self._starts = layout.starts(columns)
        self._words = k.buffer(key, Element.I32, self._starts[-1])
        sections = zip(planes(self._format.bits), self._starts, strict=False)
        self._planes = {low: (width, start) for (width, low), start in sections}

    def codes(self, row: Int, chunk: Int, count: int = 1) -> list[Int]:
        """The words of `count` chunks, from a multiple of that. They must be in one plane if there are several."""
        words: list[Int] = []
        for width, start in self._planes.values():
            at = start + chunk * width
            length = count * width
            if length >= 4:
                words += [word for n in range(0, length, 4) for word in self._words.load4(row, at + n)]
            else:
                words += [self._words[row, at + n] for n in range(length)]
        return words

    def levels(self, row: Int, chunk: Int, codes: Sequence[Int] = ()) -> list[Int]:
        """Eight words of four signed bytes. The chunk's `codes` are read unless they are given."""
        steps = self._steps(codes or self.codes(row, chunk))
        if not self._format.table:
            return [step ^ 0x80808080 for step in steps] if self._layout.shift else steps
        if self._layout.linear_table:  # With 128 added, no byte carries or borrows, so all four are done at once.
            first, slope = self._layout.linear_table
            return [step * slope + (first + 128) * 0x01010101 ^ 0x80808080 for step in steps]
        table = tuple(level - self._layout.shift & 255 for level in self._format.table)
        return [sum(lookup(table, step >> at & 255) << at for at in range(0, 32, 8)) for step in steps]

    def levels_and_factors(self, row: Int, chunk: Int, codes: Sequence[Int]) -> tuple[list[Int], Factors]:
        """For few tokens: an evenly spaced table is folded into the factors, which costs a little for each token."""
        factors = self.factors(row, chunk)
        if not self._layout.linear_table:
            return self.levels(row, chunk, codes), factors
        first, slope = self._layout.linear_table
        steps = self._steps(codes)
        return steps, [(scale * slope, fma(scale, -first, _or_zero(offset))) for scale, offset in factors]

    def factors(self, row: Int, chunk: Int) -> Factors:
        """(scale, offset) for each part of the chunk. A format whose levels are centred has no offset."""
        zero = self._format.zero - self._layout.shift
        parts = self._scales_and_minima(row, chunk)
        return [(scale, fma(scale, zero, _or_zero(least))) for scale, least in parts] if zero else parts

    def floats(self, row: Int, chunk: Int, codes: Sequence[Int] = ()) -> list[Float]:
        factors = self.factors(row, chunk)
        weights = []
        for step, word in enumerate(self.levels(row, chunk, codes)):
            scale, offset = factors[step * len(factors) // STEPS]
            levels = (to_float(word << 24 - at >> 24) for at in range(0, 32, 8))
            weights += [level * scale if offset is None else fma(level, scale, -offset) for level in levels]
        return weights

    def halves(self, row: Int, chunk: Int, kind: HalfKind) -> list[Int]:
        return as_halves(self.floats(row, chunk), kind)

    def weight(self, row: Int, column: Int) -> Float:
        """One weight, bit for bit as its format decodes it."""
        chunk = column // CHUNK
        i = column % CHUNK

        def word(n: Int, low: int) -> Int:
            width, start = self._planes[low]
            return self._words[row, start + chunk * width + n]

        code = unpack_step(word, self._format.bits, i // 4) >> i % 4 * 8 & 255
        level = to_float((lookup(self._format.table, code) if self._format.table else code) - self._format.zero)
        parts = self._scales_and_minima(row, chunk)
        values = [scale * level if least is None else scale * level - least for scale, least in parts]
        return lang.where(i < CHUNK // 2, *values) if len(values) == 2 else values[0]

    def _steps(self, codes: Sequence[Int]) -> list[Int]:
        return [unpack_step(lambda n, low: codes[low + n], self._format.bits, step) for step in range(STEPS)]

    def _scales_and_minima(self, row: Int, chunk: Int) -> Factors:
        found: dict[tuple[str, int], Any] = {}
        for start, records in zip(self._starts[len(self._planes) :], self._layout.records, strict=False):
            index = chunk // (records.span // CHUNK)
            size = records.field_bits
            for n, (name, part, kind) in enumerate(records.fields):
                if records.bits >= 32:
                    bits = self._words[row, start + index * (records.bits // 32) + n * size // 32] >> n * size % 32
                else:
                    per_word = 32 // records.bits
                    bits = self._words[row, start + index // per_word] >> index % per_word * records.bits + n * size
                found[name, part] = _read_field(bits, kind)

        def product(factor: str, part: int) -> Float | None:
            block = found.get((f"block_{factor}", 0))
            group = found.get((f"group_{factor}", part))
            return block if group is None else block * group

        return [(product("scale", part), product("min", part)) for part in range(self._layout.parts)]


class FloatRows:
    """Traces reads of a matrix of floats."""

    unit = 8

    def __init__(self, k: Kernel, key: Hashable, format: Format, columns: int) -> None:
        self._kind = format.float_kind
        self._count = self.unit * format.nbytes // 4
        self._words = k.buffer(key, Element.I32, format.size_of((columns,)) // 4)

    def floats(self, row: Int, unit: Int) -> list[Float]:
        words = self._read(row, unit)
        if self._kind == "f32":
            return [float_from_bits(word) for word in words]
        if self._kind == "bf16":
            return [float_from_bits(bits) for word in words for bits in (word << 16, word & 0xFFFF0000)]
        return from_halves(words)

    def halves(self, row: Int, unit: Int, kind: HalfKind) -> list[Int]:
        return self._read(row, unit) if kind == self._kind else as_halves(self.floats(row, unit), kind)

    def _read(self, row: Int, unit: Int) -> list[Int]:
        return [word for at in range(0, self._count, 4) for word in self._words.load4(row, unit * self._count + at)]


class InPlaceRows(FloatRows):
    """Traces reads of a matrix that is as it lies in the file, through its format's own description."""

    def __init__(self, k: Kernel, key: Hashable, format: Format, columns: int) -> None:
        self._kind = None
        self._format = format
        self._bytes = k.buffer(key, Element.U8, format.size_of((columns,)))

    def floats(self, row: Int, unit: Int) -> list[Float]:
        return self._format.run(Block(lambda at: self._bytes[row, at]), unit, self.unit)


def from_halves(words: list[Int]) -> list[Float]:
    return [lang.float_from_half(word >> at & 0xFFFF) for word in words for at in (0, 16)]


def as_halves(values: list[Float], kind: HalfKind) -> list[Int]:
    """The values, rounded to nearest and packed two to a word."""
    pairs = zip(values[::2], values[1::2], strict=True)
    if kind == "f16":
        return [lang.pack_halves(*pair) for pair in pairs]
    return [(bits_of(low) + 0x8000 >> 16 & 0xFFFF) | (bits_of(high) + 0x8000 & 0xFFFF0000) for low, high in pairs]


def _or_zero(value: Float | None) -> Float:
    return 0.0 if value is None else value


def _read_field(bits: Int, kind: str) -> Float:
    if kind in ("f16", "f32"):
        return lang.float_from_half(bits & 0xFFFF) if kind == "f16" else float_from_bits(bits)
    return to_float(bits & 255 if kind == "u8" else bits << 24 >> 24)
