"""The likeliest next tokens, found on the device so that a row of logits need not leave it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from infer.kernels import Launch, Operand, Site
from infer.lang import Float, Int, Schedule, bits_of, maximum, minimum, where
from infer.ops.base import Floats, Op, RowKernel
from infer.step import StepTable
from infer.tensor import Scratch

MAX_TOP_K = 64
FORBIDDEN, NOT_FINITE = -3.0e38, 3.0e38
"""Kernels cannot count on infinities, so these stand for minus infinity, and for plus infinity or NaN."""
_TAKEN = -3.4e38


def adjusted(logit: Float, bias: Float, penalty: Float, cost: Float) -> Float:
    biased = logit + bias
    return where(biased > 0.0, biased / penalty, biased * penalty) - cost


@dataclass(frozen=True)
class TopK(Op):
    """Logits to MOST_PICKS token ids, then their adjusted logits: best first, with ties to the lower id.

    The step table says how many each row wants, and how its logits are to be adjusted. The rest of the row is zero.
    """

    input_names = ("logits",)

    def widths(self, *inputs: int) -> tuple[int, ...]:
        return (2 * MAX_TOP_K,)

    def compute(self, step: StepTable, *inputs: Floats) -> list[Floats]:
        out = np.zeros((step.rows, 2, MAX_TOP_K), np.float32)
        for row, logits in enumerate(inputs[0].copy()):
            tokens, *changes = step.adjustment(row, np.arange(step.adjustments(row)))
            with np.errstate(over="ignore"):
                logits[tokens] = adjusted(logits[tokens], *changes)
            logits = np.clip(np.nan_to_num(logits, nan=NOT_FINITE), FORBIDDEN, NOT_FINITE)
            best = np.argsort(-logits, kind="stable")[: step.picks(row)]
            out[row, :, : len(best)] = best, logits[best]
        return [out.reshape(step.rows, -1)]

    def launches(self, site: Site[TopK], schedule: Schedule) -> list[Launch]:
        """Workgroups adjust a slice each and note its best. Then one keeps taking the best slice's best."""
        vocab = site.inputs[0].spec.width
        size = max(8 * schedule.workgroup, 256)
        slices = -(-vocab // size)
        scores, tops = Operand("scores", Scratch(4 * vocab)), Operand("tops", Scratch(4 * slices))

        k = RowKernel("pick_slices", schedule)
        logits, out_scores, out_tops = k.floats(site.inputs[0]), *(k.floats(o, writable=True) for o in (scores, tops))
        held, start = k.shared(size), k.group_x * size
        with k.row() as row, k.when(k.step.picks(row) > 0):
            count, top = minimum(vocab - start, size), k.variable(FORBIDDEN)
            for i in k.spread(count):
                held[i] = logits[row, start + i]
            k.barrier()
            for n in k.spread(k.step.adjustments(row)):
                token, *changes = k.step.adjustment(row, n)
                with k.when((token >= start) & (token < start + count)):
                    held[token - start] = adjusted(held[token - start], *changes)
            k.barrier()
            for i in k.spread(count):
                is_nan = bits_of(held[i]) & 0x7FFFFFFF > 0x7F800000
                out_scores[row, start + i] = score = where(
                    is_nan, NOT_FINITE, minimum(maximum(held[i], FORBIDDEN), NOT_FINITE)
                )
                top.value = maximum(top.value, score)
            best = k.reduce("max", top.value)
            with k.when(k.local == 0):
                out_tops[row, k.group_x] = best
        return [k.launch(slices), self._rounds(site, schedule, scores, tops, size)]

    def _rounds(
        self,
        site: Site[TopK],
        schedule: Schedule,
        scores_operand: Operand[Scratch],
        tops_operand: Operand[Scratch],
        size: int,
    ) -> Launch:
        """An element is read and written by one invocation only, so no barrier is needed but those of reductions."""
        vocab, slices = site.inputs[0].spec.width, tops_operand.spec.row_bytes // 4
        k = RowKernel("pick", schedule)
        scores, tops, out = (k.floats(o, writable=True) for o in (scores_operand, tops_operand, site.outputs[0]))

        def largest(read: Callable[[Int], Float], count: Int) -> Float:
            top = k.variable(_TAKEN)
            for i in k.spread(count):
                top.value = maximum(top.value, read(i))
            return k.reduce("max", top.value)

        def first_equal(read: Callable[[Int], Float], count: Int, value: Float) -> Int:
            negated = k.variable(-vocab)
            for i in k.spread(count):
                negated.value = maximum(negated.value, where(read(i) == value, -i, -vocab))
            return -k.reduce("max", negated.value)

        def take(row: Int, n: Int) -> None:
            best = largest(lambda i: tops[row, i], slices)
            which = first_equal(lambda i: tops[row, i], slices, best)
            start, count = which * size, minimum(vocab - which * size, size)
            index = first_equal(lambda i: scores[row, start + i], count, best)
            with k.when(k.local == index % k.workgroup):
                scores[row, start + index] = _TAKEN
                out[row, n], out[row, MAX_TOP_K + n] = start + index, best
            rest = largest(lambda i: scores[row, start + i], count)
            with k.when(k.local == which % k.workgroup):
                tops[row, which] = rest

        with k.row() as row:
            wanted = minimum(k.step.picks(row), vocab)
            for n in k.loop(wanted + k.local, MAX_TOP_K, k.workgroup):
                out[row, n], out[row, MAX_TOP_K + n] = 0.0, 0.0
            for n in k.loop(0, wanted):
                take(row, n)
        return k.launch()
