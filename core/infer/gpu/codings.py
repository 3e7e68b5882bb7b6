"""How the codes of a chunk lie in a packed row, and how they become signed bytes with no load for any weight."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from infer.formats import Block, BlockFormat
from infer.formats.codebook_format import as_words
from infer.gpu.bit_slicing import look_up_planes
from infer.gpu.byte_lanes import EACH_BYTE, ByteLanes, choose
from infer.lang import Int, Value, lookup, permute_bytes
from infer.packing import CHUNK, pack_chunk, unpack_step

WordReader = Callable[[Int], Int]
"""Traces the reading of a word, by its number."""

TOP_BITS = 0x80808080


class Coding(ABC):
    """One way to store a format's codes. A weight is `unit · scale · (multiplier · level − zero) − minimum`."""

    words: int
    """The whole words that a chunk takes."""
    tail_bits = 0
    """The bits that it takes beyond those: none, 4, 8 or 16."""
    unit = 1.0
    multiplier = 1.0
    zero = 0
    codebook: tuple[int, ...] = ()
    """The words that `levels` looks up, if it does."""

    @abstractmethod
    def pack(self, block: Block, chunk: Int) -> list[Int]:
        """The words of a chunk of a block of the file, and then its tail if there is one."""

    @abstractmethod
    def levels(self, words: Sequence[Int], look_up: WordReader) -> list[Int]:
        """Eight words of four signed bytes, from what `pack` gave. `look_up` reads a word of the `codebook`.

        The tail may have other bits above its own.
        """

    @abstractmethod
    def level(self, word: WordReader, i: Int) -> Int:
        """`multiplier · level − zero` for weight `i` of a chunk, as an integer.

        `word` reads the chunk's words and then its tail. It takes a traced number only if they are a single plane.
        """

    @property
    def for_few_tokens(self) -> Coding:
        """The same words, read in a way that may cost less for each weight and more for each token."""
        return self


def block_coding(format: BlockFormat, *, permutes: bool) -> Coding:
    """The cheapest coding for a format's traits."""
    if format.table:
        if len({high - low for low, high in itertools.pairwise(format.table)}) <= 1:
            return _EvenTable(format)
        return _PermutedTable(format) if permutes else _SlicedTable(format)
    half = 1 << format.bits - 1
    if format.zero == half or (format.zero == half - 1 and format.bits > 1):
        return _SignedCodes(format, format.zero, 1 if format.zero == half else -1)
    return _SignedCodes(format, half, 1) if format.bits == 8 else _UnsignedCodes(format)


def permute_eight(low: int, high: int, selectors: Value) -> list[Int]:
    """Two words of the bytes of two constants that the eight nibbles of `selectors` pick."""
    # The instruction takes only one constant, and CUDA's assembler would load the other anew for each permute. It keeps
    # one in a register if a zero is added that it cannot see: no grid has a billion workgroups.
    k = selectors.kernel
    held = low + (k.group_x + k.local >> 30)
    return [permute_bytes(held, high, selectors), permute_bytes(held, high, selectors >> 16)]


class _BlockCoding(Coding):
    """A coding of a `BlockFormat`, in as many words as a code has bits. By default they are `ByteLanes`."""

    def __init__(self, format: BlockFormat, *, at_top: bool = False) -> None:
        self._format = format
        self._lanes = ByteLanes(format.bits, at_top=at_top)
        self.words = format.bits

    def pack(self, block: Block, chunk: Int) -> list[Int]:
        return self._pack([self._format.code(block, chunk * CHUNK + i) for i in range(CHUNK)])

    def level(self, word: WordReader, i: Int) -> Int:
        code = self._code(word, i)
        return (lookup(self._format.table, code) if self._format.table else code) - self._format.zero

    def _pack(self, codes: list[Int]) -> list[Int]:
        return self._lanes.pack(codes)

    def _code(self, word: WordReader, i: Int) -> Int:
        """The format's own code for weight `i` of a chunk."""
        return self._lanes.code(word, i)


class _UnsignedCodes(_BlockCoding):
    """Codes of up to seven bits are their own levels. An evenly spaced table goes into the multiplier and the zero."""

    def __init__(self, format: BlockFormat) -> None:
        super().__init__(format)
        first, slope = _first_and_slope(format.table or (0, 1))
        self.multiplier = slope
        self.zero = format.zero - first

    def levels(self, words: Sequence[Int], look_up: WordReader) -> list[Int]:
        return self._lanes.unpack(words)


