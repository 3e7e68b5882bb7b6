"""What is known of the memory that interpreted threads see: step tables, and the integers that they store."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from benchmarks.machine_code.alu import Words
from benchmarks.machine_code.card import IdleMemory
from benchmarks.machine_code.registers import UNKNOWN, Mask
from infer.errors import InferError

_BUFFER_BITS = 36
"""An address in global memory has a buffer's number above so many bits, and an offset in them."""


class WordArray:
    """An array of words, each of them unknown until a known one is stored there."""

    def __init__(self, nbytes: int, written: NDArray[np.uint8] | None = None) -> None:
        self.nbytes = nbytes
        # Each is kept one higher, so that the unknown ones are zeros, which take no memory until they are touched.
        self._words = None if written is None else written.view(np.uint32).astype(np.int64) + 1

    @property
    def has_known_words(self) -> bool:
        return self._words is not None

    def load(self, offsets: Words, mask: Mask) -> Words:
        assert self._words is not None
        return np.where(mask, self._words[np.where(mask, offsets // 4, 0)] - 1, UNKNOWN)

    def store(self, offsets: Words, values: Words, mask: Mask) -> None:
        if self._words is None and values is UNKNOWN:
            return
        if self._words is None:
            self._words = np.zeros(-(-self.nbytes // 4), np.int64)
        self._words[np.broadcast_to(offsets // 4, mask.shape)[mask]] = np.broadcast_to(values + 1, mask.shape)[mask]


class GlobalMemory:
    """A step's buffers. What one launch stores in them, a later one loads."""

    def __init__(self) -> None:
        self._numbers: dict[IdleMemory, int] = {}
        self._arrays: dict[int, WordArray] = {}

    def address_of(self, memory: IdleMemory) -> int:
        if memory not in self._numbers:
            self._numbers[memory] = len(self._numbers) + 1
            self._arrays[len(self._numbers)] = WordArray(memory.nbytes, memory.written)
        return self._numbers[memory] << _BUFFER_BITS

    def within(self, addresses: Words, memories: Sequence[IdleMemory]) -> Mask:
        """Which addresses lie in any of these buffers."""
        return np.isin(addresses >> _BUFFER_BITS, [self.address_of(each) >> _BUFFER_BITS for each in memories])

    def split(self, addresses: Words, mask: Mask) -> list[tuple[WordArray, Words, Mask]]:
        """Each buffer that the threads of the mask address, with their offsets in it, and those threads."""
        numbers = np.broadcast_to(addresses >> _BUFFER_BITS, mask.shape)
        offsets = addresses & (1 << _BUFFER_BITS) - 1
        parts = []
        left = mask & (numbers >= 0)
        while left.any():
            number = int(numbers[left.argmax()])
            threads = left & (numbers == number)
            array = self._arrays.get(number)
            if array is None or (threads & (offsets >= array.nbytes)).any():
                raise InferError("an address lies outside every buffer")
            parts.append((array, offsets, threads))
            left = left & ~threads
        return parts
