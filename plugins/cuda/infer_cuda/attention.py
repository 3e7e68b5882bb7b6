"""Attention on tensor cores, in the manner of FlashAttention-2.

A warp has one or two tiles of 16 queries. Their scores, weights and output never leave its registers: the sums of one
`mma.sync` lie in the lanes just as the first operand of the next must. Shared memory has two stages: the next
block of keys and values is copied to one while the other is multiplied.
"""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import replace

from infer.gpu import AttentionProblem, HalfPages, ListedTile
from infer.kernels import Launch
from infer.lang import Array, Element, Float, Int, Scalar, Schedule, fma, maximum, minimum, pack_halves, where
from infer.ops import RowKernel
from infer_cuda.attention_blocks import BlockCopies, WarpLayout
from infer_cuda.dialect import WARP
from infer_cuda.intrinsics import exp2, ldmatrix, mma, wait_for_copies

_LOG2_E = math.log2(math.e)
_NO_MAX = -1.0e38
_SLACK = 8.0
"""How far a score may pass the running maximum, as a power of two. Its weight is still within the range of a half."""
_MINUS_INFINITY = 0xFF800000


def tensor_core_attention(problem: AttentionProblem, schedule: Schedule, layout: WarpLayout) -> Launch:
    k = RowKernel(problem.name, replace(schedule, workgroup=layout.workgroup))
    with problem.tile(k) as tile:
        shared = k.shared(layout.words, Element.I32)
        blocks = BlockCopies(tile, layout, HalfPages(k, problem.site), shared)
        kernel = _WarpAttention(tile, layout, shared)
        blocks.copy(tile.page(tile.start), tile.start, layout.stage_at(0))
        kernel.load_queries()
        for block in k.loop(tile.start, tile.end, layout.keys):
            stage = (block - tile.start) // layout.keys % 2
            following = block + layout.keys
            following_page = tile.page(minimum(following, tile.end - layout.keys))
            wait_for_copies(k)
            k.barrier()
            with k.when(following < tile.end):
                blocks.copy(following_page, following, layout.stage_at(1 - stage))
            kernel.multiply_keys(layout.stage_at(stage))
            kernel.mask(block)
            kernel.weigh()
            kernel.add_values(layout.stage_at(stage))
        kernel.write()
    return problem.launch(k)


