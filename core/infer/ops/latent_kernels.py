"""The portable kernels of `LatentAttend`: one stores and prepares, one attends, and one joins the context's splits.

A page is [token][dimension]. A workgroup attends for several heads of one row, which share each read of the cache. Page
n of the context belongs to split n % splits, and each split has a workgroup of its own.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from infer.kernels import Launch, Operand, Site
from infer.lang import (
    Array,
    Element,
    Float,
    Int,
    Schedule,
    bits_of,
    exp,
    float_from_bits,
    float_from_half,
    fma,
    maximum,
    minimum,
    pack_halves,
    where,
)
from infer.ops.attention import NO_SCORE, saturate_half
from infer.ops.base import RowKernel
from infer.ops.kv_quantization import encode_word, fetch_values, hadamard_in_place
from infer.ops.norm import inverse_rms
from infer.tensor import PAGE, KvQuantization, Scratch

if TYPE_CHECKING:
    from infer.ops.latent_attention import LatentAttend

_MAX_HEADS = 8
"""Heads in a workgroup. With a latent of 512, an invocation then has 64 sums in its registers."""
_WORKGROUPS = 1024
"""How many workgroups are taken to fill a GPU."""
_MAX_SPLITS = 128
_STATISTICS = 2
"""A partial result is a head's weighted sum of latents, and then the largest score and the sum of the weights."""


