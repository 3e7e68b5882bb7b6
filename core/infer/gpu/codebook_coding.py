"""How a packed row holds a chunk of a codebook format, which gives four or eight signed bytes for each look-up.

A chunk is a string of bits. If the format has signs, it starts with a word of them. A field for each run of weights
follows: the index of its entry, and above that the sign of its delta if the format has one. The codebook is no part
of the matrix.
"""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Sequence

from infer.formats import Block, CodebookFormat
from infer.formats.codebook_format import as_words
from infer.gpu.byte_lanes import EACH_BYTE, choose
from infer.gpu.codings import TOP_BITS, Coding, WordReader, permute_eight
from infer.lang import Int
from infer.packing import CHUNK, pack_chunk, unpack_step


def codebook_coding(format: CodebookFormat, *, permutes: bool) -> Coding:
    """The coding with the fewest loads for a format's traits."""
    if permutes and format.digit_words:
        return _PermutedDigits(format)
    values = format.distinct_values
    is_even = len({high - low for low, high in itertools.pairwise(values)}) == 1
    return _EvenDigits(format) if is_even and len(values) <= 16 and format.entry_size == 8 else _Bytes(format)


class _CodebookCoding(Coding):
    """What all codings of a codebook share: where the signs and fields lie."""

    sign_lane = 8
    """The signs are a plane of one bit, for steps with so many bits to a weight."""

    def __init__(self, format: CodebookFormat) -> None:
        self._format = format
        self._runs = CHUNK // format.entry_size
        self._first_bit = CHUNK if format.has_signs else 0
        self._field_bits = format.bits + bool(format.delta)
        self.unit = 2.0**-format.fraction_bits
        self.words, spare = divmod(self._first_bit + self._runs * self._field_bits, 32)
        if spare > 16 or not self.words:
            self.words += 1
        elif spare:
            self.tail_bits = 1 << (spare - 1).bit_length()

    def pack(self, block: Block, chunk: Int) -> list[Int]:
        format = self._format
        runs = [chunk * self._runs + n for n in range(self._runs)]
        words: list[Int] = [0] * (self.words + bool(self.tail_bits))
        if format.has_signs:
            signs = [format.signs(block, run) >> j & 1 for run in runs for j in range(format.entry_size)]
            words[0] = pack_chunk(signs, 1, self.sign_lane)[0]
        for n, run in enumerate(runs):
            field = format.entry(block, run)
            if format.delta:
                field |= format.delta_sign(block, run) << format.bits
            word, bit = divmod(self._first_bit + n * self._field_bits, 32)
            words[word] |= field << bit
            if bit + self._field_bits > 32:
                words[word + 1] |= field >> 32 - bit
        return words

    def level(self, word: WordReader, i: Int) -> Int:
        format = self._format
        words = [word(n) for n in range(self.words + bool(self.tail_bits))]
        entries, delta_signs = zip(*(self._field(words, n) for n in range(self._runs)), strict=True)
        entry = choose(entries, i // format.entry_size)
        delta_sign = choose(delta_signs, i // format.entry_size) if format.delta else 0
        per_step = 32 // self.sign_lane
        sign = words[0] >> i % per_step * self.sign_lane + i // per_step & 1
        j = i % format.entry_size
        return format.level(entry, j, sign << j, delta_sign)

    def _field(self, words: Sequence[Int], n: int) -> tuple[Int, Int]:
        """The entry of run `n`, and the sign of its delta."""
        start = self._first_bit + n * self._field_bits
        bits = self._format.bits
        return _bit_field(words, start, bits), _bit_field(words, start + bits, 1) if self._format.delta else 0

    def _signs(self, words: Sequence[Int], step: int, at: int = 0) -> Int:
        """The signs of a step, each at this bit of its lane."""
        return unpack_step(lambda n, low: words[0], 1, step, self.sign_lane, at)


class _PermutedDigits(_CodebookCoding):
    """An entry is a word of eight digits. With a sign as its third bit, each digit picks its level in a permute."""

    sign_lane = 4

    def __init__(self, format: CodebookFormat) -> None:
        super().__init__(format)
        self.codebook = format.digit_words or ()

    def levels(self, words: Sequence[Int], look_up: WordReader) -> list[Int]:
        format = self._format
        values = [*format.distinct_values, 0, 0, 0][:4]
        (plain,) = as_words([value + format.delta for value in values])
        (flipped,) = as_words([-value if format.has_signs else value - format.delta for value in values])
        levels = []
        for n in range(self._runs):
            entry, delta_sign = self._field(words, n)
            flips = self._signs(words, n, at=2) if format.has_signs else delta_sign * 0x44444444
            levels += permute_eight(plain, flipped, look_up(entry) | flips)
        return levels


class _ArithmeticCoding(_CodebookCoding):
    """A coding that applies signs and deltas by arithmetic on four bytes at a time."""

    def __init__(self, format: CodebookFormat) -> None:
        super().__init__(format)
        self._bias = 128 + format.delta if format.delta else 0
        """It is added to every value while the delta is applied, so that no byte borrows from the next."""

    @abstractmethod
    def _values(self, entry: Int, look_up: WordReader) -> list[Int]:
        """The values of an entry with the bias added, four bytes to a word."""

    def levels(self, words: Sequence[Int], look_up: WordReader) -> list[Int]:
        levels: list[Int] = []
        for n in range(self._runs):
            entry, delta_sign = self._field(words, n)
            for values in self._values(entry, look_up):
                if self._format.has_signs:
                    values = self._negate(values, self._signs(words, len(levels)))
                elif self._format.delta:
                    values += delta_sign * (-2 * self._format.delta * EACH_BYTE % 2**32)
                levels.append(values ^ TOP_BITS if self._bias else values)
        return levels

    def _negate(self, magnitudes: Int, signs: Int) -> Int:
        if self._format.distinct_values[0] > 0:
            return (magnitudes ^ signs * 255) + signs
        # Negating a zero would carry into the next byte, so the top bit is flipped afterwards.
        return (magnitudes ^ signs * 127) + signs ^ signs << 7


class _Bytes(_ArithmeticCoding):
    """An entry is a word for each four values."""

    def __init__(self, format: CodebookFormat) -> None:
        super().__init__(format)
        self.codebook = as_words(format.entries.astype(int) + self._bias)

    def _values(self, entry: Int, look_up: WordReader) -> list[Int]:
        count = self._format.entry_size // 4
        return [look_up(entry * count + n) for n in range(count)]


class _EvenDigits(_ArithmeticCoding):
    """Eight values that are evenly spaced take one word: the first four digits in its low nibbles, the rest above."""

    def __init__(self, format: CodebookFormat) -> None:
        super().__init__(format)
        self.codebook = as_words(format.digits[:, :4] | format.digits[:, 4:] << 4)
        if format.distinct_values[0] < 0:
            self._bias = 128 + format.delta

    def _values(self, entry: Int, look_up: WordReader) -> list[Int]:
        first, second, *_ = self._format.distinct_values
        digits = look_up(entry)
        return [(digits >> at & 0x0F0F0F0F) * (second - first) + (first + self._bias) * EACH_BYTE for at in (0, 4)]


def _bit_field(words: Sequence[Int], start: int, bits: int) -> Int:
    """So many bits of a string of words."""
    word, bit = divmod(start, 32)
    low_bits = min(bits, 32 - bit)
    field = words[word] >> bit & (1 << low_bits) - 1
    if low_bits < bits:
        field |= (words[word + 1] & (1 << bits - low_bits) - 1) << low_bits
    return field
