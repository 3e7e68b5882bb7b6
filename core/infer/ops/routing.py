"""The router of a mixture of experts.

A token's *routing* is the numbers of its experts, best first and as floats, and then their weights.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from infer.kernels import Launch, Site
from infer.lang import Array, Float, Kernel, Schedule, exp, maximum, minimum, round_to_int, where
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
    groups: int = 1
    """The experts lie in so many equal runs, and only those of the best `chosen_groups` can be chosen."""
    chosen_groups: int = 1
    best_two: bool = False
    """Whether a group is ranked by the sum of its two best scores, and not by its best."""

    def widths(self, *inputs: int) -> tuple[int, ...]:
        return (2 * self.chosen,)

    def options_in_use(self, site: Site[Route]) -> set[str]:
        return super().options_in_use(site) | ({"bias"} if site.inputs.bias else set())

    def compute(self, step: StepTable, logits: Floats, bias: Floats | None = None) -> list[Floats]:
        powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
        scores = sigmoid(logits) if self.sigmoid else powers / powers.sum(axis=-1, keepdims=True)
        keys = logits if bias is None else scores + bias
        if self.groups > 1:
            summed = scores if bias is None and self.best_two else keys
            ranked = np.sort(summed.reshape(len(keys), self.groups, -1))
            group_scores = ranked[..., -2 if self.best_two else -1 :].sum(axis=-1)
            ranks = np.argsort(np.argsort(-group_scores, kind="stable"))
            keys = np.where(np.repeat(ranks < self.chosen_groups, ranked.shape[-1], axis=-1), keys, -np.inf)
        experts = np.argsort(-keys, kind="stable")[:, : self.chosen]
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
        """An element is read and written by one invocation only, between barriers."""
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

            def score_of(logit: Float) -> Float:
                return sigmoid(logit) if self.sigmoid else exp(logit - row_max) / row_sum

            for e in k.spread(count):
                scores[e] = score = score_of(logits[row, e])
                key = score + inputs.bias[e] if inputs.bias else logits[row, e]
                keys[e] = where(is_nan(key), _LARGEST, maximum(key, -_LARGEST))
            if self.groups > 1:
                self.keep_best_groups(k, keys, count, None if inputs.bias else score_of)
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

    def keep_best_groups(self, k: Kernel, keys: Array, count: int, score_of: Callable[[Float], Float] | None) -> None:
        """Trace the striking out of the other groups' keys in workgroup memory, with a barrier on either side.

        If the keys are logits, `score_of` gives their scores.
        """
        size = count // self.groups
        group_scores = k.shared(self.groups)
        k.barrier()
        for group in k.spread(self.groups):
            best = k.variable(TAKEN)
            second = k.variable(TAKEN)
            for e in k.loop(group * size, (group + 1) * size):
                second.value = maximum(second.value, minimum(best.value, keys[e]))
                best.value = maximum(best.value, keys[e])
            score: Float = best.value
            if self.best_two:
                score = sum(0.5 * (score_of(each.value) if score_of else each.value) for each in (best, second))
            group_scores[group] = where(is_nan(score), _LARGEST, score)
        k.barrier()
        for e in k.spread(count):
            own = group_scores[e // size]
            rank = k.variable(0)
            for group in k.loop(0, self.groups):
                other = group_scores[group]
                rank.value += where((other > own) | (other == own) & (group < e // size), 1, 0)
            with k.when(rank.value >= self.chosen_groups):
                keys[e] = TAKEN
        k.barrier()
