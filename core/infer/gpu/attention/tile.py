"""What a workgroup of any attention kernel is given, and where its results go."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from infer.gpu.attention.work import TileShape, WorkList, fixed_scratch
from infer.gpu.layout import as_halves
from infer.kernels import Launch, Operand, Site
from infer.lang import Array, Element, Float, Int, Scalar, bits_of, float_from_bits, maximum, minimum, where
from infer.ops import Attend, RowKernel
from infer.ops.attention import denominator
from infer.tensor import PAGE, Scratch

STATISTICS = 4
"""Floats after a head's accumulators in a slot of partial results: its `row_max`, its `row_sum`, and two unused."""
_GRID_TILES = 256


def bind_queries(k: RowKernel, op: Attend, *, writable: bool = False) -> Array:
    """The step's queries as [rows, heads · head_dim]: normed, rotated and scaled."""
    return k.floats(Operand("queries", Scratch(4 * op.heads * op.head_dim)), writable=writable)


def bind_partials(k: RowKernel, site: Site[Attend], slots: int, *, writable: bool = False) -> Array:
    """The splits' results as [slots, heads · (head_dim + STATISTICS)]."""
    width = site.op.heads * (site.op.head_dim + STATISTICS)
    return k.buffer(fixed_scratch("partials", 4 * width * slots, site), Element.F32, width, writable=writable)


