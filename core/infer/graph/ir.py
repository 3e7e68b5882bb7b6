"""The graph: ops in the order that they run, and what flows between them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from infer.checkpoints import StoredTensor
from infer.kernels import Operands
from infer.ops import Op, Select


@dataclass(frozen=True, eq=False)
class Activation:
    """A float32 tensor of [rows, width] that one node writes."""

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
        """Derive another constant from this one."""
        return replace(self, width=width or self.width, read=lambda: np.ravel(change(self.read())).astype(np.float32))


@dataclass(frozen=True)
class Transform:
    """An op to apply to an activation, with the constants that are its other inputs."""

    op: Op
    constants: tuple[Constant, ...] = ()


@dataclass(frozen=True)
class Wrapping:
    """How a matrix that is stored in another basis is used. A use that has no transform here is refused."""

    before_product: Transform | None = None
    after_lookup: Transform | None = None


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix of [outputs, inputs], with the bias that `x @ weight` adds."""

    stored: StoredTensor
    bias: Constant | None = None
    wrapping: Wrapping | None = None
    origin: Origin | None = None
    borrowed: Literal["table", "multiplied"] | None = None
    """If another program holds it, how that one uses it. This decides its layout, so that both can read one buffer."""
    rows: Sequence[int] | None = None
    """If it is a part of its origin's matrix, which rows of that it has."""

    @property
    def width(self) -> int:
        return self.stored.shape[0]


@dataclass(frozen=True, eq=False)
class KvCache:
    """One layer's paged keys, or its paged values. `kind` is the index of its page table."""

    width: int
    kind: int
    head_dim: int


@dataclass(frozen=True, eq=False)
class State:
    """The recurrent state that one layer carries from token to token, for each sequence."""

    width: int


@dataclass(frozen=True)
class ExternalInput:
    """Rows that the host writes before a step, such as an image's."""

    name: str
    width: int


Input = Activation | Constant | Weight | KvCache | State | ExternalInput
InputT = TypeVar("InputT", Activation, Constant, Weight, KvCache, State, ExternalInput)


@dataclass(frozen=True, eq=False, init=False)
class Node:
    """One use of an op. Its operands can be read by the names that the op gives them, as in `node.inputs.x`."""

    op: Op
    inputs: Operands[Input]
    outputs: Operands[Activation]

    def __init__(self, op: Op, inputs: Iterable[Input], outputs: Iterable[Activation]) -> None:
        inputs = Operands.named(inputs, op.input_names)
        outputs = Operands.named(outputs, op.output_names)
        vars(self).update(op=op, inputs=inputs, outputs=outputs)

    @classmethod
    def of(cls, op: Op, *inputs: Input) -> Node:
        """A node with new activations for its outputs."""
        return cls(op, inputs, map(Activation, op.widths(*(source.width for source in inputs))))

    @property
    def log_entry_width(self) -> int:
        """The floats that a token takes in the op's draft log, or 0 if it cannot keep one."""
        return self.op.log_entry_width(*(source.width for source in self.inputs))


@dataclass(frozen=True)
class Graph:
    """A traced forward. Each node comes after those that write its inputs."""

    nodes: tuple[Node, ...]
    result: Activation
    windows: tuple[int | None, ...]
    """The sliding window of each page table, or None for full attention."""
    hidden: Activation | None = None
    """A second result, from the same rows as the logits: the hidden state that a multi-token head goes on from."""

    @property
    def outputs(self) -> list[Activation]:
        """What the host may read after a step."""
        return [self.result, self.hidden] if self.hidden else [self.result]

    def nodes_for_result(self) -> list[Node]:
        """The nodes that the result depends on, in order."""
        needed: set[Input] = {self.result}
        nodes = []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                nodes.append(node)
                needed.update(node.inputs)
        return nodes[::-1]

    @property
    def logged_tokens(self) -> int:
        """The longest draft that a step can verify and leave all recurrent state alone."""
        recurrences = (node for node in self.nodes if inputs_of([node], State))
        return min((vars(node.op)["log"] if node.log_entry_width else 0 for node in recurrences), default=0)

    @cached_property
    def has_pooling(self) -> bool:
        """Whether the result is pooled from the rows, as an embedding is, and so is not each token's logits."""
        return any(isinstance(node.op, Select) for node in self.nodes)

    @cached_property
    def long_after(self) -> int | None:
        """The length past which a sequence is a long one, if some op tells those apart."""
        return min((node.op.long_after for node in self.nodes if node.op.long_after), default=None)

    @cached_property
    def needs_whole_sequence(self) -> bool:
        return any(node.op.needs_whole_sequence for node in self.nodes)


def inputs_of(nodes: Iterable[Node], kind: type[InputT]) -> list[InputT]:
    """The distinct inputs of one type, in order of first use."""
    return list(dict.fromkeys(source for node in nodes for source in node.inputs if isinstance(source, kind)))
