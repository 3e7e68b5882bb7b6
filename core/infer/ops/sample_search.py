"""Bisects a row of tokens that lies in sorted slices, for the token at which a count or a sum of weights is reached."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from infer.lang import Array, Element, Float, Int, Kernel, bits_of, maximum, minimum, to_float, where

_KEY_BITS = 32


def rank_key(score: Float) -> Int:
    """An integer that rises as the score falls. Both zeros have the same."""
    bits = bits_of(score)
    return where(bits < 0, bits & 0x7FFFFFFF, -bits)


class SliceWindows:
    """For each slice, the places from `low` up to `high` in which the token that is searched for may lie.

    One workgroup searches a row. Each invocation keeps the windows of a few slices in its registers. A search that
    `counts` measures tokens by their number, and any other by their weight.
    """

    def __init__(self, k: Kernel, keys: Array, running_sums: Array, slices: int, size: int) -> None:
        """Both arrays have a value for each place. A slice's `keys` rise, and its `running_sums` are of its weights."""
        self._k = k
        self._keys = keys
        self._running_sums = running_sums
        self._slices = slices
        self._size = size
        self._per_invocation = -(-slices // k.workgroup)
        self._low, self._high, self._split = (k.private(self._per_invocation, Element.I32) for _ in range(3))

    def start(self, length: Callable[[Int], Int]) -> None:
        """`length` gives the number of tokens that count in a slice."""
        for n, index in self._own_slices():
            exists = self._k.local + n * self._k.workgroup < self._slices
            self._high[n] = where(exists, length(index), 0)

    def reopen(self, max_length: Callable[[Int], Int], counts: Any) -> Float:
        """Begins a search among the tokens up to the one that the last search found. Returns their measure."""
        whole = self._k.variable(0.0)
        for n, index in self._own_slices():
            self._low[n] = 0
            self._high[n] = minimum(self._high[n], max_length(index))
            whole.value += self._measure(index, self._high[n], counts)
        return self._k.reduce("add", whole.value)

    def narrow(self, target: Float, counts: Any, is_ranked: Any, is_wanted: Any) -> None:
        """Leaves one token in the windows: the first at which the measure of the whole row reaches `target`.

        Its key is found bit by bit if the row `is_ranked`, and then its place among the tokens with that key. The
        measure up to `low` stays below the target, and that up to `high` does not, so rounding cannot lose the token.
        """
        k = self._k
        rounds = _KEY_BITS + (self._slices * self._size - 1).bit_length()
        lowest = k.variable(-(2**31))
        for number in k.loop(where(is_ranked, 0, _KEY_BITS), where(is_wanted, rounds, 0)):
            by_key = number < _KEY_BITS
            base = where(number == _KEY_BITS, 0, lowest.value)
            pivot = base + (1 << where(by_key, _KEY_BITS, rounds) - 1 - number)
            below = k.variable(0.0)
            for n, index in self._own_slices():
                self._split[n] = self._first_not_below(n, index, pivot, by_key)
                below.value += self._measure(index, self._split[n], counts)
            is_reached = k.reduce("add", below.value) >= target
            for n, _ in self._own_slices():
                self._low[n] = where(is_reached, self._low[n], self._split[n])
                self._high[n] = where(is_reached, self._split[n], self._high[n])
            lowest.value = where(is_reached, base, pivot)

    @contextmanager
    def found(self) -> Iterator[Int]:
        """Inside is only the invocation that has the token. It is given the token's place in the row."""
        for n, index in self._own_slices():
            with self._k.when(self._low[n] < self._high[n]):
                yield index * self._size + self._low[n]

    def _own_slices(self) -> Iterator[tuple[Int, Int]]:
        """Each of an invocation's windows, with its slice. One past the last slice is empty, and reads the last."""
        k = self._k
        for n in k.loop(0, self._per_invocation, unroll=True):
            yield n, minimum(k.local + n * k.workgroup, self._slices - 1)

    def _measure(self, index: Int, length: Int, counts: Any) -> Float:
        weight = self._running_sums[self._k.group_y, index * self._size + maximum(length - 1, 0)]
        return where(counts | (length == 0), to_float(length), weight)

    def _first_not_below(self, n: Int, index: Int, pivot: Int, by_key: Any) -> Int:
        """The first place in a window whose key, or whose place in the whole row, is at least `pivot`."""
        k = self._k
        low = self._low[n]
        high = self._high[n]
        start = index * self._size
        found = k.variable(where(by_key, low, minimum(maximum(pivot - start, low), high)))
        bits = (bits_of(to_float(high - low)) >> 23) - 126  # The length's bits, from its exponent. Negative for 0.
        for halvings in k.loop(0, where(by_key, bits, 0)):
            probe = minimum(found.value + (1 << bits - 1 - halvings), high)
            found.value = where(self._keys[k.group_y, start + probe - 1] < pivot, probe, found.value)
        return found.value
