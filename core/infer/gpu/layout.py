"""How a GPU holds a matrix: row after row, so that neighbouring invocations read neighbouring 16-byte words.

Floats stay as they are, and so do formats that cannot be packed. A row of packed weights starts on 16 bytes, and is
these sections:

    for each plane of the codes     [chunk][width of the plane] words, from a multiple of 16 bytes
    the tail of the codes           [chunk]: 4, 8 or 16 bits, if a chunk's codes do not fill whole words
    block factors                   [block]: the scale, then the minimum; 16 bits each if that loses nothing
    group factors                   [chunk]: for each group in the chunk, a byte or nibble of scale, then of minimum

What the codes' bits mean is up to the format's `Coding`.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal

from infer import lang
from infer.formats import Block, BlockFormat, CodebookFormat, Format
from infer.gpu.codebook_coding import codebook_coding
from infer.gpu.codings import Coding, WordReader, block_coding
from infer.gpu.records import Records, factor_records, tail_records
from infer.kernels import Operand
from infer.lang import Array, Element, Float, Int, Kernel, Schedule, bits_of, float_from_bits, fma, to_float
from infer.packing import CHUNK, STEPS, packable, packable_codebook, planes
from infer.tensor import InPlace, Layout, Matrix, MatrixReader

HalfKind = Literal["f16", "bf16"]
Factors = list[tuple[Float, Float | None]]

_LARGEST_GROWTH = 1.2
"""A codebook format stays in place if packing would make it larger by more than this."""


def tuned_layout(format: Format, *, permutes: bool = False) -> Layout:
    """The layout for a matrix that is multiplied, on a device with or without a byte permute instruction."""
    if packable(format):
        return Packed(format, permutes)
    if packable_codebook(format):
        packed = Packed(format, permutes)
        if packed.bits_per_weight <= _LARGEST_GROWTH * format.bits_per_weight:
            return packed
    return InPlace(format)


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
class Packed:
    """The layout of a quantised matrix that has been repacked into the sections above."""

    format: BlockFormat | CodebookFormat
    permutes: bool = False
    """Whether codes that index a table are ordered for `permute_bytes`."""

    @cached_property
    def coding(self) -> Coding:
        if isinstance(self.format, CodebookFormat):
            return codebook_coding(self.format, permutes=self.permutes)
        return block_coding(self.format, permutes=self.permutes)

    @property
    def parts(self) -> int:
        """The number of scales in a chunk."""
        return 2 if self.format.group < CHUNK else 1

    @property
    def has_offset(self) -> bool:
        return self.coding.zero != 0 or self.format.traits.block_min is not None

    @property
    def run(self) -> int:
        """The number of neighbouring chunks to read together, so that a single narrow plane fills a 16-byte load."""
        chunks = {1: 4, 2: 2}.get(self.coding.words, 1)
        # The look-ups of four chunks would take so many registers that a core holds fewer workgroups.
        return min(chunks, 2) if self.coding.codebook else chunks

    @cached_property
    def records(self) -> list[Records]:
        """The sections that follow the planes."""
        return [*tail_records(self.coding), *factor_records(self.format, self.parts)]

    @property
    def bits_per_weight(self) -> float:
        """The size of long rows, where padding does not count."""
        return self.coding.words * 32 / CHUNK + sum(records.bits / records.span for records in self.records)

    def starts(self, columns: int) -> list[int]:
        """The word at which each section starts, and then the length of a row."""
        sizes = [_whole_quads(columns // CHUNK * width) for width, _ in planes(self.coding.words)]
        sizes += [records.words(columns) for records in self.records]
        return [0, *itertools.accumulate(sizes[:-1]), _whole_quads(sum(sizes))]

    def nbytes(self, rows: int, columns: int) -> int:
        return rows * 4 * self.starts(columns)[-1]

    def reader(self, kernel: Kernel, key: Hashable, columns: int) -> MatrixReader:
        return PackedRows(kernel, key, self, columns).weight

    def repack(self, columns: int, schedule: Schedule) -> Kernel:
        """A kernel of (sizes, source, target). `sizes` holds the source's row count, and their first row in the target.

        An invocation takes a chunk: its codes, and the word of each section of records that has the chunk's number.
        """
        k = Kernel("repack", schedule)
        format = self.format
        starts = self.starts(columns)
        code_planes = planes(self.coding.words)
        sizes = k.buffer("sizes", Element.I32)
        source = k.buffer("source", Element.U8, format.size_of((columns,)))
        target = k.buffer("target", Element.I32, starts[-1], writable=True)
        item = k.group_x * k.workgroup + k.local
        row = item // (columns // CHUNK)
        chunk = item % (columns // CHUNK)

        def locate(chunk: Int) -> tuple[Block, Int]:
            """The block that a chunk of the row is in, and the chunk's number there."""
            per_block = format.weights // CHUNK
            block = Block(lambda at: source[row, chunk // per_block * format.nbytes + at])
            return block, chunk % per_block if per_block > 1 else 0

        with k.when(row < sizes[0]):
            target_row = sizes[1] + row
            words = self.coding.pack(*locate(chunk))
            for start, (width, low) in zip(starts, code_planes, strict=False):
                for n in range(width):
                    target[target_row, start + chunk * width + n] = words[low + n]
            for start, records in zip(starts[len(code_planes) :], self.records, strict=False):
                count = max(records.bits // 32, 1)
                with k.when(chunk * count < records.words(columns)):
                    for n, word in enumerate(records.pack(k, locate, chunk, columns)):
                        target[target_row, start + chunk * count + n] = word
        return k


class PackedRows:
    """Traces reads of a packed matrix. A weight is `scale · level − offset`, where its level is a signed byte."""

    unit = CHUNK
    """Weights that an invocation reads at a time."""

    def __init__(self, k: Kernel, key: Hashable, layout: Packed, columns: int) -> None:
        starts = layout.starts(columns)
        self._layout = layout
        self._coding = layout.coding
        self._words = k.buffer(key, Element.I32, starts[-1])
        sections = zip(planes(self._coding.words), starts, strict=False)
        self._planes = {low: (width, start) for (width, low), start in sections}
        records = list(zip(layout.records, starts[len(self._planes) :], strict=False))
        self._tail = records.pop(0) if self._coding.tail_bits else None
        self._factor_records = records
        self.codebook = self._coding.codebook
        """The words that `levels` looks up, if any. They lie in the kernel's buffer of tables."""
        self._look_up: WordReader = partial(lang.lookup, self.codebook)

    def look_up_in(self, copy: Array) -> None:
        """From now on, read this copy of the codebook."""
        self._look_up = copy.__getitem__

    def codes(self, row: Int, chunk: Int, count: int = 1) -> list[Int]:
        """The words of `count` chunks, one chunk after another. `count` is a power of two, and divides `chunk`."""
        chunks: list[list[Int]] = [[] for _ in range(count)]
        for width, start in self._planes.values():
            at = start + chunk * width
            length = count * width
            if length >= 4:
                words = [word for n in range(0, length, 4) for word in self._words.load4(row, at + n)]
            else:
                words = [self._words[row, at + n] for n in range(length)]
            for n, own in enumerate(chunks):
                own += words[n * width : (n + 1) * width]
        if self._tail:
            tail, start = self._tail
            for n, own in enumerate(chunks):
                own.append(self._words[row, start + tail.word_of(chunk) + tail.word_of(n)])
        return [word for own in chunks for word in own]

    def levels(self, row: Int, chunk: Int, codes: Sequence[Int] = ()) -> list[Int]:
        """Eight words of four signed bytes. The chunk's `codes` are read unless they are given."""
        return self._levels(self._coding, chunk, codes or self.codes(row, chunk))

    def levels_and_factors(self, row: Int, chunk: Int, codes: Sequence[Int]) -> tuple[list[Int], Factors]:
        """For few tokens: an evenly spaced table is folded into the factors, which costs a little for each token."""
        coding = self._coding.for_few_tokens
        factors = self._factors(coding, row, chunk)
        return self._levels(coding, chunk, codes), factors

    def factors(self, row: Int, chunk: Int) -> Factors:
        """(scale, offset) for each part of the chunk. A format whose levels are centred has no offset."""
        return self._factors(self._coding, row, chunk)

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

    def prefetch(self, row: Int, word: Int) -> None:
        """Ask for a word of a row, or for its last if it has no such word, to be brought into the cache."""
        self._words.prefetch(row, lang.minimum(word, self._words.memory.length - 1))

    def weight(self, row: Int, column: Int) -> Float:
        """One weight, bit for bit as its format decodes it."""
        chunk = column // CHUNK
        i = column % CHUNK

        def word(n: Int) -> Int:
            if self._tail and n == self._coding.words:
                tail, start = self._tail
                return self._words[row, start + tail.word_of(chunk)] >> tail.bit_of(chunk)
            low = max(low for low in self._planes if low == 0 or low <= n)
            width, start = self._planes[low]
            return self._words[row, start + chunk * width + (n - low)]

        level = to_float(self._coding.level(word, i))
        parts = self._scales_and_minima(row, chunk, self._coding.unit)
        values = [scale * level if least is None else scale * level - least for scale, least in parts]
        return lang.where(i < CHUNK // 2, *values) if len(values) == 2 else values[0]

    def _levels(self, coding: Coding, chunk: Int, codes: Sequence[Int]) -> list[Int]:
        if self._tail:
            tail, _ = self._tail
            codes = [*codes[:-1], codes[-1] >> tail.bit_of(chunk)]
        return coding.levels(codes, self._look_up)

    def _factors(self, coding: Coding, row: Int, chunk: Int) -> Factors:
        scaled = self._scales_and_minima(row, chunk, coding.unit * coding.multiplier)
        if not coding.zero:
            return scaled
        parts = zip(scaled, self._scales_and_minima(row, chunk, coding.unit), strict=True)
        return [
            (scale, fma(plain, coding.zero, 0.0 if least is None else least)) for (scale, _), (plain, least) in parts
        ]

    def _scales_and_minima(self, row: Int, chunk: Int, multiplier: float) -> Factors:
        """The format's scale, times the multiplier, and its minimum, for each part of the chunk."""
        found: dict[tuple[str, int], Float] = {}
        for records, start in self._factor_records:
            found |= records.read(self._words, row, start, chunk)

        def product(factor: str, part: int, multiplier: float) -> Float | None:
            block = found.get((f"block_{factor}", 0))
            group = found.get((f"group_{factor}", part))
            if block is None:
                return None
            return block * multiplier if group is None else block * multiplier * group

        return [(product("scale", part, multiplier), product("min", part, 1)) for part in range(self._layout.parts)]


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

    def prefetch(self, row: Int, word: Int) -> None:
        """Ask for a word of a row, or for its last if it has no such word, to be brought into the cache."""
        self._words.prefetch(row, lang.minimum(word, self._words.memory.length - 1))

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

    def prefetch(self, row: Int, word: Int) -> None:
        """Its rows are not whole words, so nothing is asked for."""


def from_halves(words: list[Int]) -> list[Float]:
    return [lang.float_from_half(word >> at & 0xFFFF) for word in words for at in (0, 16)]


def as_halves(values: list[Float], kind: HalfKind) -> list[Int]:
    """The values, rounded to nearest and packed two to a word."""
    pairs = zip(values[::2], values[1::2], strict=True)
    if kind == "f16":
        return [lang.pack_halves(*pair) for pair in pairs]
    return [(bits_of(low) + 0x8000 >> 16 & 0xFFFF) | (bits_of(high) + 0x8000 & 0xFFFF0000) for low, high in pairs]


def _whole_quads(words: int) -> int:
    return -(-words // 4) * 4
