"""Attention for many tokens, on cooperative matrices of any shape.

How a fragment lies in registers is up to the device, so scores pass through workgroup memory for their softmax, and the
fragments of the output cannot be rescaled. So a query's maximum is raised only when a score passes it by far. That is
rare after the first block, and only then are the fragments emptied into accumulators that can be rescaled.

A subgroup has m queries. For large heads several subgroups have the same ones, each with a share of the keys in the
first product and of the dimensions in the second.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from infer.backend import DeviceInfo
from infer.gpu.attention.pages import RUN, HalfPages
from infer.gpu.attention.softmax import OnlineSoftmax, ceil_power_of_two
from infer.gpu.attention.tile import AttentionProblem, ListedTile
from infer.gpu.layout import as_halves
from infer.kernels import Launch
from infer.lang import Element, Float, Int, Schedule, minimum, where
from infer.lang.ir import TileOp
from infer.ops import Attend, RowKernel

_SLACK = 8.0
"""How far a score may pass the running maximum. Its weight is then still within the range of a half."""
_PADDING = 4
"""Spare words after each row in workgroup memory, which put neighbouring rows in different banks."""
_SUBGROUP_DIMS = 128
"""The most dimensions of the output that a subgroup has registers for."""


@dataclass(frozen=True)
class MatrixLayout:
    """How a workgroup's tile is shared among its subgroups, and how it lies in workgroup memory."""

    head_dim: int
    tile: tuple[int, int, int]
    subgroup: int
    queries: int
    keys: int

    @classmethod
    def best(cls, op: Attend, device: DeviceInfo, queries: int, keys: int) -> MatrixLayout | None:
        """The layout with the most queries that the device can run, up to so many `queries` and `keys`."""
        assert device.tile
        sizes = [(rows, columns) for rows in (64, 32, 16) for columns in (64, 32) if rows <= queries]
        # Blocks of 16 keys are worth their barriers only if nothing else fits.
        sizes += [(rows, 16) for rows in (32, 16) if rows <= queries]
        layouts = (cls(op.head_dim, device.tile, device.subgroup, *size) for size in sizes if size[1] <= keys)
        return next((layout for layout in layouts if layout._fits(device)), None)

    @property
    def shares(self) -> int:
        """How many subgroups have the same queries."""
        return ceil_power_of_two(-(-self.head_dim // _SUBGROUP_DIMS))

    @property
    def workgroup(self) -> int:
        return self.queries // self.tile[0] * self.shares * self.subgroup

    @property
    def padded_dim(self) -> int:
        depth = max(self.tile[2], RUN)
        return -(-self.head_dim // depth) * depth

    @property
    def own_dims(self) -> int:
        """The dimensions of the output in a subgroup."""
        return -(-self.head_dim // (self.shares * self.tile[1])) * self.tile[1]

    @property
    def head_stride(self) -> int:
        """Words from a query or a key to the next."""
        return self.padded_dim // 2 + _PADDING

    @property
    def key_stride(self) -> int:
        """Words from one row of halves over a block's keys to the next: a query's weights, or a dimension's values."""
        return self.keys // 2 + _PADDING

    @property
    def block_words(self) -> int:
        """The memory that holds a block's keys, and then its values."""
        return max(self.keys * self.head_stride, self.shares * self.own_dims * self.key_stride)

    def _fits(self, device: DeviceInfo) -> bool:
        m, n, depth = self.tile
        if self.queries % m or self.keys % (self.shares * n) or self.keys % depth or n % 4 or depth % RUN:
            return False
        lanes = self.workgroup // self.queries
        words = self.block_words + self.queries * (self.head_stride + self.key_stride + self.keys + _PADDING + 1)
        has_memory = 4 * (words + self.workgroup) <= device.limits.shared
        return (
            has_memory
            and 1 <= lanes <= min(self.keys // 4, self.subgroup)
            and self.workgroup <= device.limits.workgroup
        )


def matrix_attention(problem: AttentionProblem, schedule: Schedule, layout: MatrixLayout) -> Launch:
    k = RowKernel(problem.name, replace(schedule, workgroup=layout.workgroup, subgroup=layout.subgroup))
    with problem.tile(k) as tile:
        kernel = _MatrixAttention(problem, tile, layout)
        for block in k.loop(tile.start, tile.end, layout.keys):
            page = tile.page(block)
            stage_keys = kernel.fetch_keys(page, block)
            stage_values = kernel.fetch_values(page, block)
            stage_keys()
            k.barrier()
            kernel.multiply_keys()
            k.barrier()
            stage_values()
            rescale = kernel.weigh(block)
            has_risen = k.reduce("max", where(rescale == 1.0, 0, 1)) > 0
            if k.workgroup == k.subgroup:
                k.barrier()  # A larger workgroup has passed one in the reduction.
            with k.when(has_risen & (block > tile.start)):
                kernel.empty_fragments(rescale)
            kernel.add_values()
            k.barrier()
        kernel.empty_fragments(1.0)
        kernel.write()
    return problem.launch(k)


class _MatrixAttention:
    """Traces the phases of the kernel. An invocation has accumulators of the query whose softmax it has a part in."""

    def __init__(self, problem: AttentionProblem, tile: ListedTile, layout: MatrixLayout) -> None:
        self._k = k = tile.k
        self._tile = tile
        self._layout = layout
        self._cache = HalfPages(k, problem.site)
        m, n, _ = layout.tile
        self._first_query = k.local // k.subgroup // layout.shares * m
        self._share = k.local // k.subgroup % layout.shares
        self._own_keys = layout.keys // layout.shares
        self._score_stride = layout.keys + _PADDING
        self._queries = k.shared(layout.queries * layout.head_stride, Element.I32)
        self._block = k.shared(layout.block_words, Element.I32)
        self._scores = k.shared(layout.queries * self._score_stride)
        self._weights = k.shared(layout.queries * layout.key_stride, Element.I32)
        self._softmax = OnlineSoftmax(tile, layout.queries, _SLACK)
        self._a = k.fragment("a", "f16")
        self._b = k.fragment("b", "f16")
        self._outputs = [k.fragment("sum") for _ in range(0, layout.own_dims, n)]
        # The output passes through the scores' memory in rounds, `own_keys` dimensions of each subgroup at a time.
        self._rounds = range(0, layout.own_dims, self._own_keys)
        self._accumulators = [[[k.variable(0.0) for _ in range(4)] for _ in self._softmax.starts] for _ in self._rounds]
        scales = k.shared(layout.queries)
        tile.stage_half_queries(self._queries, scales, layout.queries, layout.head_stride, layout.padded_dim)
        k.barrier()
        self._scale = scales[self._softmax.query]

    def fetch_keys(self, page: Int, block: Int) -> Callable[[], None]:
        """Trace the loads, and give the function that stages them. Beyond a head, the queries are zero."""
        layout = self._layout
        tile = self._tile
        fetched = []
        for key, run, exists in self._items(layout.keys, layout.padded_dim // RUN):
            i = minimum(run * RUN, layout.head_dim - RUN)
            words = self._cache.fetch_key(page, tile.kv_head, tile.slot(block, key), i)
            fetched.append((key * layout.head_stride + 4 * run, exists, words))

        def stage() -> None:
            for at, exists, words in fetched:
                with self._k.when(exists):
                    self._block.store4(0, at, words())

        return stage

    def fetch_values(self, page: Int, block: Int) -> Callable[[], None]:
        """The same for the values, which are transposed: a word has one dimension of two neighbouring keys."""
        layout = self._layout
        tile = self._tile
        fetched = []
        for pair, run, exists in self._items(layout.keys // 2, layout.head_dim // RUN):
            i = minimum(run * RUN, layout.head_dim - RUN)
            both = [self._cache.fetch_value(page, tile.kv_head, tile.slot(block, 2 * pair + n), i) for n in (0, 1)]
            fetched.append((i * layout.key_stride + pair, exists, both))

        def stage() -> None:
            for at, exists, (first, second) in fetched:
                with self._k.when(exists):
                    for n, (low, high) in enumerate(zip(first(), second(), strict=True)):
                        self._block[at + 2 * n * layout.key_stride] = low & 0xFFFF | high << 16
                        self._block[at + (2 * n + 1) * layout.key_stride] = low >> 16 & 0xFFFF | high & 0xFFFF0000

        return stage

    def multiply_keys(self) -> None:
        k = self._k
        layout = self._layout
        _, n, depth = layout.tile
        stride = layout.head_stride
        keys = [self._share * self._own_keys + key for key in range(0, self._own_keys, n)]
        sums = [k.fragment("sum") for _ in keys]
        for at in k.loop(0, layout.padded_dim // 2, depth // 2, unroll=True):
            k.move_tile(self._a, self._queries, self._first_query * stride + at, stride)
            for key, total in zip(keys, sums, strict=True):
                k.move_tile(self._b, self._block, key * stride + at, stride)
                k.multiply_tiles(total, self._a, self._b)
        for key, total in zip(keys, sums, strict=True):
            k.move_tile(total, self._scores, self._first_query * self._score_stride + key, self._score_stride)

    def weigh(self, block: Int) -> Float:
        """Write the scores' weights as halves, and give the factor for the query's earlier ones."""
        softmax = self._softmax
        dots = [[x * self._scale for x in self._own_scores(start)] for start in softmax.starts]
        weights, rescale = softmax.update(block, dots)
        for start, run in zip(softmax.starts, weights, strict=True):
            self._weights.store2(0, softmax.query * self._layout.key_stride + start // 2, as_halves(run, "f16"))
        return rescale

    def add_values(self) -> None:
        k = self._k
        layout = self._layout
        _, n, depth = layout.tile
        stride = layout.key_stride
        for at in k.loop(0, layout.keys // 2, depth // 2, unroll=True):
            k.move_tile(self._a, self._weights, self._first_query * stride + at, stride)
            for j, total in enumerate(self._outputs):
                k.move_tile(self._b, self._block, (self._share * layout.own_dims + j * n) * stride + at, stride)
                k.multiply_tiles(total, self._a, self._b)

    def empty_fragments(self, rescale: Float) -> None:
        """Add the output's fragments to the accumulators, rescale those, and start the fragments from zero."""
        k = self._k
        n = self._layout.tile[1]
        corner = self._first_query * self._score_stride + self._share * self._own_keys
        for first, quads in zip(self._rounds, self._accumulators, strict=True):
            for j, total in enumerate(self._outputs[first // n : (first + self._own_keys) // n]):
                k.move_tile(total, self._scores, corner + j * n, self._score_stride)
                k.append(TileOp("zero", (total,)))
            k.barrier()
            for start, quad in zip(self._softmax.starts, quads, strict=True):
                for accumulator, x in zip(quad, self._own_scores(start), strict=True):
                    accumulator.value = (accumulator.value + x) * rescale
            k.barrier()

    def write(self) -> None:
        layout = self._layout
        softmax = self._softmax
        for write in self._tile.outputs(softmax.query, softmax.row_max.value, softmax.row_sum(), softmax.lane == 0):
            for first, quads in zip(self._rounds, self._accumulators, strict=True):
                for start, quad in zip(softmax.starts, quads, strict=True):
                    within = first + start % self._own_keys
                    i = start // self._own_keys * layout.own_dims + within
                    with self._k.when((within < layout.own_dims) & (i < layout.head_dim)):
                        write(i, [accumulator.value for accumulator in quad])

    def _own_scores(self, start: Int) -> list[Float]:
        return self._scores.load4(0, self._softmax.query * self._score_stride + start)

    def _items(self, rows: int, runs: int) -> Iterator[tuple[Int, Int, Int]]:
        """This invocation's share of a block: a row, a run of dimensions, and whether there is such a run."""
        k = self._k
        for first in range(0, rows * runs, k.workgroup):
            item = k.local + first
            yield item % rows, item // rows, first + k.workgroup <= rows * runs or item < rows * runs
