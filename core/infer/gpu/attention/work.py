"""Deals a step's attention out to workgroups, on the device.

A sequence with few tokens in the step goes to one kernel, and one with many to another. Either cuts its tokens into
tiles. Each tile then gets a share of its kernel's workgroups in proportion to its context, so a long context is split
finely even beside a prompt's chunk. An item of the work list is one split of one tile.

A tile with several splits leaves partial results: a slot for each token of each split. Those tiles have no more items
than fill the device, so the memory that this takes does not grow with the step.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from infer.kernels import Operand, Site
from infer.lang import Array, Element, Int, maximum, minimum, where
from infer.ops import Attend, RowKernel
from infer.step import StepTable
from infer.tensor import Scratch

_RECORD = 12
"""Words in a record of the list: four for an item of each kernel, and four for a row. Record 0 counts the items."""
_ROW_FIELDS = 8


@dataclass(frozen=True)
class TileShape:
    """What a kernel's workgroup takes: the queries of `heads` heads and up to `tokens` tokens, `keys` at a time."""

    heads: int
    tokens: int
    keys: int

    @classmethod
    def of(cls, op: Attend, queries: int, keys: int) -> TileShape:
        """The shape that packs as many heads as it can into so many queries."""
        group = op.heads // op.kv_heads
        heads = max(n for n in range(1, queries + 1) if group % n == 0)
        return cls(heads, queries // heads, keys)

    def blocks(self, op: Attend, step: StepTable, row: Int, tokens: Int) -> tuple[Int, Int]:
        """The first block of keys that so many tokens from `row` see, and how many blocks they see."""
        first = op.first_seen(step.position(row)) // self.keys
        return first, op.last_seen(step, row + (tokens - 1)) // self.keys + 1 - first


def count_splits(blocks: Int, all_blocks: Int, tiles: Int, items: Int, max_splits: int) -> Int:
    """The splits of a tile with so many `blocks`, among `tiles` that have `all_blocks` and are to make `items`."""
    # The more tiles there are, the less a short split gains for the partial results that it writes.
    shortest = 1 + 8 * tiles // items
    share = blocks * items // maximum(all_blocks, 1)
    return maximum(minimum(minimum(share, blocks // shortest), max_splits), 1)


def fixed_scratch(name: str, nbytes: int, site: Site[Attend]) -> Operand[Scratch]:
    """Scratch memory that is not laid out by the step's rows."""
    return Operand(name, Scratch(-(-nbytes // (16 * site.max_rows)) * 16))


@dataclass(frozen=True)
class WorkList:
    """The list of a site. Its kernels are numbered: 0 takes sequences of up to `few_tokens`, and 1 any others."""

    site: Site[Attend]
    shapes: tuple[TileShape, ...]
    items: tuple[int, ...]
    """For each kernel, how many items fill the device."""
    few_tokens: int
    max_splits: int

    def max_items(self, kernel: int) -> int:
        rows = self.site.max_rows
        tiles = rows if kernel == 0 else rows // self.shapes[kernel].tokens + rows // (self.few_tokens + 1)
        return min(tiles + self.items[kernel], tiles * self.max_splits)

    @property
    def max_slots(self) -> int:
        slots = sum(items * shape.tokens for items, shape in zip(self.items, self.shapes, strict=True))
        return min(slots, self.site.max_rows * self.max_splits)

    def bind(self, k: RowKernel, *, writable: bool = False) -> Array:
        records = 1 + max(self.max_items(kernel) for kernel in range(len(self.shapes)))
        return k.buffer(fixed_scratch("work", 4 * _RECORD * records, self.site), Element.I32, writable=writable)

    def read_count(self, words: Array, kernel: int) -> Int:
        return words[4 * kernel]

    def read_item(self, words: Array, kernel: int, item: Int) -> list[Any]:
        """The tile's first row, the split, how many splits the tile has, and the split's first slot."""
        return words.load4(0, (item + 1) * _RECORD + 4 * kernel)

    def read_row(self, words: Array, row: Int) -> list[Any]:
        """The row's slot in its first split, the slots from one split to the next, and how many splits it has."""
        return words.load4(0, (row + 1) * _RECORD + _ROW_FIELDS)[:3]

    def write(self, k: RowKernel) -> None:
        """Trace one workgroup's making of the list. Each invocation takes the tiles that start in a run of rows."""
        words = self.bind(k, writable=True)
        kernels = range(len(self.shapes))

        block_counts = [k.variable(0) for _ in kernels]
        tile_counts = [k.variable(0) for _ in kernels]
        for _, _, kernel, blocks in self._own_tiles(k):
            for n in kernels:
                block_counts[n].value += where(kernel == n, blocks, 0)
                tile_counts[n].value += where(kernel == n, 1, 0)
        totals = k.reduce_each("add", [each.value for each in (*block_counts, *tile_counts)])

        def splits_of(kernel: Int, blocks: Int) -> Int:
            all_blocks = _pick(kernel, totals[: len(kernels)])
            tiles = _pick(kernel, totals[len(kernels) :])
            return count_splits(blocks, all_blocks, tiles, _pick(kernel, self.items), self.max_splits)

        # Count this invocation's items and slots. Those of the invocations before it say where its own start.
        next_items = [k.variable(0) for _ in kernels]
        next_slot = k.variable(0)

        def advance(kernel: Int, tokens: Int, splits: Int) -> None:
            for n in kernels:
                next_items[n].value += where(kernel == n, splits, 0)
            next_slot.value += where(splits > 1, splits * tokens, 0)

        for _, tokens, kernel, blocks in self._own_tiles(k):
            advance(kernel, tokens, splits_of(kernel, blocks))
        counts = k.shared(4 * k.workgroup, Element.I32)
        cursors = [next_slot, *next_items]
        counts.store4(0, 4 * k.local, [each.value for each in cursors] + [0] * (4 - len(cursors)))
        k.barrier()
        for cursor in cursors:
            cursor.value = 0
        for other in k.loop(0, minimum(k.local, k.step.rows)):
            for cursor, count in zip(cursors, counts.load4(0, 4 * other), strict=False):
                cursor.value += count

        for row, tokens, kernel, blocks in self._own_tiles(k):
            splits = splits_of(kernel, blocks)
            first_item = _pick(kernel, [each.value for each in next_items])
            slot = next_slot.value
            for split in k.loop(0, splits):
                item = [row, split, splits, slot + split * tokens]
                words.store4(0, (first_item + split + 1) * _RECORD + 4 * kernel, item)
            for token in k.loop(0, tokens):
                words.store4(0, (row + token + 1) * _RECORD + _ROW_FIELDS, [slot + token, tokens, splits, 0])
            advance(kernel, tokens, splits)
        with k.when(k.local == k.workgroup - 1):
            for n in kernels:
                words[4 * n] = next_items[n].value

    def _own_tiles(self, k: RowKernel) -> Iterator[tuple[Int, Int, Int, Int]]:
        """The first row, the tokens, the kernel and the count of blocks of each of this invocation's tiles."""
        step = k.step
        share = (step.rows + (k.workgroup - 1)) // k.workgroup
        for row in k.loop(k.local * share, minimum((k.local + 1) * share, step.rows)):
            first = step.first_row(row)
            end = step.last_row(row) + 1
            kernel = where(end - first > self.few_tokens, 1, 0) if len(self.shapes) > 1 else 0
            size = _pick(kernel, [shape.tokens for shape in self.shapes])
            with k.when((row - first) % size == 0):
                tokens = minimum(end - row, size)
                blocks = [shape.blocks(self.site.op, step, row, tokens)[1] for shape in self.shapes]
                yield row, tokens, kernel, _pick(kernel, blocks)


def _pick(kernel: Int, values: Sequence[Int]) -> Int:
    return where(kernel == 0, values[0], values[-1])