@dataclass(frozen=True)
class AttentionProblem:
    """One kernel's part of a site's work list."""

    work: WorkList
    kernel: int

    @property
    def site(self) -> Site[Attend]:
        return self.work.site

    @property
    def shape(self) -> TileShape:
        return self.work.shapes[self.kernel]

    @property
    def name(self) -> str:
        return "attention" if self.kernel else "attention_decode"

    @contextmanager
    def tile(self, k: RowKernel) -> Iterator[ListedTile]:
        """Each of the workgroup's tiles in turn. It has none or one, unless the step has hundreds."""
        words = self.work.bind(k)
        count = self.work.read_count(words, self.kernel)
        for index in k.loop(k.group_x // self._head_groups, count, self._grid_items):
            # A prompt's last tiles have the most keys, so they start first.
            yield ListedTile(k, self, *self.work.read_item(words, self.kernel, count - 1 - index))
            k.barrier()

    def launch(self, k: RowKernel) -> Launch:
        groups = min(self.work.max_items(self.kernel), self._grid_items) * self._head_groups
        return Launch(k, tuple(memory.key for memory in k.parameters), (groups, 1))

    @property
    def _head_groups(self) -> int:
        return self.site.op.heads // self.shape.heads

    @property
    def _grid_items(self) -> int:
        """Every row could be a tile, but a grid for that many would cost the usual step its idle workgroups."""
        return self.work.items[self.kernel] + _GRID_TILES


@dataclass(frozen=True)
class AttentionKernel:
    """A kernel with the shape of its tiles, and how many of its workgroups keep a core of the device busy."""

    trace: Callable[[AttentionProblem], Launch]
    shape: TileShape
    workgroups: int


class Tile:
    """Traces a tile's queries and keys. Query q is token q // heads, and a query beyond the tile repeats a real one."""

    def __init__(self, k: RowKernel, op: Attend, shape: TileShape, row: Int) -> None:
        self.k = k
        self.op = op
        self.shape = shape
        self.row = row
        self.tokens = minimum(k.step.last_row(row) + 1 - row, shape.tokens) if shape.tokens > 1 else 1
        self.first_head = k.group_x % (op.heads // shape.heads) * shape.heads
        self.kv_head = self.first_head // (op.heads // op.kv_heads)
        self.first_block, self.blocks = shape.blocks(op, k.step, row, self.tokens)
        self.last_key = op.last_seen(k.step, row + (self.tokens - 1))

    def keys_of(self, split: Int, splits: Int) -> tuple[Int, Int]:
        """The positions at which a split's blocks start and end."""
        start, end = ((self.first_block + self.blocks * n // splits) * self.shape.keys for n in (split, split + 1))
        return start, end

    def page(self, start: Int) -> Int:
        return self.k.step.page(self.row, self.op.kind, start)

    def slot(self, start: Int, key: Int) -> Int:
        """Where a block's key lies in its page. Slots after the tile's last may hold NaN, so that one is repeated."""
        return start % PAGE + minimum(key, self.last_key - start)

    def token(self, query: Int) -> Int:
        return minimum(query // self.shape.heads, self.tokens - 1) if self.shape.tokens > 1 else 0

    def head(self, query: Int) -> Int:
        return self.first_head + query % self.shape.heads

    def seen_by(self, query: Int) -> tuple[Int, Int]:
        """The first and the last position that a query sees."""
        row = self.row + self.token(query)
        return self.op.first_seen(self.k.step.position(row)), self.op.last_seen(self.k.step, row)


class ListedTile(Tile):
    """A tile from the work list, with the keys from `start` up to `end`."""

    def __init__(self, k: RowKernel, problem: AttentionProblem, row: Int, split: Int, splits: Int, slot: Int) -> None:
        super().__init__(k, problem.site.op, problem.shape, row)
        self.start, self.end = self.keys_of(split, splits)
        self._site = problem.site
        self._splits = splits
        self._slot = slot
        self._queries = bind_queries(k, self.op)
        self._out = k.floats(problem.site.outputs.out, writable=True)
        self._partials = bind_partials(k, problem.site, problem.work.max_slots, writable=True)

    def stage_queries(self, shared: Array, count: int, stride: int) -> None:
        """Copy `count` queries to workgroup memory, `stride` floats apart."""
        quads = self.op.head_dim // 4
        for item in self.k.spread(count * quads):
            query = item // quads
            i = item % quads * 4
            shared.store4(0, query * stride + i, self._read_query(query, i))

    def stage_half_queries(self, shared: Array, scales: Array, count: int, stride: int, padded_dim: int) -> None:
        """The same as halves, with zeros up to `padded_dim`. Each query is divided by a scale so that none overflows.

        It needs subgroups.
        """
        k = self.k
        dim = self.op.head_dim
        lanes = max(k.workgroup // count, 4)
        for batch in k.loop(0, count, k.workgroup // lanes):
            query = batch + k.local // lanes
            starts = [k.local % lanes * 4 + i for i in range(0, padded_dim, 4 * lanes)]
            quads = [self._read_query(query, minimum(i, dim - 4)) for i in starts]
            absmax: Int = 32 << 23  # The bits of the largest magnitude, or of a NaN.
            for quad in quads:
                for x in quad:
                    absmax = maximum(bits_of(x) & 0x7FFFFFFF, absmax)
            for bit in range(lanes.bit_length() - 1):
                absmax = maximum(absmax, k.emit("shuffle_xor", Scalar.I32, absmax, 1 << bit, pure=False))
            scale = float_from_bits(absmax & 0x7F800000) * 2.0**-14
            for i, quad in zip(starts, quads, strict=True):
                factor = where(padded_dim == dim or i < dim, 1.0 / scale, 0.0)
                with k.when(padded_dim % (4 * lanes) == 0 or i < padded_dim):
                    shared.store2(0, query * stride + i // 2, as_halves([x * factor for x in quad], "f16"))
            with k.when(k.local % lanes == 0):
                scales[query] = scale

    def outputs(
        self, query: Int, row_max: Float, row_sum: Float, leads: Int
    ) -> Iterator[Callable[[Int, Sequence[Float]], None]]:
        """`for write in tile.outputs(...)`: `write(i, accumulators)` takes two or four of a query's, from dimension i.

        Of the invocations that share a query, the one that `leads` also writes its statistics.
        """
        k = self.k
        dim = self.op.head_dim
        token = self.token(query)
        exists = query < self.tokens * self.shape.heads
        with k.when(exists & (self._splits == 1)):
            inverse = 1.0 / denominator(k, self._site, self.head(query), row_max, row_sum)
            at = self.head(query) * dim
            yield lambda i, values: _store(self._out, self.row + token, at + i, [x * inverse for x in values])
        with k.when(exists & (self._splits > 1)):
            at = self.head(query) * (dim + STATISTICS)
            with k.when(leads):
                self._partials.store2(self._slot + token, at + dim, [row_max, row_sum])
            yield lambda i, values: _store(self._partials, self._slot + token, at + i, values)

    def _read_query(self, query: Int, i: Int) -> list[Float]:
        return self._queries.load4(self.row + self.token(query), self.head(query) * self.op.head_dim + i)


def _store(array: Array, row: Int, column: Int, values: Sequence[Float]) -> None:
    (array.store4 if len(values) == 4 else array.store2)(row, column, values)
