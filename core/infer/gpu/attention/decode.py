"""Attention for a tile of one token, which memory limits.

For each block, a workgroup issues all its loads of keys and of values before it uses any. In the product with the keys,
an invocation has one key, and a part of its runs of dimensions. In the product with the values, it has one run of a few
keys. Every load serves all the tile's heads.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from infer.gpu.attention.join import merge, merge_factors
from infer.gpu.attention.pages import RUN, FloatPages, open_pages, spread_once
from infer.gpu.attention.prepare import NewHeads
from infer.gpu.attention.softmax import NO_MAX, OnlineSoftmax, floor_power_of_two, read_floats
from infer.gpu.attention.tile import STATISTICS, AttentionProblem, Tile, bind_partials
from infer.gpu.attention.work import TileShape
from infer.kernels import Launch, Site
from infer.lang import Array, Float, Int, Schedule, fma, minimum, where
from infer.ops import Attend, RowKernel
from infer.ops.kv_quantization import QuantizedPages
from infer.tensor import PAGE


def decode_shape(op: Attend, workgroup: int, queries: int, loads: int) -> TileShape:
    """Tiles of up to so many `queries`, and blocks of which each invocation loads up to `loads` runs of keys."""
    keys = min(floor_power_of_two(loads * workgroup * RUN // op.head_dim), PAGE, workgroup)
    queries = min(queries, workgroup // 4)
    return TileShape(TileShape.of(op, queries, keys).heads, 1, keys)


def listed_decode(problem: AttentionProblem, schedule: Schedule) -> Launch:
    """The kernel for the work list's tiles of one token."""
    k = RowKernel(problem.name, schedule)
    cache = open_pages(k, problem.site)
    with problem.tile(k) as tile:
        decode = _Decode(tile, cache)
        tile.stage_queries(decode.queries, tile.shape.heads, tile.op.head_dim)
        k.barrier()
        decode.attend(tile.start, tile.end)
        for query, row_max, row_sum in decode.results():
            for write in tile.outputs(query, row_max, row_sum, k.local == 0):
                for i, totals in decode.totals():
                    write(i, totals)
    return problem.launch(k)