def latent_launches(site: Site[LatentAttend], schedule: Schedule) -> list[Launch]:
    op = site.op
    head_blocks = math.ceil(op.heads / _MAX_HEADS)
    # The number of splits decides the order of the sums, so it follows the bucket only where that order may vary.
    has_fixed_order = site.settings.deterministic or schedule.workgroup == 1
    splits = 1 if has_fixed_order else min(max(_WORKGROUPS // (site.max_rows * head_blocks), 1), _MAX_SPLITS)
    workgroup = min(schedule.workgroup, max(PAGE, schedule.subgroup))  # An invocation for each token of a page.
    kernels = _Kernels(site, replace(schedule, workgroup=workgroup), head_blocks, splits)
    return [kernels.store(), kernels.attend(), kernels.join()]


class _LatentPages:
    """Traces the cache, as words. It is read `count` values at a time."""

    def __init__(self, k: RowKernel, site: Site[LatentAttend], *, writable: bool) -> None:
        spec = site.inputs.cache.spec
        self._k = k
        self._element = spec.element
        self._token_words = spec.token.itemsize // 4
        self._words = k.buffer(site.inputs.cache, Element.I32, PAGE * self._token_words, writable=writable)
        self.count = 1 if site.op.unit % 8 else 8

    def read(self, page: Int, slot: Int, i: Int) -> list[Float]:
        start = slot * self._token_words
        if isinstance(self._element, KvQuantization):
            return fetch_values(self._element, lambda word: self._words[page, start + word], i, self.count)()
        if self._element is Element.F32:
            return [float_from_bits(word) for word in _load(self._words, page, start + i, self.count)]
        if self.count == 1:
            return [float_from_half(self._words[page, start + i // 2] >> i % 2 * 16 & 0xFFFF)]
        words = self._words.load4(page, start + i // 2)
        return [float_from_half(word >> shift & 0xFFFF) for word in words for shift in (0, 16)]

    def write(self, page: Int, slot: Int, token: Array) -> None:
        """Round and store a token that lies in workgroup memory."""
        codes = self._element
        for at in self._k.spread(self._token_words):
            if isinstance(codes, KvQuantization):
                word = encode_word(self._k, codes, token, at // codes.run_words * codes.run, at % codes.run_words)
            elif codes is Element.F16:
                word = pack_halves(saturate_half(token[2 * at]), saturate_half(token[2 * at + 1]))
            else:
                word = bits_of(token[at])
            self._words[page, slot * self._token_words + at] = word


def _load(array: Array, row: Int, column: Int, count: int) -> list[Float]:
    """One element, or eight in two loads."""
    if count == 1:
        return [array[row, column]]
    return [*array.load4(row, column), *array.load4(row, column + 4)]


class _OnlineSoftmax:
    """Traces the running sums of some heads. An invocation scores one token, and then sums a few dimensions of all."""

    def __init__(self, k: RowKernel, op: LatentAttend, cache: _LatentPages, heads: Sequence[Int]) -> None:
        self._k = k
        self._op = op
        self._cache = cache
        self._heads = heads
        self._turns = math.ceil(op.rank / (k.workgroup * cache.count))
        self._weights = k.shared(len(heads) * PAGE)
        self.row_maxima = [k.variable(NO_SCORE) for _ in heads]
        self.row_sums = [k.variable(0.0) for _ in heads]
        """Each invocation has the sum of its own tokens' weights."""
        self.sums = k.private(self._turns * len(heads) * cache.count)
        for _, places in self.own_dimensions():
            for at in itertools.chain(*places):
                self.sums[at] = 0.0

    def own_dimensions(self) -> Iterator[tuple[Int, list[list[Int]]]]:
        """A loop over the invocation's runs of dimensions: the first of each, and every head's places in `sums`."""
        k = self._k
        count = self._cache.count
        block = len(self._heads)
        turns: Iterable[Int] = k.loop(0, self._turns) if self._turns > 1 else [0]
        for turn in turns:
            i = (turn * k.workgroup + k.local) * count
            with k.when(i < self._op.rank):
                yield i, [[(turn * block + n) * count + j for j in range(count)] for n in range(block)]

    def score(self, queries: Array, row: Int, page: Int, tokens: Int) -> Sequence[Float]:
        """Score a page's first tokens, and give each head's largest score so far."""
        k = self._k
        key_dim = self._op.key_dim
        count = self._cache.count
        maxima = [k.variable(each.value) for each in self.row_maxima]
        for slot in k.spread(tokens):
            scores = [k.variable(0.0) for _ in self._heads]
            for i in k.loop(0, key_dim, count):
                key = self._cache.read(page, slot, i)
                for score, head in zip(scores, self._heads, strict=True):
                    for a, b in zip(_load(queries, row, head * key_dim + i, count), key, strict=True):
                        score.value = fma(a, b, score.value)
            for n, score in enumerate(scores):
                self._weights[n * PAGE + slot] = score.value
                maxima[n].value = maximum(maxima[n].value, score.value)
        return k.reduce_each("max", [each.value for each in maxima])

    def weigh(self, maxima: Sequence[Float], tokens: Int) -> list[Float]:
        """Turn the scores into weights, and give the factors that rescale the earlier pages' sums."""
        rescales = [exp(maximum(old.value - new, -128.0)) for old, new in zip(self.row_maxima, maxima, strict=True)]
        for n, rescale in enumerate(rescales):
            self.row_maxima[n].value = maxima[n]
            self.row_sums[n].value *= rescale
        for slot in self._k.spread(tokens):
            for n, row_max in enumerate(maxima):
                weight = exp(self._weights[n * PAGE + slot] - row_max)
                self._weights[n * PAGE + slot] = weight
                self.row_sums[n].value += weight
        self._k.barrier()
        return rescales

    def mix(self, page: Int, tokens: Int, rescales: Sequence[Float]) -> None:
        """Add the page's weighted latents to the sums."""
        for i, places in self.own_dimensions():
            for of_head, rescale in zip(places, rescales, strict=True):
                for at in of_head:
                    self.sums[at] *= rescale
            for slot in self._k.loop(0, tokens):
                latent = self._cache.read(page, slot, i)
                for n, of_head in enumerate(places):
                    weight = self._weights[n * PAGE + slot]
                    for at, value in zip(of_head, latent, strict=True):
                        self.sums[at] = fma(weight, value, self.sums[at])
        self._k.barrier()


@dataclass(frozen=True)
class _Kernels:
    """Traces the three launches of a site. Each row's heads lie in `head_blocks` workgroups for each split."""

    site: Site[LatentAttend]
    schedule: Schedule
    head_blocks: int
    splits: int

    @property
    def _queries(self) -> Operand[Scratch]:
        return Operand("queries", Scratch(4 * self.site.op.heads * self.site.op.key_dim))

    @property
    def _partials(self) -> Operand[Scratch]:
        return Operand("partials", Scratch(4 * self.site.op.heads * self.splits * (self.site.op.rank + _STATISTICS)))

    def _partial_at(self, head: Int, split: Int) -> Int:
        return (head * self.splits + split) * (self.site.op.rank + _STATISTICS)

    def _transform(self, k: RowKernel, values: Array, length: int) -> None:
        """The Hadamard transform that a quantised cache asks for, or else just a barrier."""
        codes = self.site.inputs.cache.spec.element
        if isinstance(codes, KvQuantization):
            hadamard_in_place(k, codes, values, length)
        else:
            k.barrier()

    def store(self) -> Launch:
        """A workgroup prepares each head's query, and one more appends the token to the cache."""
        op = self.site.op
        inputs = self.site.inputs
        k = RowKernel("latent_store", self.schedule)
        absorbed, q, kv = map(k.floats, (inputs.absorbed, inputs.q, inputs.kv))
        angles = k.floats(inputs.angles)
        latent_norm = k.floats(inputs.latent_norm)
        cache = _LatentPages(k, self.site, writable=True)
        queries = k.floats(self._queries, writable=True)
        codes = inputs.cache.spec.element
        key_factor = 1 / codes.hadamard if isinstance(codes, KvQuantization) else 1.0
        prepared = k.shared(op.key_dim)
        with k.row() as row:
            is_query = k.group_x < op.heads
            head = minimum(k.group_x, op.heads - 1)
            factor = where(is_query, op.scale, key_factor)
            rotary_start = (head + 1) * (inputs.q.spec.width // op.heads) - op.rope_dim

            def rotary(i: Int) -> Float:
                return where(is_query, q[row, rotary_start + i], kv[row, op.rank + i])

            (inverse,) = inverse_rms(k, [lambda i: kv[row, i]], op.rank, op.eps)
            for i in k.spread(op.rank):
                latent = kv[row, i] * inverse * latent_norm[i]
                prepared[i] = where(is_query, absorbed[row, head * op.rank + i], latent) * factor
            for i in k.spread(op.rope_dim):
                prepared[op.rank + i] = (
                    op.rotate.rotated(rotary, lambda j: angles[row, j], op.rope_dim // 2, i) * factor
                )
            self._transform(k, prepared, op.key_dim)
            with k.when(is_query):
                for i in k.spread(op.key_dim):
                    queries[row, head * op.key_dim + i] = prepared[i]
            with k.when(k.group_x == op.heads):
                position = k.step.position(row)
                cache.write(k.step.page(row, op.kind, position), position % PAGE, prepared)
        return k.launch(op.heads + 1)

    def attend(self) -> Launch:
        """A workgroup takes one split of a row's context, a page at a time, for one block of heads."""
        op = self.site.op
        k = RowKernel("latent_attention", self.schedule)
        queries = k.floats(self._queries)
        cache = _LatentPages(k, self.site, writable=False)
        partials = k.floats(self._partials, writable=True)
        block = math.ceil(op.heads / self.head_blocks)
        split = k.group_x // self.head_blocks
        first_head = k.group_x % self.head_blocks * block
        with k.row() as row, k.when(split <= k.step.position(row) // PAGE):
            length = k.step.position(row) + 1
            heads = [minimum(first_head + n, op.heads - 1) for n in range(block)]
            softmax = _OnlineSoftmax(k, op, cache, heads)
            for start in k.loop(split * PAGE, length, self.splits * PAGE):
                page = k.step.page(row, op.kind, start)
                tokens = minimum(length - start, PAGE)
                maxima = softmax.score(queries, row, page, tokens)
                rescales = softmax.weigh(maxima, tokens)
                softmax.mix(page, tokens, rescales)
            row_sums = k.reduce_each("add", [each.value for each in softmax.row_sums])
            for n, head in enumerate(heads):
                partial = self._partial_at(head, split)
                with k.when(first_head + n < op.heads):
                    for i, places in softmax.own_dimensions():
                        for j, at in enumerate(places[n]):
                            partials[row, partial + i + j] = softmax.sums[at]
                    with k.when(k.local == 0):
                        partials[row, partial + op.rank] = softmax.row_maxima[n].value
                        partials[row, partial + op.rank + 1] = row_sums[n]
        return k.launch(self.head_blocks * self.splits)

    def join(self) -> Launch:
        """A workgroup merges the splits of one head."""
        op = self.site.op
        k = RowKernel("latent_join", self.schedule)
        partials = k.floats(self._partials)
        out = k.floats(self.site.outputs.out, writable=True)
        factors = k.shared(self.splits)
        result = k.shared(op.rank)
        with k.row() as row:
            used = minimum(k.step.position(row) // PAGE + 1, self.splits)

            def partial(split: Int, i: Int) -> Float:
                return partials[row, self._partial_at(k.group_x, split) + i]

            row_max = k.max_over(used, lambda split: partial(split, op.rank), NO_SCORE)
            for split in k.spread(used):
                factors[split] = exp(maximum(partial(split, op.rank) - row_max, -128.0))
            k.barrier()
            row_sum = k.sum_over(used, lambda split: factors[split] * partial(split, op.rank + 1))
            for i in k.spread(op.rank):
                total = k.variable(0.0)
                for split in k.loop(0, used):
                    total.value += factors[split] * partial(split, i)
                result[i] = total.value / row_sum
            self._transform(k, result, op.rank)
            for i in k.spread(op.rank):
                out[row, k.group_x * op.rank + i] = result[i]
        return k.launch(op.heads)
