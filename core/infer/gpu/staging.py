"""The main loop of a tiled matmul, which brings runs of columns into workgroup memory.

The loads of the next run are issued before this run is multiplied, and wait in registers meanwhile.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from infer.gpu.split_k import SplitK
from infer.lang import Int, Kernel, Prefetch, Value, minimum
from infer.lang.prefetch import Reader


@dataclass(frozen=True)
class _Copy:
    """What one invocation brings into workgroup memory. Copies in exclusive branches share `registers`."""

    registers: Hashable
    read: Reader
    put: Callable[[list[Value]], None]


@dataclass(frozen=True)
class Stager:
    """How the units of a row get from a buffer into workgroup memory.

    For weights, `read` takes the matrix, its row and a unit of that; `put` takes the matrix, the row and unit in
    workgroup memory, and what was read. For activations both are the same, without the matrix.
    """

    read: Callable[..., Sequence[Any]]
    put: Callable[..., None]


class StagedLoop:
    """Traces the loop over a workgroup's columns. The activations have `units` units of `unit` columns in a row."""

    def __init__(self, k: Kernel, share: SplitK, columns: int, tokens: int, unit: int, units: int) -> None:
        self._k = k
        self._share = share
        self._columns = columns
        self._tokens = tokens
        self._unit = unit
        self._units = units

    def runs(self, weights: Stager, activations: Stager) -> Iterator[Int]:
        """Gives the first column of each run, once the whole run is in workgroup memory."""
        k = self._k
        share = self._share
        registers = defaultdict[Hashable, Prefetch](partial(Prefetch, k))

        def copies() -> Iterator[_Copy]:
            return itertools.chain(self._weight_copies(weights), self._activation_copies(activations))

        with k.when(share.start < share.stop):
            for copy in copies():
                registers[copy.registers].issue(copy.read, share.start)
        for column in k.loop(share.start, share.stop, share.depth):
            for copy in copies():
                copy.put(registers[copy.registers].take(copy.read, column))
                registers[copy.registers].issue(copy.read, share.next_run(column))
            k.barrier()
            yield column
            k.barrier()

    def _weight_copies(self, stager: Stager) -> Iterator[_Copy]:
        tiles = self._share.tiles
        for tile in tiles:
            for side, matrix in enumerate(tile.matrices):
                # If a gate's rows occupy only half of the workgroup, the other half takes the up matrix's.
                local = (self._k.local + side * (self._k.workgroup // 2)) % self._k.workgroup
                for n, row, unit in self._items(local, tiles.size, matrix.unit):
                    read = partial(stager.read, matrix, tile.row(row))
                    put = partial(stager.put, matrix, side * tiles.size + row, unit)
                    yield _Copy((side, n), _at_column(read, unit, matrix.unit, self._columns // matrix.unit), put)

    def _activation_copies(self, stager: Stager) -> Iterator[_Copy]:
        for n, token, unit in self._items(self._k.local, self._tokens, self._unit):
            read = partial(stager.read, self._share.tiles.vector(token))
            yield _Copy(n, _at_column(read, unit, self._unit, self._units), partial(stager.put, token, unit))

    def _items(self, local: Int, rows: int, unit: int) -> Iterator[tuple[int, Int, Int]]:
        """An invocation's units of a run, each as its number, its row, and its place in the row."""
        k = self._k
        units = self._share.depth // unit
        for first in range(0, rows * units, k.workgroup):
            with k.when(first + k.workgroup <= rows * units or local < rows * units - first):
                yield first, local // units + first // units, local % units


def _at_column(read: Callable[[Int], Sequence[Any]], unit: Int, size: int, units: int) -> Reader:
    """Reads a unit of the run that starts at a column. Past the end of the row, it reads the row's last unit."""
    return lambda column: read(minimum(column // size + unit, units - 1))
