"""The interface through which the engine runs a model, on this process's devices or in pipeline stages."""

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
    """What one run of the head is given. The logits of its first rows are read back, and the others are sampled."""

    table: NDArray[np.int32]
    logit_rows: int
    masks: Floats | None = None
    """The bits of the tokens that the first rows allow, if any row has a mask."""


@dataclass(frozen=True)
class StepInputs:
    """The step tables of one step: the body's, and one for each run of the head."""

    body: NDArray[np.int32]
    heads: Sequence[HeadInputs]
    external: Sequence[tuple[str, int, Floats]] = ()
    """Values for some rows of an `ExternalInput`: its name, the first row, and the values."""


HeadOutput = tuple[Floats | None, list[int]]
"""From one run of the head: the logits that were asked for, if any, and the tokens of the other rows."""


@dataclass(frozen=True)
class Capacity:
    """The step sizes that an executor was compiled for, in ascending order, and what its KV cache costs."""

    body_buckets: Sequence[int]
    head_buckets: Sequence[int]
    unit_bytes: Mapping[int, int]
    """The bytes of one KV page of each kind, and of one state slot, over all layers."""
    has_sampler: bool
    """Whether tokens can be drawn on the device."""

    @classmethod
    def of_all(cls, parts: Sequence[Capacity]) -> Capacity:
        """The capacity of a model that is spread over these devices or stages."""

        def merged(lists: Iterable[Sequence[int]]) -> list[int]:
            lists = list(lists)
            return sorted({rows for each in lists for rows in each if rows <= min(other[-1] for other in lists)})

        kinds = dict.fromkeys(kind for part in parts for kind in part.unit_bytes)
        return cls(
            merged(part.body_buckets for part in parts),
            merged(part.head_buckets for part in parts),
            {kind: sum(part.unit_bytes.get(kind, 0) for part in parts) for kind in kinds},
            any(part.has_sampler for part in parts),
        )


class Executor(Protocol):
    """Runs the steps of a model and holds its KV cache. Calls take effect in the order that they are made."""

    graph: Graph
    capacity: Capacity
    cache_counts: dict[int, int]
    """How many KV pages of each kind are allocated, and how many state slots."""
    max_in_flight: int
    """How many steps can be in flight at once."""
    closed: bool
    auxiliaries: set[Program]
    """Programs that serve this model, such as a draft model or a vision encoder. They are closed with it."""

    def auxiliary_device(self, *, is_large: bool) -> Device:
        """The device for an auxiliary program. Placement has reserved no memory for a large one."""

    def start(self, inputs: StepInputs) -> Callable[[], list[HeadOutput]]:
        """Submits a step, and returns a function that waits for it. With one in flight, the next reuses its outputs."""

    def copy(self, table: NDArray[np.int32]) -> None:
        """Copy the KV pages and state slots that a copy table lists."""

    def wait(self) -> None:
        """Block until all that was submitted has run."""

    def max_step_rows(self, positions: int) -> int:
        """How many rows a step may have if they attend to so many positions."""

    def cache_fits(self, counts: Mapping[int, int], promised: bool) -> bool:
        """Whether the cache can grow to these counts. Only a hard limit refuses what was `promised` at load."""

    def resize_cache(self, kind: int, count: int) -> None:
        """Set the number of KV pages of a kind, or of state slots, and keep their contents."""

    def expert_counts(self) -> tuple[int, int]:
        """The hits and misses of the expert caches. This may be called from any thread."""

    def close(self) -> None: ...
