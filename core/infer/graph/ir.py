"""The graph: ops in the order that they run, and what flows between them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from infer.checkpoints import StoredTensor
from infer.ops import Op, Select


@dataclass(frozen=True, eq=False)
class Activation:
    """float32 [rows, width], written by one node."""

    width: int


@dataclass(frozen=True)
class Origin:
    """Where a forward took a tensor from: its entry in the table of names, and its layer."""

    entry: str
    layer: int | None


@dataclass(frozen=True, eq=False)
class Constant:
    """A float32 vector, read when the program is built."""

    name: str
    width: int
    read: Callable[[], NDArray[np.float32]]
    origin: Origin | None = None

    def map(self, change: Callable[[NDArray[np.float32]], ArrayLike], width: int | None = None) -> Constant:
        """Another constant, worked out from this one."""
        return replace(self, width=width or self.width, read=lambda: np.ravel(change(self.read())).astype(np.float32))


@dataclass(frozen=True)
class Transform:
    """An op that takes activations and then these constants."""

    op: Op
    constants: tuple[Constant, ...] = ()


@dataclass(frozen=True)
class Wrapping:
    """How a matrix that is stored in another basis is used. A use that has no transform here is refused."""

    before_product: Transform | None = None
    after_lookup: Transform | None = None


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix, [outputs, inputs], with the bias that `x @ weight` adds."""

    stored: StoredTensor
    bias: Constant | None = None
    wrapping: Wrapping | None = None
    origin: Origin | None = None

    @property
    def width(self) -> int:
        return self.stored.shape[0]


@dataclass(frozen=True, eq=False)
class Cache:
    """One layer's keys, or its values."""

    width: int
    kind: int
    head_dim: int


@dataclass(frozen=True, eq=False)
class State:
    """What one layer carries from token to token, for each sequence."""

    width: int


@dataclass(frozen=True)
class ExternalInput:
    """Rows that the host writes before a step, such as an image's."""

    name: str
    width: int


Input = Activation | Constant | Weight | Cache | State | ExternalInput
InputT = TypeVar("InputT", Activation, Constant, Weight, Cache, State, ExternalInput)


@dataclass(frozen=True, eq=False)
class Node:
    op: Op
    inputs: tuple[Input, ...]
    outputs: tuple[Activation, ...]


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]
    result: Activation
    windows: tuple[int | None, ...]
    """For each kind of page table, how far back its layers look."""

    @property
    def pools(self) -> bool:
        """Whether its result is made from several rows or from chosen ones, and so is not each token's logits."""
        return any(isinstance(node.op, Select) for node in self.nodes)

    @property
    def needs_whole_sequence(self) -> bool:
        return any(node.op.needs_whole_sequence for node in self.nodes)


def inputs_of(nodes: Iterable[Node], kind: type[InputT]) -> list[InputT]:
    """Each input of a kind once, in order of first use."""
    return list(dict.fromkeys(source for node in nodes for source in node.inputs if isinstance(source, kind)))
