"""A mixture of experts: who is chosen, what each of them says, and the weighted sum.

A token's *routing* is the numbers of its experts, best first and as floats, and then their weights.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from infer.kernels import Launch, Operand, Site
from infer.lang import Float, Int, Schedule, bits_of, exp, maximum, round_to_int, where
from infer.ops.base import Floats, Op, RowKernel
from infer.ops.elementwise import sigmoid
from infer.ops.matmul import dot
from infer.step import StepTable
from infer.tensor import Matrix, Rows, Scratch, Spec

_TAKEN, _LARGEST = -3.4e38, 3.0e38


@dataclass(frozen=True)
class Route(Op):
    """(logits), or (logits, bias), to a routing. The bias decides who is chosen, never how much they count.

    Ties go to the lower number. Whatever the logits hold, the numbers are those of distinct experts.
    """

    input_names = ("logits", "bias")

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
        return super().options_in_use(site) | ({"bias"} if len(site.inputs) > 1 else set())

    def compute(self, step: StepTable, *inputs: Floats) -> list[Floats]:
        logits, *bias = inputs
        powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
        scores = sigmoid(logits) if self.sigmoid else powers / powers.sum(axis=-1, keepdims=True)
        experts = np.argsort(-(scores + bias[0] if bias else logits), kind="stable")[:, : self.chosen]
        weights = np.take_along_axis(scores, experts, axis=-1)
        if self.normalize:
            weights /= weights.sum(axis=-1, keepdims=True) + self.eps
        return [np.hstack([experts.astype(np.float32), weights * self.scale])]

    def comparable(self, site: Site[Route], values: Floats) -> Floats:
        """A weight for each expert, and one more for numbers that are none."""
        count, numbers = site.inputs[0].spec.width, values[:, : self.chosen]
        experts = np.where(np.isin(numbers, range(count)), numbers, count).astype(np.intp)
        weights = np.zeros((len(values), count + 1), np.float32)
        np.add.at(weights, (np.arange(len(values))[:, None], experts), values[:, self.chosen :])
        return weights

    def launches(self, site: Site[Route], schedule: Schedule) -> list[Launch]:
        """An element is read and written by one invocation only, until the barrier."""
        k, count = RowKernel("route", schedule), site.inputs[0].spec.width
        (logits, *bias), out = map(k.floats, site.inputs), k.floats(site.outputs[0], writable=True)
        merits, scores, experts = k.shared(count), k.shared(count), k.shared(self.chosen)

        def reduced(op: str, start: Float, term: Callable[[Int], Float]) -> Float:
            result = k.variable(start)
            for e in k.spread(count):
                result.value = maximum(result.value, term(e)) if op == "max" else result.value + term(e)
            return k.reduce("max" if op == "max" else "add", result.value)

        with k.row() as row:
            if not self.sigmoid:
                top = reduced("max", -_LARGEST, lambda e: logits[row, e])
                whole = reduced("add", 0.0, lambda e: exp(logits[row, e] - top))
            for e in k.spread(count):
                scores[e] = score = sigmoid(logits[row, e]) if self.sigmoid else exp(logits[row, e] - top) / whole
                merit = score + bias[0][e] if bias else logits[row, e]
                merits[e] = where(bits_of(merit) & 0x7FFFFFFF > 0x7F800000, _LARGEST, maximum(merit, -_LARGEST))
            for rank in k.loop(0, self.chosen):
                best = reduced("max", _TAKEN, merits.__getitem__)
                expert = -reduced("max", 1 - count, lambda e, best=best: where(merits[e] == best, -e, 1 - count))  # type: ignore[misc]
                with k.when(k.local == expert % k.workgroup):
                    merits[expert], experts[rank] = _TAKEN, expert
            k.barrier()
            weights = [scores[round_to_int(experts[rank])] for rank in range(self.chosen)]
            total = sum(weights) + self.eps if self.normalize else 1.0
            for rank in k.spread(self.chosen):
                weight = scores[round_to_int(experts[rank])] / total * self.scale
                out[row, rank], out[row, self.chosen + rank] = experts[rank], weight
        return [k.launch()]


@dataclass(frozen=True)
class Experts(Op):
    """(x, routing, gates, ups, downs) to [rank, width]: down · (activation(gate · x) * (up · x)) for each choice.

    Each matrix is a stack of `count` experts' rows. A choice of an expert that is not in the stack gives zeros.
    """

    input_names = ("x", "routing", "gates", "ups", "downs")

    activation: Callable[[Float], Float]
    count: int
    first: int = 0
    """The number of the stack's first expert."""

    def widths(self, *inputs: int) -> tuple[int, ...]:
        return (inputs[1] // 2 * inputs[0],)

    def sizes(self, site: Site[Experts]) -> tuple[int, int, int]:
        """How many experts a token has, the width of x, and the width inside an expert."""
        return site.inputs[1].spec.width // 2, site.inputs[0].spec.width, site.inputs[4].spec.columns

    def work(self, site: Site[Experts], positions: int) -> int:
        return 3 * math.prod(self.sizes(site))

    def traffic(self, site: Site[Experts], rows: int, positions: int) -> int:
        """As if each row chose its experts at random."""
        unread = max(1 - self.sizes(site)[0] / self.count, 0) ** rows
        return super().traffic(site, rows, positions) - round(unread * sum(s.spec.nbytes for s in site.inputs[2:]))

    def legal(self, index: int, values: Floats) -> Floats:
        """Low numbers are favoured, so that some experts have many tokens and some have none."""
        if index != 1:
            return values
        rng, chosen, known = np.random.default_rng(len(values)), values.shape[1] // 2, self.count + 2 * self.first
        experts = np.argsort(rng.random((len(values), known)) * 1.6 ** np.arange(known))[:, :chosen]
        return np.hstack([rng.permuted(experts, axis=1).astype(np.float32), values[:, chosen:]])

    def shrunk(self, inputs: Sequence[Spec]) -> tuple[Op, Sequence[Spec]]:
        _, routing, gate, up, down = inputs
        assert isinstance(routing, Rows) and isinstance(gate, Matrix) and isinstance(up, Matrix)
        assert isinstance(down, Matrix)
        most = math.lcm(256, *(matrix.layout.format.weights for matrix in (gate, up, down)))
        width, inner, count = min(gate.columns, most), min(down.columns, most), routing.width // 2 + 3
        stacks = [Matrix(count * inner, width, m.layout) for m in (gate, up)] + [
            Matrix(count * width, inner, down.layout)
        ]
        return replace(self, count=count, first=min(self.first, 1)), [Rows(width), routing, *stacks]

    def compute(self, step: StepTable, *inputs: Floats) -> list[Floats]:
        x, routing, *stacks = inputs
        gates, ups, downs = (stack.reshape(self.count, -1, stack.shape[1]) for stack in stacks)
        experts = routing[:, : routing.shape[1] // 2].astype(np.intp) - self.first
        out = np.zeros((*experts.shape, x.shape[1]), np.float32)
        for (row, rank), e in np.ndenumerate(experts):
            if 0 <= e < self.count:
                out[row, rank] = downs[e] @ (self.activation(gates[e] @ x[row]) * (ups[e] @ x[row]))
        return [out.reshape(len(x), -1)]

    def launches(self, site: Site[Experts], schedule: Schedule) -> list[Launch]:
        """A workgroup for each output of each choice, in both launches."""
        x, routing, gates, ups, downs = site.inputs
        chosen, width, inner = self.sizes(site)
        hidden = Operand("hidden", Scratch(4 * chosen * inner))

        def stage(name: str, source: Operand[Rows | Scratch], target: Operand[Rows | Scratch], size: int) -> Launch:
            k = RowKernel(name, schedule)
            inputs, experts, out = k.floats(source), k.floats(routing), k.floats(target, writable=True)
            rank, result = k.group_x // size, k.variable(0.0)
            with k.row() as row:
                expert = round_to_int(experts[row, rank]) - self.first
                with k.when((expert >= 0) & (expert < self.count)):
                    output = expert * size + k.group_x % size
                    if source is x:
                        gate, up = (dot(k, inputs, row, stack, output) for stack in (gates, ups))
                        result.value = self.activation(gate) * up
                    else:
                        result.value = dot(k, inputs, row, downs, output, rank * inner)
                with k.when(k.local == 0):
                    out[row, k.group_x] = result.value
            return k.launch(chosen * size)

        return [stage("experts_up", x, hidden, inner), stage("experts_down", hidden, site.outputs[0], width)]


@dataclass(frozen=True)
class Mix(Op):
    """(what `Experts` gives, routing) to the weighted sum, in order of rank. A third input has a factor per expert."""

    input_names = ("expert_outputs", "routing", "expert_scales")

    def widths(self, *inputs: int) -> tuple[int, ...]:
        return (inputs[0] // (inputs[1] // 2),)

    def options_in_use(self, site: Site[Mix]) -> set[str]:
        return super().options_in_use(site) | ({"factors"} if len(site.inputs) > 2 else set())

    def legal(self, index: int, values: Floats) -> Floats:
        return np.abs(values).round() % 3 if index == 1 else values

    def compute(self, step: StepTable, *inputs: Floats) -> list[Floats]:
        outputs, routing, *factors = inputs
        experts, weights = np.split(routing, 2, axis=-1)
        weights = weights * factors[0][experts.astype(np.intp)] if factors else weights
        return [(outputs.reshape(*weights.shape, -1) * weights[..., None]).sum(axis=1)]

    def launches(self, site: Site[Mix], schedule: Schedule) -> list[Launch]:
        k, width, chosen = RowKernel("mix", schedule), site.outputs[0].spec.width, site.inputs[1].spec.width // 2
        (outputs, routing, *factors), out = map(k.floats, site.inputs), k.floats(site.outputs[0], writable=True)
        with k.row() as row:
            weights = [routing[row, chosen + rank] for rank in range(chosen)]
            if factors:
                weights = [w * factors[0][round_to_int(routing[row, rank])] for rank, w in enumerate(weights)]
            for i in k.columns(width):
                out[row, i] = sum(outputs[row, rank * width + i] * weight for rank, weight in enumerate(weights))
        return [k.launch(k.groups_for(width))]