@dataclass(frozen=True)
class FixedSplits:
    """Splits that follow from a row's position alone, and so need no work list. Nor do its bits depend on the step.

    If `serial`, one workgroup takes a row's splits in turn and merges them as `join` would, into a single slot.
    """

    site: Site[Attend]
    shape: TileShape
    max_splits: int
    serial: bool

    @property
    def row_slots(self) -> int:
        return 1 if self.serial else self.max_splits

    @property
    def slots(self) -> int:
        return self.site.max_rows * self.row_slots

    def splits_of(self, k: RowKernel, row: Int) -> tuple[Int, Int, Int]:
        """For `join`."""
        blocks = self.shape.blocks(self.site.op, k.step, row, 1)[1]
        return row * self.row_slots, 1, 1 if self.serial else self._count_splits(blocks)

    def launch(self, schedule: Schedule, *, stores: bool) -> Launch:
        """With `stores`, the one workgroup that reads a lone token's own key appends it to the cache first."""
        op = self.site.op
        k = RowKernel("attention_decode", schedule)
        cache = open_pages(k, self.site, writable=stores)
        partials = bind_partials(k, self.site, self.slots, writable=True)
        head_groups = op.heads // self.shape.heads
        own_split = k.group_x // head_groups
        tile = Tile(k, op, self.shape, minimum(k.group_y, k.step.rows - 1))
        splits = self._count_splits(tile.blocks)
        with k.when((k.group_y < k.step.rows) & (own_split < splits)):
            decode = _Decode(tile, cache, pins_loads=stores)
            new = NewHeads(k, self.site, self.shape.heads, tile.row, tile.first_head, queries=True, key=stores)
            new.stage_queries(decode.queries)
            if stores:
                with k.when(own_split == splits - 1):
                    cache.store(tile.row, tile.kv_head, *new.key_and_value())
            k.barrier(buffers=stores)
            slot = tile.row * self.row_slots + own_split
            if self.serial:
                _merge_splits_in_turn(decode, splits, partials, slot)
            else:
                decode.attend(*tile.keys_of(own_split, splits))
                for query, row_max, row_sum in decode.results():
                    at = tile.head(query) * (op.head_dim + STATISTICS)
                    for i, totals in decode.totals():
                        partials.store2(slot, at + i, totals)
                    with k.when(k.local == 0):
                        partials.store2(slot, at + op.head_dim, [row_max, row_sum])
        return k.launch(head_groups * self.row_slots)

    def _count_splits(self, blocks: Int) -> Int:
        # A split reads at least twice the bytes that it leaves as partial results.
        shortest = -(-2 * self.shape.heads // self.shape.keys)
        return minimum((blocks + (shortest - 1)) // shortest, self.max_splits)


def _merge_splits_in_turn(decode: _Decode, splits: Int, partials: Array, slot: Int) -> None:
    """An invocation reads back only the accumulators that it wrote itself, and keeps the statistics in registers."""
    tile = decode.tile
    k = tile.k
    dim = tile.op.head_dim
    merged = [(k.variable(NO_MAX), k.variable(0.0)) for _ in range(tile.shape.heads)]
    for split in k.loop(0, splits):
        decode.reset()
        decode.attend(*tile.keys_of(split, splits))
        for query, row_max, row_sum in decode.results():
            merged_max, merged_sum = merged[query]
            merged_max.value, old_factor, factor = merge_factors(merged_max.value, row_max)
            merged_sum.value = merge(merged_sum.value, old_factor, row_sum, factor)
            at = tile.head(query) * (dim + STATISTICS)
            for i, totals in decode.totals():
                olds = [where(split > 0, partials[slot, at + i + n], 0.0) for n in range(len(totals))]
                news = [merge(old, old_factor, total, factor) for old, total in zip(olds, totals, strict=True)]
                partials.store2(slot, at + i, news)
            with k.when(k.local == 0):
                partials.store2(slot, at + dim, [merged_max.value, merged_sum.value])


class _Decode:
    """Traces the walk over a split, once its queries lie end to end in `queries`.

    A compiler likes to move the loads of values down, behind the wait for the keys. With `pins_loads` a barrier stops
    that, which works only if the cache is bound as writable.
    """

    def __init__(self, tile: Tile, cache: FloatPages | QuantizedPages, *, pins_loads: bool = False) -> None:
        self._pins_loads = pins_loads
        self.tile = tile
        self._k = k = tile.k
        self._cache = cache
        self._count = count = tile.shape.heads
        self._keys = tile.shape.keys
        self._runs = tile.op.head_dim // RUN
        self._parts = min(k.workgroup // self._keys, self._runs)
        self._key_lanes = min(floor_power_of_two(k.workgroup // self._runs), self._keys)
        self.queries = k.shared(count * tile.op.head_dim)
        # It holds each part's products with the keys, and at the end each invocation's accumulators.
        self._exchange = k.shared(max(count, RUN) * k.workgroup)
        self._weights = k.shared(count * self._keys)
        self._statistics = k.shared(3 * count)
        self._softmax = OnlineSoftmax(tile, count)
        self._accumulators = [[k.variable(0.0) for _ in range(RUN)] for _ in range(count)]

    def reset(self) -> None:
        self._softmax.reset()
        for accumulators in self._accumulators:
            for accumulator in accumulators:
                accumulator.value = 0.0

    def attend(self, start: Int, end: Int) -> None:
        k = self._k
        tile = self.tile
        # An invocation that is left over repeats another's loads, and its results are not read.
        runs = [k.local // self._keys + run for run in range(0, self._runs, self._parts)]
        dims = [minimum(run, self._runs - 1) * RUN for run in runs]
        own_values = self._keys // self._key_lanes
        first_value = minimum(k.local // self._runs, self._key_lanes - 1) * own_values
        for block in k.loop(start, end, self._keys):
            page = tile.page(block)
            key_slot = tile.slot(block, k.local % self._keys)
            keys = [self._cache.fetch_key(page, tile.kv_head, key_slot, i) for i in dims]
            value_slots = [tile.slot(block, first_value + n) for n in range(own_values)]
            values = [self._cache.fetch_value(page, tile.kv_head, at, k.local % self._runs * RUN) for at in value_slots]
            if self._pins_loads:
                k.barrier()
            self._multiply_keys(keys, runs, dims)
            k.barrier()
            self._weigh(block)
            k.barrier()
            self._add_values([widen() for widen in values], first_value)

    def results(self) -> Iterator[tuple[int, Float, Float]]:
        """Each query with its `row_max` and `row_sum`. While it is the current one, `totals` gives its accumulators."""
        k = self._k
        softmax = self._softmax
        row_sum = softmax.row_sum()
        with k.when(softmax.is_active & (softmax.lane == 0)):
            self._statistics[self._count + softmax.query] = softmax.row_max.value
            self._statistics[2 * self._count + softmax.query] = row_sum
        for query, accumulators in enumerate(self._accumulators):
            for n in range(0, RUN, 4):
                self._exchange.store4(0, RUN * k.local + n, [each.value for each in accumulators[n : n + 4]])
            k.barrier()
            yield query, self._statistics[self._count + query], self._statistics[2 * self._count + query]
            k.barrier()

    def totals(self) -> Iterator[tuple[Int, list[Float]]]:
        """A loop over pairs of dimensions, with their accumulators summed over the invocations that have them."""
        dim = self.tile.op.head_dim
        for pair in spread_once(self._k, dim // 2):
            totals = [self._k.variable(0.0) for _ in range(2)]
            for at in self._k.loop(0, self._key_lanes * dim, dim):
                for n, total in enumerate(totals):
                    total.value += self._exchange[at + 2 * pair + n]
            yield 2 * pair, [total.value for total in totals]

    def _multiply_keys(
        self, keys: Sequence[Callable[[], list[Float]]], runs: Sequence[Int], dims: Sequence[Int]
    ) -> None:
        k = self._k
        dots: list[Float] = [0.0] * self._count
        for n, (widen, run, i) in enumerate(zip(keys, runs, dims, strict=True)):
            key = widen()
            exists = (n + 1) * self._parts <= self._runs or run < self._runs
            for q in range(self._count):
                at = q * self.tile.op.head_dim + i
                dot = dots[q]
                for x, y in zip(key, read_floats(self.queries, at, RUN), strict=True):
                    dot = fma(x, y, dot)
                dots[q] = where(exists, dot, dots[q])
        for q, dot in enumerate(dots):
            self._exchange[q * k.workgroup + k.local] = dot

    def _weigh(self, block: Int) -> None:
        k = self._k
        softmax = self._softmax

        def dot(key: Int) -> Float:
            at = softmax.query * k.workgroup + key
            return functools.reduce(operator.add, (self._exchange[at + n * self._keys] for n in range(self._parts)))

        dots = [[dot(start + n) for n in range(softmax.width)] for start in softmax.starts]
        weights, rescale = softmax.update(block, dots)
        with k.when(softmax.is_active):
            for start, run in zip(softmax.starts, weights, strict=True):
                for n, weight in enumerate(run):
                    self._weights[softmax.query * self._keys + start + n] = weight
            with k.when(softmax.lane == 0):
                self._statistics[softmax.query] = rescale

    def _add_values(self, values: Sequence[Sequence[Float]], first: Int) -> None:
        for q, accumulators in enumerate(self._accumulators):
            weights = read_floats(self._weights, q * self._keys + first, len(values))
            rescale = self._statistics[q]
            for i, accumulator in enumerate(accumulators):
                total = accumulator.value * rescale
                for value, weight in zip(values, weights, strict=True):
                    total = fma(value[i], weight, total)
                accumulator.value = total
