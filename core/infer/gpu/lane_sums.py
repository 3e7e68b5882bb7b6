"""Adds up many values over runs of lanes, and leaves each sum with a lane of its own, which then writes it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from infer.lang import Array, Float, Int, Kernel, where

_EXCHANGED = 8
"""Most values of an invocation that are in workgroup memory at a time."""


@dataclass(frozen=True)
class LaneSums:
    """The sums for the output of this number, one for each side, which only the lane where `is_mine` holds has."""

    is_mine: Int
    output: Int
    sums: list[Float]


def sum_lanes(k: Kernel, sides: Sequence[list[Float]], lanes: int) -> list[LaneSums]:
    """Sum [side][output] over each run of lanes. The order of a sum does not depend on how many there are."""
    lane = k.local % lanes
    count = len(sides[0])
    if lanes == k.workgroup > k.subgroup:
        sums = [k.reduce_each("add", values) for values in sides]
        return [LaneSums(lane == 0, output, [each[output] for each in sums]) for output in range(count)]
    has_shuffles = lanes <= k.subgroup
    batch = min(count & -count, lanes if has_shuffles else _EXCHANGED // len(sides))
    exchange = None if has_shuffles else k.shared(len(sides) * batch * (k.workgroup + 4))
    results = []
    for first in range(0, count, batch):
        some = [values[first : first + batch] for values in sides]
        totals = _in_memory(k, exchange, some, lanes) if exchange else [_by_shuffles(k, each, lanes) for each in some]
        results.append(LaneSums(lane < batch, first + lane, totals))
    return results


def _by_shuffles(k: Kernel, values: Sequence[Float], lanes: int) -> Float:
    """Lane n gets the sum of value n. Each round of shuffles halves the values, in the order of `Kernel.sum_lanes`."""
    for stride in (1 << bit for bit in range(lanes.bit_length() - 1)):
        kept = sent = values
        if len(values) > 1:
            is_even = k.local & stride == 0
            pairs = list(zip(values[::2], values[1::2], strict=True))
            kept = [where(is_even, even, odd) for even, odd in pairs]
            sent = [where(is_even, odd, even) for even, odd in pairs]
        received = [k.emit("shuffle_xor", value.type, value, stride, pure=False) for value in sent]
        values = [own + other for own, other in zip(kept, received, strict=True)]
    return values[0]


def _in_memory(k: Kernel, exchange: Array, sides: Sequence[list[Float]], lanes: int) -> list[Float]:
    """Lane n gets the sum of each side's value n, in the same order as by shuffles."""
    stride = k.workgroup + 4  # The padding puts neighbouring lanes' reads in different banks.
    batch = len(sides[0])
    for n, value in enumerate(value for values in sides for value in values):
        exchange[k.local + n * stride] = value
    k.barrier()
    totals = []
    for side in range(len(sides)):
        start = (side * batch + k.local % batch) * stride + k.local // lanes * lanes
        terms = [term for at in range(0, lanes, 4) for term in exchange.load4(0, start + at)]
        while len(terms) > 1:
            terms = [left + right for left, right in zip(terms[::2], terms[1::2], strict=True)]
        totals += terms
    k.barrier()
    return totals