class _SignedCodes(_BlockCoding):
    """`sign · (code − centre)` in two's complement, which is unpacked into the top bits of a byte.

    That takes as many instructions as unpacking into the low bits, and a centred format is left with no offset.
    """

    def __init__(self, format: BlockFormat, centre: int, sign: int) -> None:
        super().__init__(format, at_top=True)
        self._centre = centre
        self._sign = sign
        self.multiplier = sign * 2.0 ** (format.bits - 8)
        self.zero = format.zero - centre

    def levels(self, words: Sequence[Int], look_up: WordReader) -> list[Int]:
        return self._lanes.unpack(words)

    def _pack(self, codes: list[Int]) -> list[Int]:
        return super()._pack([(code - self._centre) * self._sign & (1 << self.words) - 1 for code in codes])

    def _code(self, word: WordReader, i: Int) -> Int:
        signed = super()._code(word, i) << 32 - self.words >> 32 - self.words
        return signed * self._sign + self._centre


class _Table(_BlockCoding):
    """Codes of up to four bits that index a table. The table is shifted, if need be, to fit signed bytes."""

    def __init__(self, format: BlockFormat) -> None:
        super().__init__(format)
        table = format.table or ()
        shift = 0 if min(table) >= -128 and max(table) < 128 else min(table) + 128
        self.zero = format.zero - shift
        self._table = [level - shift for level in table]

    def _padded(self, length: int) -> list[int]:
        return [*self._table, *[0] * length][:length]


class _EvenTable(_Table):
    """An evenly spaced table is one multiply-add for four weights."""

    def levels(self, words: Sequence[Int], look_up: WordReader) -> list[Int]:
        first, slope = _first_and_slope(self._table)
        # With 128 added, no byte carries or borrows.
        return [step * slope + (first + 128) * EACH_BYTE ^ TOP_BITS for step in self._lanes.unpack(words)]

    @property
    def for_few_tokens(self) -> Coding:
        return _UnsignedCodes(self._format)


class _PermutedTable(_Table):
    """A table that is held in registers and read by byte permutes. Codes lie in nibbles, as their selectors do."""

    def levels(self, words: Sequence[Int], look_up: WordReader) -> list[Int]:
        table = as_words(self._padded(16))
        levels = []
        for codes in self._nibbles(words.__getitem__):
            if self.words < 4:
                levels += permute_eight(table[0], table[1], codes)
                continue
            # The low three bits pick a level in each half of the table, and the fourth picks between the two.
            lower = permute_eight(table[0], table[1], codes & 0x77777777)
            upper = permute_eight(table[2], table[3], codes & 0x77777777)
            # Byte j is picked by j + 4 · that bit. With ones around the bit, a single shift-and-add makes that.
            filled = codes | 0x77777777
            picks = (filled >> 1) + (0x3210 - 0xBBBB), (filled >> 17 & 0x7FFF) + (0x3210 - 0x3BBB)
            levels += map(permute_bytes, lower, upper, picks)
        return levels

    def _pack(self, codes: list[Int]) -> list[Int]:
        return pack_chunk(codes, self.words, lane=4)

    def _code(self, word: WordReader, i: Int) -> Int:
        return choose(self._nibbles(word), i // 8) >> i % 8 * 4 & 15

    def _nibbles(self, word: WordReader) -> list[Int]:
        """Four words of eight codes."""
        return [unpack_step(lambda n, low: word(low + n), self.words, step, lane=4) for step in range(4)]


class _SlicedTable(_Table):
    """A table that is worked out in bitwise logic, for 32 weights at once. Word b has bit b of every code."""

    def levels(self, words: Sequence[Int], look_up: WordReader) -> list[Int]:
        return look_up_planes(self._padded(1 << self.words), words)

    def _pack(self, codes: list[Int]) -> list[Int]:
        return [pack_chunk([code >> bit & 1 for code in codes], 1)[0] for bit in range(self.words)]

    def _code(self, word: WordReader, i: Int) -> Int:
        at = i % 4 * 8 + i // 4
        return sum((word(bit) >> at & 1) << bit for bit in range(self.words))


def _first_and_slope(table: Sequence[int]) -> tuple[int, int]:
    """Of an evenly spaced table, the level of code 0 and the difference between neighbouring levels."""
    return table[0], table[1] - table[0] if len(table) > 1 else 0