class _WarpAttention:
    """Traces the phases of the kernel.

    In each row tile a lane has two queries, eight apart, and of each of those two neighbours in every eight columns.
    Its queries are numbered 2 · row tile + 0 or 1. Maxima are kept times log₂ e.
    """

    def __init__(self, tile: ListedTile, layout: WarpLayout, shared: Array) -> None:
        self._k = k = tile.k
        self._tile = tile
        self._layout = layout
        self._shared = shared
        self._lane = k.local % WARP
        self._first_query = k.local // WARP // layout.shares * (16 * layout.row_tiles)
        self._own_dims = layout.padded_dim // layout.shares
        self._first_dim = k.local // WARP % layout.shares * self._own_dims
        self._queries = [self._first_query + self._lane // 4 + 8 * n for n in range(2 * layout.row_tiles)]
        self._scores = k.private(layout.row_tiles * layout.keys // 2)
        self._outputs = k.private(layout.row_tiles * self._own_dims // 2)
        for n in range(self._outputs.memory.length):
            self._outputs[n] = 0.0
        self._row_max = [k.variable(_NO_MAX) for _ in self._queries]
        self._partial_sum = [k.variable(0.0) for _ in self._queries]
        self._seen_by_all = tile.seen_by(layout.queries * tile.shape.heads)[0], tile.seen_by(0)[1]
        self._scales: list[Float] = []
        self._held: dict[tuple[int, int], list[Int]] = {}

    def load_queries(self) -> None:
        k = self._k
        layout = self._layout
        scales = k.shared(layout.queries)
        self._tile.stage_half_queries(self._shared, scales, layout.queries, layout.stride, layout.padded_dim)
        k.barrier()
        self._scales = [scales[query] for query in self._queries]
        if layout.holds_queries:
            places = [(row_tile, i) for row_tile in range(layout.row_tiles) for i in range(0, layout.padded_dim, 16)]
            self._held = {place: self._query_fragment(*place) for place in places}

    def multiply_keys(self, stage: Int) -> None:
        layout = self._layout
        lane = self._lane
        for n in range(self._scores.memory.length):
            self._scores[n] = 0.0
        corner = stage + (lane // 8 % 2 * layout.keys + lane // 16 * 8 + lane % 8) * 4
        for i in range(0, layout.padded_dim, 16):
            queries = [self._held.get((n, i)) or self._query_fragment(n, i) for n in range(layout.row_tiles)]
            for key in range(0, layout.keys, 16):
                b = ldmatrix(self._shared, corner + (i // 8 * layout.keys + key) * 4)
                for row_tile, a in enumerate(queries):
                    mma("f16", self._scores, self._score_at(2 * row_tile, key), a, b[:2])
                    mma("f16", self._scores, self._score_at(2 * row_tile, key + 8), a, b[2:])

    def mask(self, block: Int) -> None:
        """Apply the soft cap, and then hide the keys that a query does not see. Most blocks have none."""
        k = self._k
        op = self._tile.op
        if op.cap:
            for query, scale in enumerate(self._scales):
                for _, at in self._own_scores(query):
                    self._scores[at] = op.capped(self._scores[at] * scale)
        first_of_all, last_of_all = self._seen_by_all
        with k.when((block < first_of_all) | (block + (self._layout.keys - 1) > last_of_all)):
            hidden = k.emit("from_bits", Scalar.F32, _MINUS_INFINITY)
            origin = block + self._lane % 4 * 2
            for query, (first, last) in enumerate(map(self._tile.seen_by, self._queries)):
                for key, at in self._own_scores(query):
                    seen = last - origin >= key
                    if op.window:
                        seen &= first - origin <= key
                    self._scores[at] = where(seen, self._scores[at], hidden)

    def weigh(self) -> None:
        """The online softmax: replace the scores by their weights. The output is rescaled only if a maximum rises."""
        factors = [_LOG2_E if self._tile.op.cap else scale * _LOG2_E for scale in self._scales]
        block_maxima = [self._block_max(query) * factor for query, factor in enumerate(factors)]
        rises = (new > old.value + _SLACK for new, old in zip(block_maxima, self._row_max, strict=True))
        with self._k.when(functools.reduce(operator.or_, rises)):
            for query, block_max in enumerate(block_maxima):
                self._raise_max(query, block_max)
        for query, factor in enumerate(factors):
            shift = -self._row_max[query].value
            for _, at in self._own_scores(query):
                weight = exp2(fma(self._scores[at], factor, shift))
                self._scores[at] = weight
                self._partial_sum[query].value += weight

    def add_values(self, stage: Int) -> None:
        layout = self._layout
        corner = stage + self._lane % 16 * layout.stride + self._lane // 16 * 4 + self._first_dim // 2
        for key in range(0, layout.keys, 16):
            weights = [self._weight_fragment(row_tile, key) for row_tile in range(layout.row_tiles)]
            for i in range(0, self._own_dims, 16):
                b = ldmatrix(self._shared, corner + (layout.key_words + key * layout.stride + i // 2), transposed=True)
                for row_tile, a in enumerate(weights):
                    mma("f16", self._outputs, self._output_at(2 * row_tile, i), a, b[:2])
                    if i + 8 < layout.head_dim:
                        mma("f16", self._outputs, self._output_at(2 * row_tile, i + 8), a, b[2:])

    def write(self) -> None:
        layout = self._layout
        leads = (self._lane % 4 == 0) & (self._first_dim == 0)
        row_sums = [each.value for each in self._partial_sum]
        for bit in (1, 2):
            row_sums = [row_sum + self._shuffled(row_sum, bit) for row_sum in row_sums]
        for n, (query, row_sum) in enumerate(zip(self._queries, row_sums, strict=True)):
            for write in self._tile.outputs(query, self._row_max[n].value * (1 / _LOG2_E), row_sum, leads):
                for i in range(0, self._own_dims, 8):
                    at = self._output_at(n, i)
                    with self._k.when(layout.padded_dim == layout.head_dim or self._first_dim + i < layout.head_dim):
                        write(self._first_dim + self._lane % 4 * 2 + i, [self._outputs[at], self._outputs[at + 1]])

    def _block_max(self, query: int) -> Float:
        largest = functools.reduce(maximum, (self._scores[at] for _, at in self._own_scores(query)))
        for bit in (1, 2):
            largest = maximum(largest, self._shuffled(largest, bit))
        return largest

    def _raise_max(self, query: int, block_max: Float) -> None:
        old_max = self._row_max[query].value
        row_max = maximum(old_max, block_max)
        rescale = exp2(old_max - row_max)
        self._row_max[query].value = row_max
        self._partial_sum[query].value *= rescale
        for i in range(0, self._own_dims, 8):
            for n in (0, 1):
                self._outputs[self._output_at(query, i) + n] *= rescale

    def _score_at(self, query: int, key: int) -> int:
        """Where the lane's pair of scores lies, for one of its queries and the eight keys from `key`."""
        return (query // 2 * self._layout.keys + key) // 2 + query % 2 * 2

    def _output_at(self, query: int, i: int) -> int:
        return (query // 2 * self._own_dims + i) // 2 + query % 2 * 2

    def _own_scores(self, query: int) -> list[tuple[int, int]]:
        """Each of the lane's keys, counted from its first in the block, and where its score lies."""
        return [(key + n, self._score_at(query, key) + n) for key in range(0, self._layout.keys, 8) for n in (0, 1)]

    def _query_fragment(self, row_tile: int, i: int) -> list[Int]:
        stride = self._layout.stride
        corner = (self._first_query + self._lane % 16) * stride + self._lane // 16 * 4
        return ldmatrix(self._shared, corner + (16 * row_tile * stride + i // 2))

    def _weight_fragment(self, row_tile: int, key: int) -> list[Int]:
        first = self._score_at(2 * row_tile, key)
        return [pack_halves(self._scores[at], self._scores[at + 1]) for at in range(first, first + 8, 2)]

    def _shuffled(self, value: Float, bit: int) -> Float:
        return self._k.emit("shuffle_xor", Scalar.F32, value, bit, pure=False)
