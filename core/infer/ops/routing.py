"""The router of a mixture of experts.

A token's *routing* is the numbers of its experts, best first and as floats, and then their weights.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from infer.kernels import Launch, Site
from infer.lang import Schedule, exp, maximum, round_to_int, where
from infer.ops.base import Floats, Op, RowKernel
from infer.ops.elementwise import sigmoid
from infer.ops.ranking import TAKEN, first_equal, is_nan
from infer.step import StepTable

_LARGEST = 3.0e38


@dataclass(frozen=True)
class Route(Op):
    """Computes each token's routing from its router logits. The optional bias affects the choice, never the weights.

    Ties go to the lower number. Whatever the logits hold, the numbers are those of distinct experts.
    """

    chosen: int
    sigmoid: bool = False
    """Whether each score is the sigmoid of its logit, and not a softmax over all."""
    normalize: bool = True
    """Whether the chosen scores are divided by their sum plus `eps`."""
    eps: float = 0.0
    scale: float = 1.0

    def widths(self, *inputs: int) -> tuple[int, ...]:
        return (2 * self.chosen,)

    def options_in_use(self, site: Site[Route]) -> set[str]:
        return super().options_in_use(site) | ({"bias"} if site.inputs.bias else set())

    def compute(self, step: StepTable, logits: Floats, bias: Floats | None = None) -> list[Floats]:
        powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
        scores = sigmoid(logits) if self.sigmoid else powers / powers.sum(axis=-1, keepdims=True)
        experts = np.argsort(-(logits if bias is None else scores + bias), kind="stable")[:, : self.chosen]
        weights = np.take_along_axis(scores, experts, axis=-1)
        if self.normalize:
            weights /= weights.sum(axis=-1, keepdims=True) + self.eps
        return [np.hstack([experts.astype(np.float32), weights * self.scale])]

    def comparable(self, site: Site[Route], values: Floats) -> Floats:
        """Scatter the weights to a column for each expert, with one more column for invalid expert numbers."""
        count = site.inputs.logits.spec.width
        numbers = values[:, : self.chosen]
        experts = np.where(np.isin(numbers, range(count)), numbers, count).astype(np.intp)
        weights = np.zeros((len(values), count + 1), np.float32)
        np.add.at(weights, (np.arange(len(values))[:, None], experts), values[:, self.chosen :])
        return weights

    def launches(self, site: Site[Route], schedule: Schedule) -> list[Launch]:
        """An element is read and written by one invocation only, until the barrier."""
        k = RowKernel("route", schedule)
        out = k.floats(site.outputs.out, writable=True)
        inputs = k.bind(site.inputs)
        logits = inputs.logits
        count = site.inputs.logits.spec.width
        keys = k.shared(count)  # What the experts are ranked by.
        scores = k.shared(count)
        experts = k.shared(self.chosen)
        with k.row() as row:
            if not self.sigmoid:
                row_max = k.max_over(count, lambda e: logits[row, e], -_LARGEST)
                row_sum = k.sum_over(count, lambda e: exp(logits[row, e] - row_max))
            for e in k.spread(count):
                scores[e] = score = sigmoid(logits[row, e]) if self.sigmoid else exp(logits[row, e] - row_max) / row_sum
                key = score + inputs.bias[e] if inputs.bias else logits[row, e]
                keys[e] = where(is_nan(key), _LARGEST, maximum(key, -_LARGEST))
            for rank in k.loop(0, self.chosen):
                best = k.max_over(count, keys.__getitem__, TAKEN)
                expert = first_equal(k, count, keys.__getitem__, best, count - 1)
                with k.when(k.local == expert % k.workgroup):
                    keys[expert] = TAKEN
                    experts[rank] = expert
            k.barrier()
            weights = [scores[round_to_int(experts[rank])] for rank in range(self.chosen)]
            total = sum(weights) + self.eps if self.normalize else 1.0
            for rank in k.spread(self.chosen):
                weight = scores[round_to_int(experts[rank])] / total * self.scale
                out[row, rank] = experts[rank]
                out[row, self.chosen + rank] = weight
        return [k.launch()]
