"""A mixture of experts, routed on the device.

A *choice* is one of a token's experts, and is numbered token · chosen + rank. `Experts` is two products that have a row
of output for each choice, so it runs on the kernels of any product. Only their batches differ: for a few tokens each
choice is one by itself, and for many a first launch sorts the choices into tiles that share an expert.
"""

from __future__ import annotations

from infer.gpu.products import Batch, Batching, Product
from infer.kernels import Launch, Operand, PerRows, Site
from infer.lang import Array, Element, Float, Int, Schedule, bits_of, exp, maximum, minimum, round_to_int, where
from infer.ops import Experts, Route, RowKernel
from infer.ops.elementwise import sigmoid
from infer.tensor import Scratch

_LARGEST, _NOBODY = 3.0e38, -3.4e38


def products(site: Site[Experts], batching: Batching) -> tuple[Product, Product]:
    """The second must not get int8 activations: a gated product has outliers, which make their rounding too coarse."""
    op, (x, _, gates, ups, downs), (chosen, _, inner) = site.op, site.inputs, site.op.sizes(site)
    hidden = Operand("hidden", Scratch(4 * chosen * inner))
    return (
        Product(x, [gates, ups], [hidden], batching, site.max_rows, op.activation, op.count, uses=chosen),
        Product(hidden, [downs], site.outputs, batching, site.max_rows, experts=op.count),
    )


def _expert(op: Experts, routing: Array, row: Int, rank: Int) -> Int:
    """Its place in the stack. All that are not in it count as one more, after the last."""
    expert = round_to_int(routing[row, rank]) - op.first
    return where(expert < 0, op.count, minimum(expert, op.count))


class ByChoice:
    """A batch for each choice: ranks along x, and tokens along y."""

    size = 1

    def __init__(self, site: Site[Experts]) -> None:
        self._site, self._chosen = site, site.op.sizes(site)[0]
        self.grid = self._chosen, PerRows()

    def batch(self, k: RowKernel, x: Int) -> Batch:
        expert = _expert(self._site.op, k.floats(self._site.inputs[1]), k.group_y, x)
        return Batch(k.group_y * self._chosen + x, k.step.rows * self._chosen, expert=expert)


class ByExpert:
    """Batches of one expert's choices. Their table is (first, end, expert) for each tile, then the sorted choices.

    Expert e, whose choices lie from `start` to `end` in that order, owns the tiles from start // size + e to
    end // size + e. Those are always enough and overlap nobody's, so no expert needs to know the others' counts.
    """

    def __init__(self, site: Site[Experts], least: int, most: int) -> None:
        self._site, self._chosen = site, site.op.sizes(site)[0]
        choices = site.max_rows * self._chosen
        # Room for half as many again as an expert has on average: a second tile reads all the weights a second time.
        self.size = min(max(1 << (3 * choices // (2 * site.op.count)).bit_length(), least), most)
        self._tiles = choices // self.size + site.op.count + 1
        self._table = Operand("tiles", Scratch(4 * -(-(3 * self._tiles + choices) // site.max_rows)))
        self.grid = self._tiles, 1

    def batch(self, k: RowKernel, x: Int) -> Batch:
        table = k.buffer(self._table, Element.I32)
        return Batch(table[3 * x], table[3 * x + 1], lambda place: table[3 * self._tiles + place], table[3 * x + 2])

    def sort(self, schedule: Schedule) -> Launch:
        """A counting sort with a workgroup for each expert. Every invocation counts some choices, then places them."""
        k, op, chosen = RowKernel("sort_choices", schedule), self._site.op, self._chosen
        routing, table = k.floats(self._site.inputs[1]), k.buffer(self._table, Element.I32, writable=True)
        expert, counts = k.group_x, k.shared(2 * k.workgroup, Element.I32)

        lower, ours = k.variable(0), k.variable(0)
        for choice in k.spread(k.step.rows * chosen):
            theirs = _expert(op, routing, choice // chosen, choice % chosen)
            lower.value += where(theirs < expert, 1, 0)
            ours.value += where(theirs == expert, 1, 0)
        counts[2 * k.local], counts[2 * k.local + 1] = lower.value, ours.value
        k.barrier()

        start, total, earlier = (k.variable(0) for _ in range(3))
        for other in k.loop(0, k.workgroup):
            count = counts[2 * other + 1]
            start.value += counts[2 * other]
            total.value += count
            earlier.value += where(other < k.local, count, 0)
        for choice in k.spread(k.step.rows * chosen):
            with k.when(_expert(op, routing, choice // chosen, choice % chosen) == expert):
                table[3 * self._tiles + start.value + earlier.value] = choice
                earlier.value += 1

        first_tile, end = start.value // self.size + expert, start.value + total.value
        # The last workgroup also empties the tiles that a short step leaves over.
        for n in k.spread(where(expert == op.count, self._tiles, end // self.size + expert + 1) - first_tile):
            for field, value in enumerate((start.value + n * self.size, end, expert)):
                table[3 * (first_tile + n) + field] = value
        return Launch(k, tuple(memory.key for memory in k.parameters), (op.count + 1, 1))


def route(site: Site[Route], schedule: Schedule) -> list[Launch]:
    """An expert's rank is the number of those that beat it, so all the ranks are found at once."""
    k, op, count = RowKernel("route", schedule), site.op, site.inputs[0].spec.width
    (logits, *bias), out = map(k.floats, site.inputs), k.floats(site.outputs[0], writable=True)
    padded = -(-count // 4) * 4
    merits, weights = k.shared(padded), k.shared(op.chosen)
    with k.row() as row:
        if not op.sigmoid:
            largest, powers = k.variable(-_LARGEST), k.variable(0.0)
            for e in k.spread(count):
                largest.value = maximum(largest.value, logits[row, e])
            top = k.reduce("max", largest.value)
            for e in k.spread(count):
                powers.value += exp(logits[row, e] - top)
            whole = k.reduce("add", powers.value)

        def score(e: Int) -> Float:
            return sigmoid(logits[row, e]) if op.sigmoid else exp(logits[row, e] - top) / whole

        for place in k.spread(padded):
            e = minimum(place, count - 1)
            merit = score(e) + bias[0][e] if bias else logits[row, e]
            # A NaN compares with nothing, so it would share a rank.
            merit = where(bits_of(merit) & 0x7FFFFFFF > 0x7F800000, _LARGEST, maximum(merit, -_LARGEST))
            merits[place] = where(place < count, merit, _NOBODY)
        k.barrier()
        for e in k.spread(count):
            merit, rank = merits[e], k.variable(0)
            for at in k.loop(0, padded, 4):
                for n, other in enumerate(merits.load4(0, at)):
                    rank.value += where((other > merit) | (other == merit) & (at + n < e), 1, 0)
            with k.when(rank.value < op.chosen):
                out[row, rank.value], weights[rank.value] = e, score(e)
        k.barrier()
        total = sum(weights[n] for n in range(op.chosen)) + op.eps if op.normalize else 1.0
        for place in k.spread(op.chosen):
            out[row, op.chosen + place] = weights[place] / total * op.scale
    return [k.launch()]
