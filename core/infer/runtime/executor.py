"""What an engine asks of a forward, whether it runs on this process's devices or in stages elsewhere."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from infer.backend import Device
from infer.graph.ir import Graph

if TYPE_CHECKING:
    from infer.runtime.program import Program

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class HeadInputs:
    """One run of the head, and what to read back from it."""

    table: NDArray[np.int32]
    logits: bool
    picks: bool


@dataclass(frozen=True)
class StepInputs:
    """A step."""

    body: NDArray[np.int32]
    heads: Sequence[HeadInputs]
    given: Sequence[tuple[str, int, Floats]] = ()
    """Values for some rows of a `ExternalInput`: its name, the first row, and the values."""


HeadOutput = tuple[Floats | None, Floats | None]
"""A head's logits, and its picks."""


@dataclass(frozen=True)
class Capacity:
    body_buckets: Sequence[int]
    """Rising to the most rows in a step."""
    head_buckets: Sequence[int]
    unit_bytes: Mapping[int, int]
    """What a page of each kind takes over all layers, and a slot."""
    has_top_k: bool

    @classmethod
    def of_all(cls, parts: Sequence[Capacity]) -> Capacity:
        """Of a forward that passes through each."""

        def merged(lists: Iterable[Sequence[int]]) -> list[int]:
            lists = list(lists)
            return sorted({rows for each in lists for rows in each if rows <= min(other[-1] for other in lists)})

        kinds = dict.fromkeys(kind for part in parts for kind in part.unit_bytes)
        return cls(
            merged(part.body_buckets for part in parts),
            merged(part.head_buckets for part in parts),
            {kind: sum(part.unit_bytes.get(kind, 0) for part in parts) for kind in kinds},
            any(part.has_top_k for part in parts),
        )


class Executor(Protocol):
    """Whatever it is told is carried out in that order."""

    graph: Graph
    capacity: Capacity
    counts: dict[int, int]
    """How many pages of each kind there are, and how many slots."""
    depth: int
    """How many steps it can work on at once."""
    closed: bool
    auxiliaries: set[Program]
    """They use one of its devices, and are closed with it."""

    def auxiliary_device(self, *, is_large: bool) -> Device:
        """Where a second program goes. No room was left for one that is large."""

    def start(self, order: StepInputs) -> Callable[[], list[HeadOutput]]:
        """The function waits for the answers. At a `depth` of 1, they are good only until the next step."""

    def copy(self, table: NDArray[np.int32]) -> None: ...

    def wait(self) -> None:
        """Until all that was submitted has run."""

    def most_rows(self, positions: int) -> int:
        """How many rows a step may have if they look back this far."""

    def has_room(self, counts: Mapping[int, int], promised: bool) -> bool:
        """For so many pages and slots. What was `promised` at load is refused only by a limit."""

    def resize_cache(self, kind: int, count: int) -> None:
        """Have `count` pages of a kind, or slots, keeping what is in them."""

    def expert_counts(self) -> tuple[int, int]:
        """The hits and misses of its caches of experts. It may be called from any thread."""

    def close(self) -> None: ...
