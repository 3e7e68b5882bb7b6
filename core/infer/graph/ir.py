"""The graph: ops in the order that they run, and what flows between them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from infer.checkpoints import StoredTensor
from infer.ops import Op


@dataclass(frozen=True, eq=False)
class Activation:
    """float32 [rows, width], written by one node."""

    width: int


@dataclass(frozen=True, eq=False)
class Constant:
    """A float32 vector, read when the program is built."""

    name: str
    width: int
    read: Callable[[], NDArray[np.float32]]


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix, [outputs, inputs], with the bias that `x @ weight` adds."""

    stored: StoredTensor
    bias: Constant | None = None

    @property
    def width(self) -> int:
        return self.stored.shape[0]


@dataclass(frozen=True, eq=False)
class Cache:
    """One layer's keys, or its values."""

    width: int
    kind: int


Input = Activation | Constant | Weight | Cache
InputT = TypeVar("InputT", Activation, Constant, Weight, Cache)


@dataclass(frozen=True, eq=False)
class Node:
    op: Op
    inputs: tuple[Input, ...]
    outputs: tuple[Activation, ...]


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]
    logits: Activation
    windows: tuple[int | None, ...]
    """For each kind of page table, how far back its layers look."""


def inputs_of(nodes: Iterable[Node], kind: type[InputT]) -> list[InputT]:
    """Each input of a kind once, in order of first use."""
    return list(dict.fromkeys(source for node in nodes for source in node.inputs if isinstance(source, kind)))
