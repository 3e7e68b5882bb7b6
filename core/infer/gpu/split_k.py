"""Divides a matmul of many tokens among workgroups: by outputs, by tokens and, if that gives too few, by columns.

A step of 32 tokens has one tile of tokens, so a matrix of 4,096 rows would keep only 32 or 64 workgroups busy. Each
then takes a share of the columns and leaves its sums in scratch memory, and a second launch adds them up. The number of
splits follows from the step's rows at run time, so one kernel serves a wide bucket.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from infer.gpu.matmul import MatmulProblem, OutputTiles, TokenTile
from infer.kernels import Launch, Operand, PerRows
from infer.lang import Element, Float, Int, maximum, minimum, where
from infer.ops import RowKernel
from infer.tensor import Scratch

Write = Callable[[Int, Int, Sequence[Float]], None]
"""Takes a token of the tile, an output of the tile, and that output's sum for each side."""

_LEAST_COLUMNS = 512
"""With fewer columns, a split would spend too much of its time in starting and in writing its sums."""
_MOST_SPLITS = 16
_JOIN_WORKGROUPS = 1024


@dataclass
class _Tiling:
    """A `TokenTiling` whose one tile has been worked out already."""

    size: int
    grid: tuple[int, int | PerRows]
    tokens: TokenTile

    def tile(self, k: RowKernel, x: Int) -> TokenTile:
        return self.tokens


class SplitK:
    """A workgroup's share of a matmul: `height` rows of weights, a tile of tokens, and the columns `start` to `stop`.

    Columns are shared out in runs of `depth`. It takes `workgroups` to fill the device; with 0, nothing is split.
    """

    def __init__(self, k: RowKernel, problem: MatmulProblem, height: int, depth: int, workgroups: int) -> None:
        self._k = k
        self._problem = problem
        self.height = height
        self.depth = depth
        sides = 2 if problem.activation else 1
        self._groups = sum(-(-matrix.spec.rows // (height // sides)) for matrix in problem.matrices[::sides])
        self._slots = workgroups // self._groups
        """The tiles of tokens, times the splits, that run at once."""
        is_dense = isinstance(problem.tokens.grid[1], PerRows)
        self._most = min(self._slots, problem.columns // _LEAST_COLUMNS, _MOST_SPLITS) if is_dense else 1

        if self._most > 1:
            self.tiles = OutputTiles(k, replace(problem, tokens=self._split_tiling()), height)
            self._partials = k.buffer(self._scratch, Element.F32, self._groups * height, writable=True)
            splits = self._splits(k)
            self._split = k.group_y % splits
            runs = -(-problem.columns // depth)
            self.start: Int = runs * self._split // splits * depth
            self.stop: Int = runs * (self._split + 1) // splits * depth
        else:
            self.tiles = OutputTiles(k, problem, height)
            self.start = 0
            self.stop = where(self.tiles.has_weights, problem.columns, 0)

    def next_run(self, column: Int) -> Int:
        """The first column of the run after this one. After the last run it is that run's again, which is cached."""
        return where(column + self.depth < self.stop, column + self.depth, column)

    def writers(self) -> Iterator[Write]:
        """Traces the loop's body once for each place that sums may go to, as a branch. No barrier belongs in it."""
        k = self._k
        with k.when(self._most <= 1 or self._splits(k) == 1):
            yield from (partial(self.tiles.write, tile) for tile in self.tiles)
        if self._most > 1:
            with k.when(self._splits(k) > 1):
                yield self._write_partial

    def launches(self) -> list[Launch]:
        return [self.tiles.launch(), self._join()] if self._most > 1 else [self.tiles.launch()]

    @property
    def _scratch(self) -> Operand[Scratch]:
        """The sums, as [split][row of the step][workgroup along x][side][output]."""
        problem = self._problem
        rows = min(self._slots * problem.tokens.size, self._most * problem.max_rows)
        return Operand("partial sums", Scratch(4 * self._groups * self.height * -(-rows // problem.max_rows)))

    def _splits(self, k: RowKernel) -> Int:
        size = self._problem.tokens.size
        token_tiles = maximum((k.step.rows + (size - 1)) // size, 1)
        return minimum(maximum(self._slots // token_tiles, 1), self._most)

    def _split_tiling(self) -> _Tiling:
        k = self._k
        size = self._problem.tokens.size
        token_tiles = -(-self._problem.max_rows // size)
        count = max(token_tiles, min(self._slots, self._most * token_tiles))
        self._first_token = k.group_y // self._splits(k) * size
        return _Tiling(size, (1, count), TokenTile(self._first_token, k.step.rows))

    def _write_partial(self, token: Int, offset: Int, sums: Sequence[Float]) -> None:
        k = self._k
        row = self._first_token + token
        with k.when(row < k.step.rows):
            for side, total in enumerate(sums):
                at = k.group_x * self.height + side * self.tiles.size + offset
                self._partials[self._split * k.step.rows + row, at] = total

    def _join(self) -> Launch:
        k = RowKernel("join_splits", replace(self._k.schedule, workgroup=min(self.tiles.size, 128), subgroup=0))
        stride = min(max(_JOIN_WORKGROUPS // self._groups, 1), self._problem.max_rows)
        all_tokens = _Tiling(1, (1, stride), TokenTile(0, k.step.rows))
        tiles = OutputTiles(k, replace(self._problem, tokens=all_tokens), self.height)
        partials = k.buffer(self._scratch, Element.F32, self._groups * self.height)
        splits = self._splits(k)
        for row in k.loop(k.group_y, where(splits > 1, k.step.rows, 0), stride):
            for offset in k.spread(tiles.size):
                sums = []
                for side in range(tiles.sides):
                    # All loads are issued together. Those past the last split read its sum again, and add nothing.
                    at = k.group_x * self.height + side * tiles.size + offset
                    terms = [partials[minimum(n, splits - 1) * k.step.rows + row, at] for n in range(self._most)]
                    sums.append(sum(where(n < splits, term, 0.0) for n, term in enumerate(terms)))
                for tile in tiles:
                    tiles.write(tile, row, offset, sums)
        return tiles.launch()
