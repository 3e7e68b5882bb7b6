"""What a sequence may have besides its token ids."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from infer.ops import Floats


@dataclass(frozen=True)
class Media:
    coordinates: NDArray[np.int32]
    """[token, (time, row, column)] of the first tokens. Later ones count on from the largest, on every axis."""
    given: Sequence[tuple[range, Mapping[str, Floats]]]
    """Runs of positions, each with its rows of every `Given` in the graph."""

    def coordinates_of(self, positions: range) -> NDArray[np.int32]:
        known = self.coordinates[positions.start : positions.stop]
        later = np.arange(positions.start + len(known), positions.stop, dtype=np.int32) - len(self.coordinates)
        return np.concatenate([known, (later + self.coordinates.max() + 1)[:, None].repeat(3, axis=1)])

    def rows_of(self, positions: range) -> Iterator[tuple[str, int, Floats]]:
        """The name of a `Given`, how far into the positions some of its rows go, and those rows."""
        for run, values in self.given:
            if (first := max(run.start, positions.start)) < (end := min(run.stop, positions.stop)):
                for name, rows in values.items():
                    yield name, first - positions.start, rows[first - run.start : end - run.start]
