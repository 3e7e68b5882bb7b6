"""Samples from a whole vocabulary in three launches, with no atomics and with every sum in a fixed order.

A row is cut into slices of up to 1,024 tokens. A token's score is its logit after bias, penalties and mask, and its
weight is exp((score − best score) / temperature).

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
from infer.lang import Array, Element, Float, Int, Schedule, exp, maximum, minimum, where
from infer.ops.base import RowKernel
from infer.ops.ranking import first_equal, is_nan
from infer.ops.sample_search import SliceWindows, rank_key
from infer.ops.sampling_table import FORBIDDEN, LARGEST_SCORE, LOWEST_EXPONENT, NOT_FINITE, SamplingRow
from infer.tensor import Scratch

ALL_FORBIDDEN = -1
NAN_LOGITS = -2

_SLICE = 1024
_RUN = 16
"""One invocation makes the running sum of so many neighbours."""
_TOP_K, _TOP_P, _DRAW = range(3)  # The searches, in order.


class SampleKernels:
    """Traces the launches of `Sample`, and names the scratch memory that passes between them."""

    def __init__(self, site: Site[Any], schedule: Schedule) -> None:
        self._site = site
        self._schedule = schedule
        self._vocab = site.inputs.logits.spec.width
        self._size = min(max((1 << self._vocab.bit_length()) // 4, _RUN), _SLICE)  # At least two slices.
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
                    keys[row, start + i] = rank_key(scores[i])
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
        windows = SliceWindows(k, _words(k, self._keys), k.floats(self._running_sums), self._slices, self._size)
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
                windows.start(lambda i: lengths[row, 2 * i])
                for search in k.loop(_TOP_K, _DRAW + 1):
                    counts = search == _TOP_K
                    length_at = where(search == _DRAW, 1, 0)  # Min-p comes after the other filters.
                    whole = windows.reopen(lambda i: lengths[row, 2 * i + length_at], counts)  # noqa: B023
                    share = request.top_p * where(request.has_top_k, whole, total)
                    target = where(counts, request.top_k, where(search == _TOP_P, share, request.uniform * whole))
                    is_asked = counts & request.has_top_k | (search == _TOP_P) & (request.top_p < 1.0)
                    reachable = minimum(maximum(target, 1e-37), whole)
                    windows.narrow(reachable, counts, request.is_ranked, is_asked | (search == _DRAW))
                with windows.found() as place, k.when(is_drawn):
                    offset = offsets[row, place // 2] >> place % 2 * 16 & 0xFFFF
                    out[row, 0] = place - place % self._size + offset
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


def _words(k: RowKernel, operand: Operand[Scratch], *, writable: bool = False) -> Array:
    return k.buffer(operand, Element.I32, operand.spec.row_bytes // 4, writable=writable)


def _clamped(score: Float) -> Float:
    return minimum(maximum(score, FORBIDDEN), NOT_FINITE)


def _weight(request: SamplingRow, gap: Float) -> Float:
    """The weight of a token whose score, less the best one, is `gap`."""
    lowest = LOWEST_EXPONENT * request.temperature
    return where(gap >= lowest, exp(maximum(gap, lowest) / request.temperature), 0.0)
