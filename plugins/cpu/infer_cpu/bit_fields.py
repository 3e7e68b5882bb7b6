"""Finds where the bits of a format's codes lie in its block, and takes four codes at a time out of whole words."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from infer.formats import Block, BlockFormat
from infer.lang import Int

Swaps = tuple[tuple[int, int], ...]
"""A shuffle of a word's bits. Each pair names two of the five bits of their positions, which change places."""

_SHUFFLES: list[Swaps] = [
    swaps for count in range(3) for swaps in itertools.product(itertools.combinations(range(5), 2), repeat=count)
]
_SWAP_COST = 2
"""The cost of a swap, where a shift with its mask costs 1."""


@dataclass(frozen=True)
class BitFields:
    """The place in a block of every bit of every code, for a format whose codes are plain bit fields."""

    places: NDArray[np.intp]
    """[weight, bit of its code]: the bit of the block that it is."""
    inverted: NDArray[np.intp]
    """[weight]: the bits of its code that are stored inverted."""

    @classmethod
    def of(cls, format: BlockFormat) -> BitFields | None:
        """Find the places by flipping one bit of a block at a time. None if they do not explain other blocks' codes."""

        def bits_of_codes(blocks: NDArray[np.uint8]) -> NDArray[np.uint8]:
            codes = np.empty((len(blocks), format.weights, 1), np.uint8)
            codes[..., 0] = format.code(Block.of(blocks), np.arange(format.weights, dtype=np.int32))
            return np.unpackbits(codes, axis=2, count=format.bits, bitorder="little")

        (inverted,) = bits_of_codes(np.zeros((1, format.nbytes), np.uint8))
        flips = np.kron(np.eye(format.nbytes, dtype=np.uint8), 1 << np.arange(8, dtype=np.uint8)[:, None])
        places = (bits_of_codes(flips.astype(np.uint8)) ^ inverted).argmax(axis=0)
        samples = np.random.default_rng(0).integers(0, 256, (2048, format.nbytes), np.uint8)
        samples[:256] = np.arange(256)[:, None]
        expected = np.unpackbits(samples, axis=1, bitorder="little")[:, places] ^ inverted
        if not np.array_equal(bits_of_codes(samples), expected):
            return None
        return cls(places, inverted @ (1 << np.arange(format.bits)))

    @property
    def first_byte(self) -> int:
        return int(self.places[0, 0]) // 8

    def steps(self, word_at: Callable[[int], Int], spacing: int) -> Callable[[int], Int]:
        """Gives step n: the codes of weights 4n to 4n + 3, a byte each, and shifted up by `spacing`.

        `word_at(byte)` reads a word. They are read in line with the first code.
        """
        wanted: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
        for (weight, bit), place in np.ndenumerate(self.places):
            word, source = divmod(int(place) - 8 * self.first_byte, 32)
            wanted[word].append((weight // 4, source, weight % 4 * 8 + bit + spacing))
        terms: dict[int, dict[tuple[int, Swaps, int], int]] = defaultdict(lambda: defaultdict(int))
        for word, moves in wanted.items():
            swaps = _best_shuffle(tuple((step - moves[0][0], source, target) for step, source, target in moves))
            for step, source, target in moves:
                terms[step][self.first_byte + 4 * word, swaps, target - _moved(source, swaps)] |= 1 << target

        def read_step(n: int) -> Int:
            fields = ((_shuffled(word_at(at), swaps), shift, mask) for (at, swaps, shift), mask in terms[n].items())
            return joined(fields) ^ sum(int(self.inverted[4 * n + i]) << 8 * i + spacing for i in range(4))

        return read_step


def joined(fields: Iterable[tuple[Int, int, int]]) -> Int:
    """A word from parts of others. Each is shifted up, or down if the shift is negative, and then masked."""
    result: Int = 0
    for word, shift, mask in fields:
        result |= (word << shift if shift >= 0 else word >> -shift) & mask
    return result


@functools.cache
def _best_shuffle(moves: Sequence[tuple[int, int, int]]) -> Swaps:
    """The cheapest shuffle for a word whose bits move as (step, from, to).

    Fields that lie end to end need one to spread them over the four bytes. Then a step gets them with a single shift.
    """

    def cost(swaps: Swaps) -> int:
        return _SWAP_COST * len(swaps) + len({(step, to - _moved(at, swaps)) for step, at, to in moves})

    return min(_SHUFFLES, key=cost)


def _moved(position: int, swaps: Swaps) -> int:
    for low, high in swaps:
        if (position >> low ^ position >> high) & 1:
            position ^= 1 << low | 1 << high
    return position


def _shuffled(word: Int, swaps: Swaps) -> Int:
    for low, high in swaps:
        distance = 2**high - 2**low
        rising = sum(1 << n for n in range(32) if _moved(n, ((low, high),)) > n)
        unlike = (word ^ word >> distance) & rising
        word = word ^ unlike ^ unlike << distance
    return word
