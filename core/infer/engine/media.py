"""What a sequence may have besides its token ids."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from infer.ops import Floats


@dataclass(frozen=True)
class Media:
    """The images of a sequence: where they are, and the rows that stand in for their placeholder tokens."""

    coordinates: NDArray[np.int32]
    """[token, (time, row, column)] of the first tokens. Later ones count on from the largest, on every axis."""
    external: Sequence[tuple[range, Callable[[], Mapping[str, Floats]]]]
    """Runs of positions, each with a function for its rows by `ExternalInput`. One in the cache is never called."""
    digests: Sequence[bytes] = ()
    """A hash of the image of each run."""
    is_bidirectional: bool = False
    """Whether the tokens of a run attend to each other, so that they must all be in one step."""

    def last_boundary(self, position: int) -> int:
        """The last position, up to this one, at which a step or a cached prefix may end."""
        runs = (run for run, _ in self.external) if self.is_bidirectional else ()
        return next((run.start for run in runs if position in run), position)

    def step_end(self, start: int, end: int) -> int:
        """Where a step from `start` ends in place of `end`: before an image that it would cut, or else after it."""
        boundary = self.last_boundary(end)
        if boundary == end or boundary > start:
            return boundary
        return next(run.stop for run, _ in self.external if end in run)

    def write_keys(self, tokens: NDArray[np.int64]) -> None:
        """Put negative numbers that stand for the content of each run in place of its tokens."""
        for (run, _), digest in zip(self.external, self.digests, strict=True):
            tokens[run.start : run.stop] = np.resize(np.frombuffer(digest, np.int64), len(run)) | np.int64(-(2**63))

    def coordinates_of(self, positions: range) -> NDArray[np.int32]:
        known = self.coordinates[positions.start : positions.stop]
        later = np.arange(positions.start + len(known), positions.stop, dtype=np.int32) - len(self.coordinates)
        return np.concatenate([known, (later + self.coordinates.max() + 1)[:, None].repeat(3, axis=1)])

    def rows_of(self, positions: range) -> Iterator[tuple[str, int, Floats]]:
        """The name of an `ExternalInput`, how far into the positions some of its rows go, and those rows."""
        for run, values in self.external:
            first = max(run.start, positions.start)
            end = min(run.stop, positions.stop)
            if first < end:
                for name, rows in values().items():
                    yield name, first - positions.start, rows[first - run.start : end - run.start]
