"""Packs a chunk's codes so that they unpack into bytes with few instructions, whatever their width.

Byte j of every word belongs to weight j of the eight steps. Each word holds as many whole steps as fit, the first of
them where it is wanted, so that it needs only a mask. The other steps are cut up to fill the bits that are left.
Six-bit codes then take 18 instructions a chunk, where planes of four and two bits take 30.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from infer.lang import Int, where
from infer.packing import STEPS

EACH_BYTE = 0x01010101


@dataclass(frozen=True)
class _Piece:
    """The `width` bits of a step's codes from bit `low`, which lie from bit `stored_at` of each byte of a word."""

    word: int
    stored_at: int
    width: int
    low: int


class ByteLanes:
    """Codes of so many bits, in as many words. They are unpacked into the top bits of bytes, or into the lowest."""

    def __init__(self, bits: int, *, at_top: bool) -> None:
        self._bits = bits
        self._at = 8 - bits if at_top else 0
        per_word, spare = divmod(8, bits)
        places = [self._at - n * bits if at_top else n * bits for n in range(per_word)]
        self._steps = [[_Piece(word, place, bits, 0)] for word in range(bits) for place in places]
        first_spare = 0 if at_top else 8 - spare
        left = [(word, first_spare + bit) for word in range(bits) for bit in range(spare)]
        self._steps += [list(_pieces(left[first : first + bits])) for first in range(0, len(left), bits)]

    def pack(self, codes: Sequence[Int]) -> list[Int]:
        words: list[Int] = [0] * self._bits
        for step, pieces in enumerate(self._steps):
            four = sum(codes[4 * step + j] << 8 * j for j in range(4))
            for piece in pieces:
                words[piece.word] |= _move(four, piece.low, piece.stored_at, piece.width)
        return words

    def unpack(self, words: Sequence[Int]) -> list[Int]:
        """A word for each step, with a code in each byte."""
        steps: list[Int] = [0] * STEPS
        for step, pieces in enumerate(self._steps):
            for piece in pieces:
                steps[step] |= _move(words[piece.word], piece.stored_at, self._at + piece.low, piece.width)
        return steps

    def code(self, word: Callable[[Int], Int], i: Int) -> Int:
        """The code of weight `i`. `word` reads one of the chunk's words, whose number is traced if steps are whole."""
        per_word, spare = divmod(8, self._bits)
        step = i // 4
        if spare:
            four = choose(self.unpack([word(n) for n in range(self._bits)]), step)
            place = self._at
        else:
            four = word(step // per_word)
            place = self._at + step % per_word * (-self._bits if self._at else self._bits)
        return four >> i % 4 * 8 + place & (1 << self._bits) - 1


def choose(values: Sequence[Int], index: Int) -> Int:
    """`values[index]`, where both may be traced."""
    chosen = values[0]
    for n, value in enumerate(values[1:], 1):
        chosen = where(index == n, value, chosen)
    return chosen


def _pieces(places: Sequence[tuple[int, int]]) -> Iterator[_Piece]:
    """The pieces of a step whose bits, from the lowest up, lie at these (word, bit)."""
    low = 0
    for word, group in itertools.groupby(places, key=lambda place: place[0]):
        bits = [bit for _, bit in group]
        yield _Piece(word, bits[0], len(bits), low)
        low += len(bits)


def _move(word: Int, source: int, target: int, width: int) -> Int:
    """So many bits of each byte, moved from one place in it to another, with zeros around them."""
    if width == 8:
        return word
    moved = word >> source - target if source > target else word << target - source
    return moved & ((1 << width) - 1 << target) * EACH_BYTE
