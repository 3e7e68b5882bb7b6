"""The quantised KV cache: its rounding, on NumPy arrays and in kernels.

A run of a head is a float32 scale and a signed code for each value. The value that is largest in size gets the lowest
code, exactly, and the others get the nearest one. A NaN or an infinity becomes the scale, and so spoils its whole run.

A few channels of the keys are far larger than the rest, and would leave those next to no codes. So keys go through a
Hadamard transform first, which spreads each channel over its run. Queries go through it too, so scores are unchanged.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from infer.kernels import Site
from infer.lang import (
    Array,
    Element,
    Float,
    Int,
    Kernel,
    bits_of,
    float_from_bits,
    maximum,
    minimum,
    round_to_int,
    to_float,
    where,
)
from infer.ops.base import Floats, RowKernel
from infer.tensor import PAGE, KvQuantization

if TYPE_CHECKING:
    from infer.ops.attention import Attend

Head: TypeAlias = Callable[[Int], Float]
"""Traces the reading of one dimension."""
_LARGEST_HALF = 65504.0


def _rank(x: Float) -> Int:
    """An integer that orders floats by size, with a NaN above all. Its last bit is the sign."""
    return bits_of(x) & 0x7FFFFFFE | bits_of(x) >> 31 & 1


def _scale(codes: KvQuantization, max_rank: Int) -> Float:
    return float_from_bits(max_rank & 0x7FFFFFFE | max_rank << 31) * (1 / codes.lowest)


def _field(codes: KvQuantization, x: Float, scale: Float, place: Int) -> Int:
    """The code of x, at its place in a word. If the scale is zero or not finite, any code will do."""
    code = minimum(maximum(round_to_int(x / scale), codes.lowest), -1 - codes.lowest)
    return (code & 2**codes.bits - 1) << codes.bits * place


def _value(codes: KvQuantization, word: Int, scale: Float, place: Int) -> Float:
    return to_float(word << 32 - codes.bits * (place + 1) >> 32 - codes.bits) * scale


def encode(codes: KvQuantization, x: Floats) -> Floats:
    """Quantise [rows, width] to [rows, runs] of `codes.dtype`."""
    runs = x.reshape(len(x), -1, codes.run)
    scales = _scale(codes, _rank(runs).max(axis=-1, keepdims=True))
    with np.errstate(all="ignore"):
        fields = _field(codes, runs, scales, np.arange(codes.run, dtype=np.int32) % codes.per_word)
    records = np.empty(runs.shape[:2], codes.dtype)
    records["scale"] = scales[..., 0]
    records[codes.name] = np.bitwise_or.reduceat(fields, range(0, codes.run, codes.per_word), axis=-1)
    return records


def decode(codes: KvQuantization, records: Floats) -> Floats:
    words, places = np.divmod(np.arange(codes.run, dtype=np.int32), codes.per_word)
    runs: Floats = _value(codes, records[codes.name][..., words], records["scale"][..., None], places)
    return runs.reshape(len(records), -1)


def hadamard(x: Floats, size: int) -> Floats:
    """The Hadamard transform of each `size` values. It is not normalised: dot products grow by `size`."""
    for stage in range(size.bit_length() - 1):
        a, b = np.split(x.reshape(len(x), -1, 2 << stage), 2, axis=-1)
        x = np.concatenate([a + b, a - b], axis=-1).reshape(x.shape)
    return x


def hadamard_in_place(k: Kernel, codes: KvQuantization, heads: Array, length: int) -> None:
    """Trace `hadamard` on workgroup memory, with a barrier on either side."""
    k.barrier()
    for stage in k.loop(0, codes.hadamard.bit_length() - 1):
        for pair in k.spread(length // 2):
            first = pair + (pair >> stage << stage)
            second = first + (1 << stage)
            a, b = heads[first], heads[second]
            heads[first], heads[second] = a + b, a - b
        k.barrier()


def encode_word(k: Kernel, codes: KvQuantization, values: Array, start: Int, index: Int) -> Int:
    """Trace word `index` of the run at `start`. Word 0 is the scale."""
    max_rank = k.variable(0)
    for i in k.loop(start, start + codes.run):
        max_rank.value = maximum(max_rank.value, _rank(values[i]))
    scale = _scale(codes, max_rank.value)
    word = k.variable(bits_of(scale))
    with k.when(index > 0):
        first = (index - 1) * codes.per_word
        word.value = 0
        for place in k.loop(0, minimum(codes.run - first, codes.per_word)):
            word.value |= _field(codes, values[start + first + place], scale, place)
    return word.value


def fetch_values(
    codes: KvQuantization, load: Callable[[Int], Int], i: Int, count: int, *, as_halves: bool = False
) -> Callable[[], list[Float]]:
    """Trace the loads of one value or of eight, from value `i` on, and give the function that decodes them."""
    start = i // codes.run * codes.run_words
    within = i % codes.run
    scale = float_from_bits(load(start))
    words = [load(start + 1 + within // codes.per_word + n) for n in range(-(-count // codes.per_word))]
    places = [within % codes.per_word] if count == 1 else range(codes.per_word)

    def decoded() -> list[Float]:
        limit = _LARGEST_HALF / -codes.lowest
        used = where(scale > limit, limit, where(scale < -limit, -limit, scale)) if as_halves else scale
        return [_value(codes, word, used, place) for word in words for place in places]

    return decoded


class QuantizedPages:
    """Traces a layer's quantised pages, which it reads `count` values at a time: one, or eight.

    A page of keys is [KV head][word][token], so that neighbouring tokens' loads coalesce, and a page of values is
    [KV head][token][word]. Every invocation of the workgroup must come to `store` and `query`.
    With `as_halves`, a run that passes the range of an f16 is scaled down to fit it.
    """

    def __init__(
        self, k: RowKernel, site: Site[Attend], count: int, *, writable: bool, as_halves: bool = False
    ) -> None:
        self._k = k
        self._as_halves = as_halves
        self._kind = site.op.kind
        self._count = count
        self._codes: KvQuantization = site.inputs.key_cache.spec.element
        page_words = site.inputs.key_cache.spec.page_bytes // 4
        self._keys = k.buffer(site.inputs.key_cache, Element.I32, page_words, writable=writable)
        self._values = k.buffer(site.inputs.value_cache, Element.I32, page_words, writable=writable)

    def key(self, page: Int, head: Int, slot: Int, i: Int) -> list[Float]:
        return self.fetch_key(page, head, slot, i)()

    def value(self, page: Int, head: Int, slot: Int, i: Int) -> list[Float]:
        return self.fetch_value(page, head, slot, i)()

    def fetch_key(self, page: Int, head: Int, slot: Int, i: Int) -> Callable[[], list[Float]]:
        """Trace the loads alone, and give the function that decodes them."""
        return self._fetch(lambda word: self._keys[page, self._key_at(head, slot, word)], i)

    def fetch_value(self, page: Int, head: Int, slot: Int, i: Int) -> Callable[[], list[Float]]:
        return self._fetch(lambda word: self._values[page, self._value_at(head, slot, word)], i)

    def store(self, row: Int, head: Int, key: Head, value: Head) -> None:
        k = self._k
        codes = self._codes
        position = k.step.position(row)
        page = k.step.page(row, self._kind, position)
        slot = position % PAGE
        both = k.shared(2 * codes.head_dim)
        for i in k.spread(codes.head_dim):
            both[i], both[codes.head_dim + i] = key(i) * (1 / codes.hadamard), value(i)
        hadamard_in_place(k, codes, both, codes.head_dim)
        for at in k.spread(2 * codes.head_words):
            word = encode_word(k, codes, both, at // codes.run_words * codes.run, at % codes.run_words)
            with k.when(at < codes.head_words):
                self._keys[page, self._key_at(head, slot, at)] = word
            with k.when(at >= codes.head_words):
                self._values[page, self._value_at(head, slot, at - codes.head_words)] = word

    def query(self, original: Head) -> Head:
        """The query after the same Hadamard transform as the keys."""
        head = self._k.shared(self._codes.head_dim)
        for i in self._k.spread(self._codes.head_dim):
            head[i] = original(i)
        hadamard_in_place(self._k, self._codes, head, self._codes.head_dim)
        return head.__getitem__

    def _fetch(self, load: Callable[[Int], Int], i: Int) -> Callable[[], list[Float]]:
        return fetch_values(self._codes, load, i, self._count, as_halves=self._as_halves)

    def _key_at(self, head: Int, slot: Int, word: Int) -> Int:
        return (head * self._codes.head_words + word) * PAGE + slot

    def _value_at(self, head: Int, slot: Int, word: Int) -> Int:
        return (head * PAGE + slot) * self._codes.head_words + word
