"""How attention on tensor cores lays out shared memory, and how a block of keys and values gets there.

Keys lie as in their page, [run of eight dimensions][key], which `ldmatrix` reads without conflicts. Values and queries
lie in padded rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from infer.gpu import HalfPages, ListedTile
from infer.lang import Array, Int, minimum
from infer.tensor import PAGE
from infer_cuda.dialect import WARP
from infer_cuda.intrinsics import commit_copies, copy_async

_WARP_DIMS = 256
"""The most dimensions of 16 queries' output that a warp has registers for."""
_Fetched = tuple[Int, Int, Callable[[], list[Int]]]
"""A quantised run that has been loaded: where it goes, whether it exists, and the function that decodes it."""


@dataclass(frozen=True)
class WarpLayout:
    """A workgroup's `queries`, of which each warp has `row_tiles` times 16, and its blocks of `keys`."""

    head_dim: int
    queries: int
    row_tiles: int
    keys: int

    @property
    def shares(self) -> int:
        """How many warps have the same queries, each with a share of the output's dimensions."""
        return 1 if self.head_dim <= _WARP_DIMS else 2

    @property
    def workgroup(self) -> int:
        return self.queries // (16 * self.row_tiles) * self.shares * WARP

    @property
    def padded_dim(self) -> int:
        return -(-self.head_dim // (16 * self.shares)) * 16 * self.shares

    @property
    def stride(self) -> int:
        """Words from a query or a value to the next. The spare ones put neighbouring rows in different banks."""
        return self.padded_dim // 2 + 4

    @property
    def holds_queries(self) -> bool:
        """Whether the queries stay in registers, so that stage 1 can take their place in shared memory."""
        return self.row_tiles * self.padded_dim <= 128

    @property
    def key_words(self) -> int:
        """A stage has the keys of a block, and after so many words its values."""
        return self.keys * self.padded_dim // 2

    @property
    def stage_words(self) -> int:
        return self.key_words + self.keys * self.stride

    @property
    def words(self) -> int:
        queries = self.queries * self.stride
        return self.stage_words + (max(queries, self.stage_words) if self.holds_queries else queries + self.stage_words)

    def stage_at(self, stage: Int) -> Int:
        """Where stage 0 or 1 starts. The queries lie first, and stage 0 last."""
        return self.words - (stage + 1) * self.stage_words

    @property
    def shared_bytes(self) -> int:
        return 4 * (self.words + self.queries)


class BlockCopies:
    """Traces the copying of a block to shared memory: by `cp.async`, or decoding a quantised cache on the way."""

    def __init__(self, tile: ListedTile, layout: WarpLayout, cache: HalfPages, shared: Array) -> None:
        self._k = tile.k
        self._tile = tile
        self._layout = layout
        self._cache = cache
        self._shared = shared

    def copy(self, page: Int, block: Int, stage: Int) -> None:
        """Start to fill the stage that begins at the word `stage`."""
        for at, exists, words in [*self._copy_keys(page, block, stage), *self._copy_values(page, block, stage)]:
            with self._k.when(exists):
                self._shared.store4(0, at, words())
        commit_copies(self._k)

    def _copy_keys(self, page: Int, block: Int, stage: Int) -> list[_Fetched]:
        """Keys after the tile's last may be NaN, since their scores are masked."""
        layout = self._layout
        tile = self._tile
        runs = layout.head_dim // 8
        floats = self._cache.float_pages
        decoded = []
        for (run, key), (runs_on, keys_on), exists in self._items(layout.padded_dim // 8, layout.keys):
            at = stage + (run * layout.keys + key) * 4 + (runs_on * layout.keys + keys_on) * 4
            # Beyond a head the queries are zero, so any of its runs will do there.
            if layout.padded_dim > layout.head_dim:
                run = minimum(run + runs_on, runs - 1)
                runs_on = 0
            if floats:
                word = floats.key_word(tile.kv_head, block % PAGE + key, 8 * run)
                with self._k.when(exists):
                    copy_async(self._shared, at, floats.keys, page, word + floats.key_word(0, keys_on, 8 * runs_on))
            else:
                slot = tile.slot(block, key + keys_on)
                i = 8 * minimum(run + runs_on, runs - 1)
                decoded.append((at, exists, self._cache.fetch_key(page, tile.kv_head, slot, i)))
        return decoded

    def _copy_values(self, page: Int, block: Int, stage: Int) -> list[_Fetched]:
        """Values after the tile's last have no weight, but a NaN among them would still spread."""
        layout = self._layout
        tile = self._tile
        floats = self._cache.float_pages
        decoded = []
        for (key, run), (keys_on, runs_on), exists in self._items(layout.keys, layout.head_dim // 8):
            at = stage + key * layout.stride + run * 4 + (layout.key_words + keys_on * layout.stride + runs_on * 4)
            if floats:
                word = floats.value_word(tile.kv_head, block % PAGE + key, 8 * run)
                word += floats.value_word(0, keys_on, 8 * runs_on)
                with self._k.when(exists):
                    copy_async(self._shared, at, floats.values, page, word, tile.last_key - block - key >= keys_on)
            else:
                slot = tile.slot(block, minimum(key + keys_on, layout.keys - 1))
                decoded.append((at, exists, self._cache.fetch_value(page, tile.kv_head, slot, 8 * (run + runs_on))))
        return decoded

    def _items(self, rows: int, columns: int) -> Iterator[tuple[tuple[Int, Int], tuple[int, int], Int]]:
        """This thread's share of a grid of runs: a place, a constant to add to it, and whether the sum is in the grid.

        Where it can, every place is the same. Then the constants go into the instructions, which share one address.
        """
        k = self._k
        for first in range(0, rows * columns, k.workgroup):
            exists = first + k.workgroup <= rows * columns or k.local + first < rows * columns
            if k.workgroup % columns == 0 or columns % k.workgroup == 0:
                yield (k.local // columns, k.local % columns), divmod(first, columns), exists
            else:
                yield ((k.local + first) // columns, (k.local + first) % columns), (0, 0), exists
