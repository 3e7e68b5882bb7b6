"""Looks 32 codes up in a small table with bitwise logic alone, for devices that have no byte permute.

Each bit of a level is a boolean function of its code's bits. With a word for each bit of 32 codes, one instruction
takes a step of that function for them all. The eight resulting words are then transposed into bytes. A table of 16
levels costs about 80 instructions where the device has a bitwise select, and reads no memory.
"""

from collections.abc import Sequence

from infer.lang import Int

_ALL = -1


def look_up_planes(table: Sequence[int], planes: Sequence[Int]) -> list[Int]:
    """Eight words of four levels. Bit `8 j + s` of plane b is bit b of the code whose level is byte j of word s."""
    return _transpose([_evaluate([level >> bit & 1 for level in table], planes) for bit in range(8)])


def _evaluate(truth_table: Sequence[int], planes: Sequence[Int]) -> Int:
    """A boolean function of the planes. Tracing shares the parts that several functions have in common."""
    if len(set(truth_table)) == 1:
        return _ALL * truth_table[0]
    *others, top = planes
    low = truth_table[: len(truth_table) // 2]
    high = truth_table[len(truth_table) // 2 :]
    if low == high:
        return _evaluate(low, others)
    if all(a != b for a, b in zip(low, high, strict=True)):
        return _evaluate(low, others) ^ top
    if not any(low):
        return _evaluate(high, others) & top
    if all(high):
        return _evaluate(low, others) | top
    return _select(top, _evaluate(high, others), _evaluate(low, others))


def _transpose(words: list[Int]) -> list[Int]:
    """In each byte of eight words, bit s of word n changes places with bit n of word s."""
    for distance, mask in ((4, 0x0F0F0F0F), (2, 0x33333333), (1, 0x55555555)):
        for n in (n for n in range(8) if not n & distance):
            first = words[n]
            second = words[n + distance]
            words[n] = _select(mask, first, second << distance)
            words[n + distance] = _select(mask, first >> distance, second)
    return words


def _select(mask: Int, ones: Int, zeros: Int) -> Int:
    """The bits of `ones` where the mask has ones, and those of `zeros` elsewhere."""
    return ones & mask | zeros & (mask ^ _ALL)
