"""Samples from a whole vocabulary in three launches, with no atomics and with every sum in a fixed order.

A row is cut into slices of 1,024 tokens. A token's score is its logit after bias, penalties and mask, and its weight is
exp((score − best score) / temperature).

1. A workgroup for each slice finds the slice's best token and the sum of its weights. Greedy needs no more.
2. A workgroup for each slice sorts it, and stores the running sum of its weights. A slice is passed over if the best
   tokens of the others already fill top-k or top-p, so with peaked logits few are sorted.
3. One workgroup bisects over all the sorted slices at once: for the end of top-k, the end of top-p, and the token that
   the random number falls on. Each round is a short binary search in each slice, so flat logits cost little more.

Whether a barrier is reached depends on the step table alone, which is the uniformity that WGSL asks for.
"""

from __future__ import annotations

from typing import Any

from infer.kernels import Launch, Operand, Site
from infer.lang import Array, Element, Float, Int, Schedule, bits_of, exp, maximum, minimum, to_float, where
from infer.ops.base import RowKernel
from infer.ops.sampling_table import FORBIDDEN, LARGEST_SCORE, LOWEST_EXPONENT, NOT_FINITE, SamplingRow
from infer.ops.top_k import first_equal, is_nan
from infer.tensor import Scratch

ALL_FORBIDDEN = -1
NAN_LOGITS = -2

_SLICE = 1024
_RUN = 16
"""One invocation makes the running sum of so many neighbours."""
_KEY_BITS = 32
_TOP_K, _TOP_P, _DRAW = range(3)  # The searches, in order.


