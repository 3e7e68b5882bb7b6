"""A mixture of experts: the experts' MLPs, and the weighted sum of their outputs.

Both take each token's routing, as `infer.ops.routing` describes it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from infer.kernels import Launch, Operand, Operands, Site
from infer.lang import Array, Float, Int, Schedule, round_to_int
from infer.ops.base import Floats, Op, RowKernel
from infer.ops.gating import Gating, gated
from infer.ops.matmul import dot
from infer.step import StepTable
from infer.tensor import Matrix, Rows, Scratch, Spec, Vector


@dataclass(frozen=True)
class Experts(Op):
    """Computes down · (activation(gate · x) * (up · x)) for each of a token's experts, side by side as [rank, width].

    Each matrix is a stack of `count` experts' rows. A choice of an expert that is not in the stack gives zeros.
    The optional `biases` are added to the three products. They are [expert][gate's, up's, down's].
    """

    activation: Callable[[Float], Float] | Gating
    """A function of the gate alone, or a `Gating` of both gate and up."""
    count: int
    first: int = 0
    """The number of the stack's first expert."""

    def widths(self, x: int, routing: int, *stacks: int) -> tuple[int, ...]:
        return (routing // 2 * x,)

    def sizes(self, site: Site[Experts]) -> tuple[int, int, int]:
        """How many experts a token has, the width of x, and the width inside an expert."""
        return site.inputs.routing.spec.width // 2, site.inputs.x.spec.width, site.inputs.downs.spec.columns

    def options_in_use(self, site: Site[Experts]) -> set[str]:
        optional = {"gating": isinstance(self.activation, Gating), "biases": site.inputs.biases is not None}
        return super().options_in_use(site) | {name for name, is_used in optional.items() if is_used}

    def bias_starts(self, site: Site[Experts]) -> tuple[int, int, int]:
        """Where the biases of gate, up and down start among those of one expert."""
        inner = self.sizes(site)[2]
        return 0, inner, 2 * inner

    def work(self, site: Site[Experts], positions: int) -> int:
        return 3 * math.prod(self.sizes(site))

    def traffic(self, site: Site[Experts], rows: int, positions: int) -> int:
        """The estimate assumes that each row chooses its experts at random."""
        unread = max(1 - self.sizes(site)[0] / self.count, 0) ** rows
        weight_bytes = sum(stack.spec.nbytes for stack in (site.inputs.gates, site.inputs.ups, site.inputs.downs))
        weight_bytes += 4 * site.inputs.biases.spec.width if site.inputs.biases else 0
        return super().traffic(site, rows, positions) - round(unread * weight_bytes)

    def legal(self, index: int, values: Floats) -> Floats:
        """Low numbers are favoured, so that some experts have many tokens and some have none."""
        if self.input_names[index] != "routing":
            return values
        rng = np.random.default_rng(len(values))
        chosen = values.shape[1] // 2
        total = self.count + 2 * self.first
        experts = np.argsort(rng.random((len(values), total)) * 1.6 ** np.arange(total))[:, :chosen]
        return np.hstack([rng.permuted(experts, axis=1).astype(np.float32), values[:, chosen:]])

    def shrunk(self, inputs: Sequence[Spec]) -> tuple[Op, Sequence[Spec]]:
        specs = Operands.named(inputs, self.input_names)
        most = math.lcm(256, *(stack.layout.format.weights for stack in (specs.gates, specs.ups, specs.downs)))
        width = min(specs.gates.columns, most)
        inner = min(specs.downs.columns, most)
        count = specs.routing.width // 2 + 3
        gates, ups = (Matrix(count * inner, width, stack.layout) for stack in (specs.gates, specs.ups))
        downs = Matrix(count * width, inner, specs.downs.layout)
        biases = [Vector(count * (2 * inner + width))] if specs.biases else []
        smaller = replace(self, count=count, first=min(self.first, 1))
        return smaller, [Rows(width), specs.routing, gates, ups, downs, *biases]

    def compute(
        self,
        step: StepTable,
        x: Floats,
        routing: Floats,
        gates: Floats,
        ups: Floats,
        downs: Floats,
        biases: Floats | None = None,
    ) -> list[Floats]:
        inner = downs.shape[1]
        gates, ups, downs = (stack.reshape(self.count, -1, stack.shape[1]) for stack in (gates, ups, downs))
        biases = np.zeros(self.count * (2 * inner + x.shape[1]), np.float32) if biases is None else biases
        gate_biases, up_biases, down_biases = np.split(biases.reshape(self.count, -1), [inner, 2 * inner], axis=1)
        experts = routing[:, : routing.shape[1] // 2].astype(np.intp) - self.first
        out = np.zeros((*experts.shape, x.shape[1]), np.float32)
        for (row, rank), e in np.ndenumerate(experts):
            if 0 <= e < self.count:
                hidden = gated(self.activation, gates[e] @ x[row] + gate_biases[e], ups[e] @ x[row] + up_biases[e])
                out[row, rank] = downs[e] @ hidden + down_biases[e]
        return [out.reshape(len(x), -1)]

    def launches(self, site: Site[Experts], schedule: Schedule) -> list[Launch]:
        """Both launches have a workgroup for each output of each chosen expert."""
        inputs = site.inputs
        chosen, width, inner = self.sizes(site)
        hidden = Operand("hidden", Scratch(4 * chosen * inner))
        gate_start, up_start, down_start = self.bias_starts(site)

        def stage(name: str, source: Operand[Rows | Scratch], target: Operand[Rows | Scratch], size: int) -> Launch:
            k = RowKernel(name, schedule)
            x = k.floats(source)
            routing = k.floats(inputs.routing)
            out = k.floats(target, writable=True)
            rank = k.group_x // size
            result = k.variable(0.0)

            def biased(product: Float, expert: Int, start: int) -> Float:
                if not inputs.biases:
                    return product
                return product + k.floats(inputs.biases)[expert * (2 * inner + width) + start + k.group_x % size]

            with k.row() as row:
                expert = round_to_int(routing[row, rank]) - self.first
                with k.when((expert >= 0) & (expert < self.count)):
                    output = expert * size + k.group_x % size
                    if target is hidden:
                        gate = biased(dot(k, x, row, inputs.gates, output), expert, gate_start)
                        up = biased(dot(k, x, row, inputs.ups, output), expert, up_start)
                        result.value = gated(self.activation, gate, up)
                    else:
                        result.value = biased(dot(k, x, row, inputs.downs, output, rank * inner), expert, down_start)
                with k.when(k.local == 0):
                    out[row, k.group_x] = result.value
            return k.launch(chosen * size)

        return [stage("experts_up", inputs.x, hidden, inner), stage("experts_down", hidden, site.outputs.out, width)]


@dataclass(frozen=True)
class Mix(Op):
    """Sums the outputs of `Experts` in order of rank, times their routing weights and any scale for each expert."""

    def widths(self, expert_outputs: int, routing: int, expert_scales: int = 0) -> tuple[int, ...]:
        return (expert_outputs // (routing // 2),)

    def options_in_use(self, site: Site[Mix]) -> set[str]:
        return super().options_in_use(site) | ({"factors"} if site.inputs.expert_scales else set())

    def legal(self, index: int, values: Floats) -> Floats:
        return np.abs(values).round() % 3 if self.input_names[index] == "routing" else values

    def compute(
        self, step: StepTable, expert_outputs: Floats, routing: Floats, expert_scales: Floats | None = None
    ) -> list[Floats]:
        experts, weights = np.split(routing, 2, axis=-1)
        weights = weights if expert_scales is None else weights * expert_scales[experts.astype(np.intp)]
        return [(expert_outputs.reshape(*weights.shape, -1) * weights[..., None]).sum(axis=1)]

    def weights(self, site: Site[Mix], inputs: Operands[Array], row: Int) -> list[Float]:
        """Traces what each of a row's chosen experts is multiplied by."""
        chosen = site.inputs.routing.spec.width // 2
        weights = [inputs.routing[row, chosen + rank] for rank in range(chosen)]
        if inputs.expert_scales:
            for rank in range(chosen):
                weights[rank] *= inputs.expert_scales[round_to_int(inputs.routing[row, rank])]
        return weights

    def launches(self, site: Site[Mix], schedule: Schedule) -> list[Launch]:
        k = RowKernel("mix", schedule)
        out = k.floats(site.outputs.out, writable=True)
        inputs = k.bind(site.inputs)
        width = site.outputs.out.spec.width
        with k.row() as row:
            weights = self.weights(site, inputs, row)
            for i in k.columns(width):
                terms = (inputs.expert_outputs[row, rank * width + i] * weight for rank, weight in enumerate(weights))
                out[row, i] = sum(terms)
        return [k.launch(k.groups_for(width))]
