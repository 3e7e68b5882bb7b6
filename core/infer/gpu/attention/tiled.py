"""Attention for many tokens, without matrix units.

In the product with the keys, an invocation has a few keys and a few queries. In the product with the values, it has one
run of dimensions of a few queries. Keys and values come straight from their page, since the invocations that share one
load it at the same time. Queries and scores lie in workgroup memory.
"""

from __future__ import annotations

from infer.gpu.attention.pages import RUN, open_pages
from infer.gpu.attention.softmax import OnlineSoftmax, floor_power_of_two, read_floats
from infer.gpu.attention.tile import AttentionProblem, ListedTile
from infer.kernels import Launch
from infer.lang import Int, Schedule, fma, minimum
from infer.ops import Attend, RowKernel

_PADDING = 4
"""Spare floats after each row in workgroup memory, which put neighbouring rows in different banks."""


def tiled_bytes(op: Attend, workgroup: int, queries: int, keys: int) -> int:
    """The workgroup memory that the kernel takes."""
    return 4 * (queries * (op.head_dim + keys + 2 * _PADDING + 3) + workgroup)


def tiled_attention(problem: AttentionProblem, schedule: Schedule, queries: int) -> Launch:
    """`queries` is a power of two, and a block has at least a score for each invocation."""
    k = RowKernel(problem.name, schedule)
    with problem.tile(k) as tile:
        kernel = _Tiled(problem, tile, queries)
        k.barrier()
        for block in k.loop(tile.start, tile.end, tile.shape.keys):
            page = tile.page(block)
            kernel.multiply_keys(page, block)
            k.barrier()
            kernel.weigh(block)
            k.barrier()
            kernel.add_values(page, block)
            k.barrier()
        kernel.write()
    return problem.launch(k)


class _Tiled:
    """Traces the phases of the kernel."""

    def __init__(self, problem: AttentionProblem, tile: ListedTile, count: int) -> None:
        self._k = k = tile.k
        self._tile = tile
        self._cache = open_pages(k, problem.site)
        self._count = count
        self._keys = tile.shape.keys
        self._runs = tile.op.head_dim // RUN
        self._query_stride = tile.op.head_dim + _PADDING
        self._score_stride = self._keys + _PADDING
        self._queries = k.shared(count * self._query_stride)
        self._scores = k.shared(count * self._score_stride)
        self._statistics = k.shared(3 * count)
        self._softmax = OnlineSoftmax(tile, count)
        groups = min(floor_power_of_two(k.workgroup // self._runs), count)
        self._has_values = k.local < groups * self._runs
        self._own_dims = k.local % self._runs * RUN
        self._own_queries = [minimum(k.local // self._runs, groups - 1) + q for q in range(0, count, groups)]
        self._accumulators = [[k.variable(0.0) for _ in range(RUN)] for _ in self._own_queries]
        tile.stage_queries(self._queries, count, self._query_stride)

    def multiply_keys(self, page: Int, block: Int) -> None:
        k = self._k
        groups = max(self._count // 8, k.workgroup // self._keys)
        key_lanes = k.workgroup // groups
        queries = [k.local // key_lanes + q for q in range(0, self._count, groups)]
        keys = [k.local % key_lanes + key for key in range(0, self._keys, key_lanes)]
        slots = [self._tile.slot(block, key) for key in keys]
        dots = [[k.variable(0.0) for _ in keys] for _ in queries]
        for i in k.loop(0, self._tile.op.head_dim, RUN):
            fetched = [self._cache.fetch_key(page, self._tile.kv_head, slot, i) for slot in slots]
            runs = [widen() for widen in fetched]
            for query, row in zip(queries, dots, strict=True):
                at = query * self._query_stride + i
                xs = read_floats(self._queries, at, RUN)
                for run, dot in zip(runs, row, strict=True):
                    total = dot.value
                    for x, y in zip(xs, run, strict=True):
                        total = fma(x, y, total)
                    dot.value = total
        for query, row in zip(queries, dots, strict=True):
            for key, dot in zip(keys, row, strict=True):
                self._scores[query * self._score_stride + key] = dot.value

    def weigh(self, block: Int) -> None:
        """Replace the scores by their weights."""
        softmax = self._softmax
        starts = [softmax.query * self._score_stride + start for start in softmax.starts]
        dots = [read_floats(self._scores, at, softmax.width) for at in starts]
        weights, rescale = softmax.update(block, dots)
        for at, run in zip(starts, weights, strict=True):
            for n, weight in enumerate(run):
                self._scores[at + n] = weight
        with self._k.when(softmax.lane == 0):
            self._statistics[softmax.query] = rescale

    def add_values(self, page: Int, block: Int) -> None:
        tile = self._tile
        for query, accumulators in zip(self._own_queries, self._accumulators, strict=True):
            rescale = self._statistics[query]
            for accumulator in accumulators:
                accumulator.value *= rescale
        for key in self._k.loop(0, minimum(tile.last_key + 1 - block, self._keys), 4):
            slots = [tile.slot(block, key + n) for n in range(4)]
            fetched = [self._cache.fetch_value(page, tile.kv_head, slot, self._own_dims) for slot in slots]
            values = [widen() for widen in fetched]
            for query, accumulators in zip(self._own_queries, self._accumulators, strict=True):
                weights = self._scores.load4(0, query * self._score_stride + key)
                for i, accumulator in enumerate(accumulators):
                    total = accumulator.value
                    for value, weight in zip(values, weights, strict=True):
                        total = fma(value[i], weight, total)
                    accumulator.value = total

    def write(self) -> None:
        k = self._k
        softmax = self._softmax
        row_sum = softmax.row_sum()
        with k.when(softmax.lane == 0):
            self._statistics[self._count + softmax.query] = softmax.row_max.value
            self._statistics[2 * self._count + softmax.query] = row_sum
        k.barrier()
        with k.when(self._has_values):
            for query, accumulators in zip(self._own_queries, self._accumulators, strict=True):
                row_max = self._statistics[self._count + query]
                row_sum = self._statistics[2 * self._count + query]
                for write in self._tile.outputs(query, row_max, row_sum, self._own_dims == 0):
                    for n in range(0, RUN, 4):
                        write(self._own_dims + n, [each.value for each in accumulators[n : n + 4]])
