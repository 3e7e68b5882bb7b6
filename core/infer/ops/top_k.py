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
FORBIDDEN = -3.0e38  # Stands for minus infinity, which kernels cannot count on.
NOT_FINITE = 3.0e38  # Stands for plus infinity or NaN.
TAKEN = -3.4e38  # Lies below every score, so that none is selected twice.


def is_nan(x: Float) -> Int:
    return bits_of(x) & 0x7FFFFFFF > 0x7F800000


def first_equal(k: RowKernel, count: Int, read: Callable[[Int], Float], value: Float, default: int) -> Int:
    """Trace the lowest i below `count` for which `read(i)` is `value`. No index may be above `default`."""
    return -k.max_over(count, lambda i: where(read(i) == value, -i, -default), -default)


def adjusted(logit: Float, bias: Float, penalty: Float, cost: Float) -> Float:
    biased = logit + bias
    return where(biased > 0.0, biased / penalty, biased * penalty) - cost


@dataclass(frozen=True)
class TopK(Op):
    """Gives MAX_TOP_K token ids, then their adjusted logits. The best comes first, and ties go to the lower id.

    The step table says how many each row wants, and how its logits are to be adjusted. The rest of the row is zero.
    """

    def widths(self, *inputs: int) -> tuple[int, ...]:
        return (2 * MAX_TOP_K,)

    def compute(self, step: StepTable, logits: Floats) -> list[Floats]:
        out = np.zeros((step.rows, 2, MAX_TOP_K), np.float32)
        for row, scores in enumerate(logits.copy()):
            tokens, *changes = step.adjustment(row, np.arange(step.adjustments(row)))
            with np.errstate(over="ignore"):
                scores[tokens] = adjusted(scores[tokens], *changes)
            scores = np.clip(np.nan_to_num(scores, nan=NOT_FINITE), FORBIDDEN, NOT_FINITE)
            best = np.argsort(-scores, kind="stable")[: step.top_k(row)]
            out[row, :, : len(best)] = best, scores[best]
        return [out.reshape(step.rows, -1)]

    def launches(self, site: Site[TopK], schedule: Schedule) -> list[Launch]:
        vocab = site.inputs.logits.spec.width
        size = max(8 * schedule.workgroup, 256)
        slices = -(-vocab // size)
        scores_operand = Operand("scores", Scratch(4 * vocab))
        maxima_operand = Operand("maxima", Scratch(4 * slices))

        # First, each workgroup adjusts one slice of the logits, and finds its maximum.
        k = RowKernel("pick_slices", schedule)
        logits = k.floats(site.inputs.logits)
        scores, maxima = (k.floats(each, writable=True) for each in (scores_operand, maxima_operand))
        tile = k.shared(size)
        start = k.group_x * size
        with k.row() as row, k.when(k.step.top_k(row) > 0):
            count = minimum(vocab - start, size)
            slice_max = k.variable(FORBIDDEN)
            for i in k.spread(count):
                tile[i] = logits[row, start + i]
            k.barrier()
            for n in k.spread(k.step.adjustments(row)):
                token, *changes = k.step.adjustment(row, n)
                with k.when((token >= start) & (token < start + count)):
                    tile[token - start] = adjusted(tile[token - start], *changes)
            k.barrier()
            for i in k.spread(count):
                score = where(is_nan(tile[i]), NOT_FINITE, minimum(maximum(tile[i], FORBIDDEN), NOT_FINITE))
                scores[row, start + i] = score
                slice_max.value = maximum(slice_max.value, score)
            best = k.reduce("max", slice_max.value)
            with k.when(k.local == 0):
                maxima[row, k.group_x] = best
        first_launch = k.launch(slices)

        # Then one workgroup repeatedly takes the best token of the best slice. Each element is read and written by
        # one invocation only, so the reductions' barriers are enough.
        k = RowKernel("pick", schedule)
        scores, maxima, out = (k.floats(o, writable=True) for o in (scores_operand, maxima_operand, site.outputs.out))
        with k.row() as row:
            wanted = minimum(k.step.top_k(row), vocab)
            for n in k.loop(wanted + k.local, MAX_TOP_K, k.workgroup):
                out[row, n] = out[row, MAX_TOP_K + n] = 0.0
            for n in k.loop(0, wanted):
                best = k.max_over(slices, lambda i: maxima[row, i], TAKEN)
                best_slice = first_equal(k, slices, lambda i: maxima[row, i], best, vocab)
                start = best_slice * size
                count = minimum(vocab - start, size)
                index = first_equal(k, count, lambda i: scores[row, start + i], best, vocab)  # noqa: B023
                with k.when(k.local == index % k.workgroup):
                    scores[row, start + index] = TAKEN
                    out[row, n] = start + index
                    out[row, MAX_TOP_K + n] = best
                runner_up = k.max_over(count, lambda i: scores[row, start + i], TAKEN)  # noqa: B023
                with k.when(k.local == best_slice % k.workgroup):
                    maxima[row, best_slice] = runner_up
        return [first_launch, k.launch()]
