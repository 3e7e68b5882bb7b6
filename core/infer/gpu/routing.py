"""Chooses a token's experts. In a step of one row, every workgroup of the experts' first launch repeats this.

An expert's rank is the number of those that beat it, so all the ranks are found at once. To count fewer, the experts go
in fours: the chosen ones can only lie in as many fours, those whose best are highest, and only these are ranked.
"""

from __future__ import annotations

from collections.abc import Callable

from infer.kernels import Launch, Site
from infer.lang import Array, Element, Float, Int, Kernel, Schedule, exp, maximum, minimum, where
from infer.ops import Route, RowKernel
from infer.ops.elementwise import sigmoid
from infer.ops.ranking import TAKEN, is_nan

_LARGEST = 3.0e38


def route(site: Site[Route], schedule: Schedule) -> list[Launch]:
    k = RowKernel("route", schedule)
    op = site.op
    count = site.inputs.logits.spec.width
    out = k.floats(site.outputs.out, writable=True)
    logits = k.floats(site.inputs.logits)
    bias = k.floats(site.inputs.bias) if site.inputs.bias else None
    fours = -(-count // 4)
    padded = -(-fours // 4) * 4
    kept = min(op.chosen, fours)
    keys = k.shared(4 * padded)  # What the experts are ranked by.
    bests = k.shared(padded)
    starts = k.shared(kept, Element.I32)  # The first expert of each four that is kept.
    weights = k.shared(op.chosen)
    with k.row() as row:
        if not op.sigmoid:
            row_max = k.max_over(count, lambda e: logits[row, e], -_LARGEST)
            row_sum = k.sum_over(count, lambda e: exp(logits[row, e] - row_max))

        def score_of(logit: Float) -> Float:
            return sigmoid(logit) if op.sigmoid else exp(logit - row_max) / row_sum

        def key_of(place: Int) -> Float:
            e = minimum(place, count - 1)
            key = logits[row, e] if bias is None else score_of(logits[row, e]) + bias[e]
            # A NaN compares with nothing, so it would share a rank.
            return where(place < count, where(is_nan(key), _LARGEST, maximum(key, -_LARGEST)), TAKEN)

        if op.groups > 1:
            for place in k.spread(4 * padded):
                keys[place] = key_of(place)
            op.keep_best_groups(k, keys, count, score_of if bias is None else None)
        for four in k.spread(padded):
            if op.groups > 1:
                a, b, c, d = keys.load4(0, 4 * four)
            else:
                a, b, c, d = (key_of(4 * four + n) for n in range(4))
                keys.store4(0, 4 * four, [a, b, c, d])
            bests[four] = maximum(maximum(a, b), maximum(c, d))
        k.barrier()
        for four in k.spread(fours):
            rank = _rank(k, bests, four, padded // 4, lambda n: 4 * n)
            with k.when(rank < kept):
                starts[rank] = 4 * four
        k.barrier()
        for item in k.spread(4 * kept):
            expert = starts[item // 4] + item % 4
            rank = _rank(k, keys, expert, kept, starts.__getitem__)
            with k.when(rank < op.chosen):
                out[row, rank] = expert
                weights[rank] = score_of(logits[row, expert])
        k.barrier()
        for i in k.spread(op.chosen):
            total = sum(weights[n] for n in range(op.chosen)) + op.eps if op.normalize else 1.0
            out[row, op.chosen + i] = weights[i] / total * op.scale
    return [k.launch()]


def _rank(k: Kernel, keys: Array, own: Int, fours: int, start_of: Callable[[Int], Int]) -> Int:
    """How many keys, among some fours of them, beat the one at `own`. A tie goes to the earlier."""
    key = keys[own]
    rank = k.variable(0)
    for four in k.loop(0, fours):
        start = start_of(four)
        for n, other in enumerate(keys.load4(0, start)):
            rank.value += where((other > key) | (other == key) & (start + n < own), 1, 0)
    return rank.value
