"""A mixture of experts, routed on the device.

A *choice* is one of a token's experts, and is numbered token · chosen + rank. `Experts` is two matmuls that have a row
of output for each choice, so it runs on the usual matmul kernels. Only their tiles of tokens differ: if few choices
meet at an expert each is a tile by itself, and otherwise a first launch sorts them into tiles that share an expert.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from infer.gpu.matmul import MatmulProblem, TokenTile, TokenTiling
from infer.kernels import Launch, Operand, PerRows, Site
from infer.lang import Array, Element, Int, Schedule, minimum, round_to_int, where
from infer.ops import Experts, RowKernel
from infer.tensor import Scratch


def projections(site: Site[Experts], tiling: TokenTiling) -> tuple[MatmulProblem, MatmulProblem]:
    """The gated up projection, and the down projection, whose input has outliers that int8 would round too coarsely."""
    chosen, _, inner = site.op.sizes(site)
    hidden = Operand("hidden", Scratch(4 * chosen * inner))
    inputs = site.inputs
    problem = partial(MatmulProblem, tokens=tiling, max_rows=site.max_rows, experts=site.op.count, biases=inputs.biases)
    gate_start, up_start, down_start = site.op.bias_starts(site)
    up = problem(
        inputs.x,
        [inputs.gates, inputs.ups],
        [hidden],
        activation=site.op.activation,
        rows_per_vector=chosen,
        bias_starts=(gate_start, up_start),
    )
    return up, problem(hidden, [inputs.downs], site.outputs, bias_starts=(down_start,))


def is_worth_sorting(site: Site[Experts]) -> bool:
    """Whether so many choices meet at an expert that reading it once for all of them repays a launch."""
    return site.max_rows > 1 and 2 * site.max_rows * site.op.sizes(site)[0] >= site.op.count


def is_sparse(site: Site[Any]) -> bool:
    """Whether these are experts with so few tokens each that the matvec serves them, and larger tiles are empty."""
    return isinstance(site.op, Experts) and site.max_rows * site.op.sizes(site)[0] <= 4 * site.op.count


def _expert(op: Experts, routing: Array, row: Int, rank: Int) -> Int:
    """The index in the stack of a choice's expert. All that are not in the stack count as one more, after the last."""
    expert = round_to_int(routing[row, rank]) - op.first
    return where(expert < 0, op.count, minimum(expert, op.count))


class ByChoice(TokenTiling):
    """A tile for each choice: ranks along x, and tokens along y."""

    def __init__(self, site: Site[Experts]) -> None:
        self._site = site
        self.size = 1
        self.grid = site.op.sizes(site)[0], PerRows()

    def tile(self, k: RowKernel, x: Int) -> TokenTile:
        chosen = self.grid[0]
        expert = _expert(self._site.op, k.floats(self._site.inputs.routing), k.group_y, x)
        return TokenTile(k.group_y * chosen + x, k.step.rows * chosen, expert=expert)


class ByExpert(TokenTiling):
    """Tiles of one expert's choices. Their table is (first, end, expert) for each tile, then the sorted choices.

    Expert e, whose choices lie from `start` to `end` in that order, owns the tiles from start // size + e to
    end // size + e. Those are always enough and overlap nobody's, so no expert needs to know the others' counts.
    """

    def __init__(self, site: Site[Experts], min_size: int, max_size: int) -> None:
        self._site = site
        self._chosen = site.op.sizes(site)[0]
        choices = site.max_rows * self._chosen
        # A tile holds 1.5 times an expert's average, because a second tile reads all the weights a second time.
        self.size = min(max(1 << (3 * choices // (2 * site.op.count)).bit_length(), min_size), max_size)
        self._tiles = choices // self.size + site.op.count + 1
        self._table = Operand("tiles", Scratch(4 * -(-(3 * self._tiles + choices) // site.max_rows)))
        self.grid = self._tiles, 1

    def tile(self, k: RowKernel, x: Int) -> TokenTile:
        table = k.buffer(self._table, Element.I32)
        return TokenTile(table[3 * x], table[3 * x + 1], lambda i: table[3 * self._tiles + i], table[3 * x + 2])

    def sort(self, schedule: Schedule) -> Launch:
        """A counting sort with a workgroup for each expert. Every invocation counts some choices, then places them."""
        k = RowKernel("sort_choices", schedule)
        op = self._site.op
        routing = k.floats(self._site.inputs.routing)
        table = k.buffer(self._table, Element.I32, writable=True)
        expert = k.group_x
        counts = k.shared(2 * k.workgroup, Element.I32)

        def expert_of(choice: Int) -> Int:
            return _expert(op, routing, choice // self._chosen, choice % self._chosen)

        lower, equal = (k.variable(0) for _ in range(2))
        for choice in k.spread(k.step.rows * self._chosen):
            other = expert_of(choice)
            lower.value += where(other < expert, 1, 0)
            equal.value += where(other == expert, 1, 0)
        for i, own_count in enumerate([lower.value, equal.value]):
            counts[2 * k.local + i] = own_count
        k.barrier()

        start, total, earlier = (k.variable(0) for _ in range(3))
        for other in k.loop(0, k.workgroup):
            count = counts[2 * other + 1]
            start.value += counts[2 * other]
            total.value += count
            earlier.value += where(other < k.local, count, 0)
        for choice in k.spread(k.step.rows * self._chosen):
            with k.when(expert_of(choice) == expert):
                table[3 * self._tiles + start.value + earlier.value] = choice
                earlier.value += 1

        first_tile = start.value // self.size + expert
        end = start.value + total.value
        # The last workgroup also empties the tiles that a short step leaves over.
        for n in k.spread(where(expert == op.count, self._tiles, end // self.size + expert + 1) - first_tile):
            for field, value in enumerate((start.value + n * self.size, end, expert)):
                table[3 * (first_tile + n) + field] = value
        return replace(k.launch(), grid=(op.count + 1, 1))
