"""Merges the partial results of a row's splits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from infer.gpu.attention.softmax import NO_MAX, shifted_exp
from infer.gpu.attention.tile import STATISTICS, bind_partials
from infer.kernels import Launch, Site
from infer.lang import Float, Int, Schedule, fma, maximum, minimum, where
from infer.ops import Attend, RowKernel
from infer.ops.attention import NO_SCORE, denominator

_TOGETHER = 4
"""Splits whose loads an invocation issues at once."""


def merge_factors(max_a: Float, max_b: Float) -> tuple[Float, Float, Float]:
    """The joint maximum of two partial results, and the factor for each. The larger one's is exactly 1."""
    row_max = maximum(max_a, max_b)
    smaller = shifted_exp(minimum(max_a, max_b), row_max)
    return row_max, where(max_a < max_b, smaller, 1.0), where(max_a < max_b, 1.0, smaller)


def merge(a: Float, factor_a: Float, b: Float, factor_b: Float) -> Float:
    return fma(b, factor_b, a * factor_a)


def join(
    site: Site[Attend],
    schedule: Schedule,
    slots: int,
    lanes: int,
    splits_of: Callable[[RowKernel, Int], Sequence[Int]],
) -> Launch:
    """`splits_of` traces a row's first slot, the slots from one split to the next, and how many splits to merge.

    Each four dimensions have `lanes` invocations, which share the splits. One lane merges them strictly in order.
    """
    k = RowKernel("attention_join", replace(schedule, subgroup=0))
    dim = site.op.head_dim
    quads = site.op.heads * dim // 4
    width = k.workgroup // lanes
    partials = bind_partials(k, site, slots)
    out = k.floats(site.outputs.out, writable=True)
    with k.row() as row:
        first_slot, stride, splits = splits_of(k, row)
        with k.when(splits > 0):
            lane = k.local // width
            quad = k.group_x * width + k.local % width
            column = minimum(quad, quads - 1) * 4
            at = column // dim * (dim + STATISTICS)
            row_max = k.variable(NO_MAX)
            totals = [k.variable(0.0) for _ in range(5)]  # Four accumulators, and the sum of the weights.

            def add(other_max: Float, others: Sequence[Float]) -> None:
                row_max.value, own_factor, other_factor = merge_factors(row_max.value, other_max)
                for total, other in zip(totals, others, strict=True):
                    total.value = merge(total.value, own_factor, other, other_factor)

            for first in k.loop(lane, splits, lanes * _TOGETHER):
                wanted = [first + n * lanes for n in range(_TOGETHER)]
                rows = [first_slot + minimum(split, splits - 1) * stride for split in wanted]
                loaded = [(partials.load4(slot, at + column % dim), partials[slot, at + dim + 1]) for slot in rows]
                maxima = [partials[slot, at + dim] for slot in rows]
                for split, split_max, (accumulators, row_sum) in zip(wanted, maxima, loaded, strict=True):
                    add(where(split < splits, split_max, NO_SCORE), [*accumulators, row_sum])
            if lanes > 1:
                exchange = k.shared(6 * k.workgroup)
                for n, each in enumerate([row_max, *totals]):
                    exchange[n * k.workgroup + k.local] = each.value
                k.barrier()
                with k.when(lane == 0):
                    for other in k.loop(width, k.workgroup, width):
                        other_max, *others = (exchange[n * k.workgroup + other + k.local] for n in range(6))
                        add(other_max, others)
            with k.when((lane == 0) & (quad < quads)):
                row_sum = denominator(k, site, column // dim, row_max.value, totals[4].value)
                out.store4(row, column, [total.value / row_sum for total in totals[:4]])
    return k.launch(-(-quads // width))