class SampleKernels:
    """Traces the launches of `Sample`, and names the scratch memory that passes between them."""

    def __init__(self, site: Site[Any], schedule: Schedule) -> None:
        self._site = site
        self._schedule = schedule
        self._vocab = site.inputs.logits.spec.width
        self._size = min(max(1 << (self._vocab - 1).bit_length(), _RUN), _SLICE)
        self._slices = -(-self._vocab // self._size)
        padded = self._slices * self._size
        self._summaries = Operand("summaries", Scratch(4 * 3 * self._slices))
        """For each slice: its best score, that token, and the sum of its weights if that token's were 1."""
        self._lengths = Operand("lengths", Scratch(4 * 2 * self._slices))
        """For each sorted slice: how many of its tokens the searches begin with, and how many min-p keeps."""
        self._keys = Operand("keys", Scratch(4 * padded))
        self._running_sums = Operand("running_sums", Scratch(4 * padded))
        self._offsets = Operand("offsets", Scratch(2 * padded))
        """Where in its slice each sorted token was, two to a word."""

    def summarise_slices(self) -> Launch:
        k = RowKernel("sample_summaries", self._schedule)
        summaries = k.floats(self._summaries, writable=True)
        with k.row() as row:
            request = SamplingRow(k.step.words, row, self._vocab)
            with k.when(request.is_wanted):
                scores = self._load_scores(k, request, self._size)
                best = k.max_over(self._size, lambda i: scores[i], FORBIDDEN)
                offset = first_equal(k, self._size, lambda i: scores[i], best, self._size)
                weighed = where(request.is_drawn, self._size, 0)
                mass = k.sum_over(weighed, lambda i: _weight(request, scores[i] - best))
                with k.when(k.local == 0):
                    for n, value in enumerate((best, k.group_x * self._size + offset, mass)):
                        summaries[row, 3 * k.group_x + n] = value
        return k.launch(self._slices)

    def sort_slices(self) -> Launch:
        k = RowKernel("sample_sort", self._schedule)
        summaries = k.floats(self._summaries)
        running_sums = k.floats(self._running_sums, writable=True)
        keys = _words(k, self._keys, writable=True)
        packed_offsets = _words(k, self._offsets, writable=True)
        lengths = _words(k, self._lengths, writable=True)
        offsets = k.shared(self._size, Element.I32)
        start = k.group_x * self._size
        with k.row() as row:
            request = SamplingRow(k.step.words, row, self._vocab)
            with k.when(request.is_drawn):
                best = k.max_over(self._slices, lambda i: summaries[row, 3 * i], FORBIDDEN)
                total = self._total_weight(k, request, summaries, best)
                count = where(self._is_needed(k, request, summaries, best, total), self._size, 0)
                scores = self._load_scores(k, request, count)
                for i in k.spread(count):
                    offsets[i] = i
                k.barrier()
                self._bitonic_sort(k, scores, offsets, count, request.is_ranked)

                # Tokens below this weight cannot add up to the share that top-p drops.
                floor = where(request.has_top_k, 0.0, (1.0 - request.top_p) * total * (0.5 / self._vocab))
                passing = k.variable(0)
                for i in k.spread(count):
                    gap = scores[i] - best
                    weight = _weight(request, gap)
                    passes = (gap >= request.min_p_gap) & (weight >= floor)
                    passing.value += where(passes, 1, 0)
                    keys[row, start + i] = _rank_key(scores[i])
                    scores[i] = where(passes | request.has_top_k, weight, 0.0)  # Top-p takes a share of all top k.
                for i in k.spread(count // 2):
                    packed_offsets[row, start // 2 + i] = offsets[2 * i] | offsets[2 * i + 1] << 16
                passed = k.reduce("add", passing.value)
                kept = where(request.is_ranked, passed, count)
                with k.when(k.local == 0):
                    lengths[row, 2 * k.group_x] = where(request.has_top_k, minimum(request.top_k, count), kept)
                    lengths[row, 2 * k.group_x + 1] = kept
                self._store_running_sums(k, scores, count, running_sums)
        return k.launch(self._slices)

    def search(self) -> Launch:
        k = RowKernel("sample", self._schedule)
        summaries = k.floats(self._summaries)
        lengths = _words(k, self._lengths)
        offsets = _words(k, self._offsets)
        out = k.floats(self._site.outputs.out, writable=True)
        windows = _Windows(k, _words(k, self._keys), k.floats(self._running_sums), self._slices, self._size)
        with k.row() as row:
            request = SamplingRow(k.step.words, row, self._vocab)
            slices = where(request.is_wanted, self._slices, 0)
            best = k.max_over(slices, lambda i: summaries[row, 3 * i], FORBIDDEN)
            best_slice = first_equal(k, slices, lambda i: summaries[row, 3 * i], best, self._slices - 1)
            is_drawn = request.is_drawn & (abs(best) <= LARGEST_SCORE)
            with k.when(k.local == where(is_drawn, -1, 0)):
                error = where(best > 0.0, NAN_LOGITS, ALL_FORBIDDEN)
                token = where(abs(best) > LARGEST_SCORE, error, summaries[row, 3 * best_slice + 1])
                out[row, 0] = where(request.is_wanted, token, 0.0)

            with k.when(request.is_drawn):
                total = self._total_weight(k, request, summaries, best)
                for i in k.spread(self._slices):
                    windows.high[i] = lengths[row, 2 * i]
                for search in k.loop(_TOP_K, _DRAW + 1):
                    for i in k.spread(self._slices):
                        windows.low[i] = 0
                        windows.high[i] = minimum(windows.high[i], lengths[row, 2 * i + where(search == _DRAW, 1, 0)])
                    counts = search == _TOP_K
                    whole = k.sum_over(self._slices, lambda i: windows.measure(i, windows.high[i], counts))  # noqa: B023
                    share = request.top_p * where(request.has_top_k, whole, total)
                    target = where(counts, request.top_k, where(search == _TOP_P, share, request.uniform * whole))
                    is_asked = counts & request.has_top_k | (search == _TOP_P) & (request.top_p < 1.0)
                    reachable = minimum(maximum(target, 1e-37), whole)
                    windows.narrow(reachable, counts, request.is_ranked, is_asked | (search == _DRAW))
                for i in k.spread(self._slices):
                    with k.when(is_drawn & (windows.low[i] < windows.high[i])):
                        place = i * self._size + windows.low[i]
                        out[row, 0] = i * self._size + (offsets[row, place // 2] >> place % 2 * 16 & 0xFFFF)
        return k.launch()

    def _load_scores(self, k: RowKernel, request: SamplingRow, count: Int) -> Array:
        """The scores of this workgroup's slice, in workgroup memory. `count` is the size of a slice, or else 0."""
        logits = k.floats(self._site.inputs.logits)
        masks = k.buffer(self._site.inputs.masks, Element.I32, self._site.inputs.masks.spec.width)
        scores = k.shared(self._size)
        start = k.group_x * self._size
        for i in k.spread(count):
            token = minimum(start + i, self._vocab - 1)
            logit = logits[k.group_y, token]
            bit = where(request.is_masked, masks[k.group_y, token // 32] >> token % 32 & 1, 1)
            is_allowed = (bit == 1) & (start + i < self._vocab)
            scores[i] = where(is_allowed, where(is_nan(logit), NOT_FINITE, _clamped(logit)), FORBIDDEN)
        k.barrier()
        for n in k.spread(where(count > 0, request.adjustments, 0)):
            offset = request.adjusted_token(n) - start
            with k.when((offset >= 0) & (offset < self._size)):
                scores[offset] = _clamped(request.adjusted(n, scores[offset]))
        k.barrier()
        return scores

    def _total_weight(self, k: RowKernel, request: SamplingRow, summaries: Array, best: Float) -> Float:
        def slice_weight(i: Int) -> Float:
            return summaries[k.group_y, 3 * i + 2] * _weight(request, summaries[k.group_y, 3 * i] - best)

        return k.sum_over(self._slices, slice_weight)

    def _is_needed(self, k: RowKernel, request: SamplingRow, summaries: Array, best: Float, total: Float) -> Any:
        """Whether any token of this workgroup's slice may pass the filters, to judge by the best of each slice."""
        own = summaries[k.group_y, 3 * k.group_x]

        def if_ahead(i: Int) -> Float:
            other = summaries[k.group_y, 3 * i]
            is_ahead = (other > own) | (other == own) & (i < k.group_x)
            return where(is_ahead, where(request.has_top_k, 1.0, _weight(request, other - best)), 0.0)

        ahead = k.sum_over(self._slices, if_ahead)
        limit = where(request.has_top_k, request.top_k - 1, where(request.is_ranked, request.top_p * total, NOT_FINITE))
        return (ahead <= limit) & (request.has_top_k | (own - best >= request.min_p_gap))

    def _bitonic_sort(self, k: RowKernel, scores: Array, offsets: Array, count: Int, is_wanted: Any) -> None:
        """Best first, and ties by offset. A merge begins by comparing mirror images, so every pass sorts one way."""
        for merge in k.loop(0, where(is_wanted, self._size.bit_length() - 1, 0)):
            for halvings in k.loop(0, merge + 1):
                stride = 1 << merge - halvings
                partner_bits = where(halvings == 0, 2 * stride - 1, stride)
                for pair in k.spread(count // 2):
                    first = pair + (pair & -stride)
                    second = first ^ partner_bits
                    first_score, second_score = scores[first], scores[second]
                    first_offset, second_offset = offsets[first], offsets[second]
                    wins_tie = (second_score == first_score) & (second_offset < first_offset)
                    with k.when((second_score > first_score) | wins_tie):
                        scores[first], scores[second] = second_score, first_score
                        offsets[first], offsets[second] = second_offset, first_offset
                k.barrier()

    def _store_running_sums(self, k: RowKernel, weights: Array, count: Int, running_sums: Array) -> None:
        """A weight of 0 leaves the sum exactly as it was, which a tree of sums would not, so it is never drawn."""
        before_run = k.shared(self._size // _RUN)
        k.barrier()
        for run in k.spread(count // _RUN):
            within = k.variable(0.0)
            for i in k.loop(0, _RUN):
                within.value += weights[run * _RUN + i]
                weights[run * _RUN + i] = within.value
        k.barrier()
        before = k.variable(0.0)
        for run in k.loop(0, where(k.local == 0, count // _RUN, 0)):
            before_run[run] = before.value
            before.value += weights[run * _RUN + _RUN - 1]
        k.barrier()
        for i in k.spread(count):
            running_sums[k.group_y, k.group_x * self._size + i] = before_run[i // _RUN] + weights[i]


class _Windows:
    """For each sorted slice, the places from `low` up to `high` in which the token that is searched for may lie.

    A slice's window is only ever touched by one invocation, so the barriers of the sums are enough.
    """

    def __init__(self, k: RowKernel, keys: Array, running_sums: Array, slices: int, size: int) -> None:
        self._k = k
        self._keys = keys
        self._running_sums = running_sums
        self._slices = slices
        self._size = size
        self.low = k.shared(slices, Element.I32)
        self.high = k.shared(slices, Element.I32)
        self._split = k.shared(slices, Element.I32)

    def measure(self, index: Int, length: Int, counts: Any) -> Float:
        """The weight of the first tokens of a slice, or their number if the search `counts`."""
        weight = self._running_sums[self._k.group_y, index * self._size + maximum(length - 1, 0)]
        return where(counts | (length == 0), to_float(length), weight)

    def narrow(self, target: Float, counts: Any, is_ranked: Any, is_wanted: Any) -> None:
        """Leaves one token in the windows: the first at which the measure of the whole row reaches `target`.

        Its key is found bit by bit, and then its place among the tokens with that key. The measure up to `low` stays
        below the target, and that up to `high` does not, so rounding can never leave the windows empty.
        """
        k = self._k
        rounds = _KEY_BITS + (self._slices * self._size - 1).bit_length()
        lowest = k.variable(-(2**31))
        for number in k.loop(where(is_ranked, 0, _KEY_BITS), where(is_wanted, rounds, 0)):
            by_key = number < _KEY_BITS
            base = where(number == _KEY_BITS, 0, lowest.value)
            pivot = base + (1 << where(by_key, _KEY_BITS, rounds) - 1 - number)
            below = k.variable(0.0)
            for i in k.spread(self._slices):
                split = self._first_not_below(i, pivot, by_key)
                self._split[i] = split
                below.value += self.measure(i, split, counts)
            is_reached = k.reduce("add", below.value) >= target
            for i in k.spread(self._slices):
                self.low[i] = where(is_reached, self.low[i], self._split[i])
                self.high[i] = where(is_reached, self._split[i], self.high[i])
            lowest.value = where(is_reached, base, pivot)

    def _first_not_below(self, index: Int, pivot: Int, by_key: Any) -> Int:
        """The first place in a slice's window whose key, or whose place in the whole row, is at least `pivot`."""
        k = self._k
        low = self.low[index]
        high = self.high[index]
        start = index * self._size
        found = k.variable(where(by_key, low, minimum(maximum(pivot - start, low), high)))
        bits = (bits_of(to_float(high - low)) >> 23) - 126  # The length's bits, from its exponent. Negative for 0.
        for halvings in k.loop(0, where(by_key, bits, 0)):
            probe = minimum(found.value + (1 << bits - 1 - halvings), high)
            found.value = where(self._keys[k.group_y, start + probe - 1] < pivot, probe, found.value)
        return found.value


def _words(k: RowKernel, operand: Operand[Scratch], *, writable: bool = False) -> Array:
    return k.buffer(operand, Element.I32, operand.spec.row_bytes // 4, writable=writable)


def _clamped(score: Float) -> Float:
    return minimum(maximum(score, FORBIDDEN), NOT_FINITE)


def _weight(request: SamplingRow, gap: Float) -> Float:
    """The weight of a token whose score, less the best one, is `gap`."""
    lowest = LOWEST_EXPONENT * request.temperature
    return where(gap >= lowest, exp(maximum(gap, lowest) / request.temperature), 0.0)


def _rank_key(score: Float) -> Int:
    """An integer that rises as the score falls. Both zeros have the same."""
    bits = bits_of(score)
    return where(bits < 0, bits & 0x7FFFFFFF, -bits)
