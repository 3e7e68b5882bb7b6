"""Symbolic tensors. Running a forward on them records its graph."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

from infer.graph.ir import Activation, Constant, ExternalInput, Graph, Input, Node, Transform, Weight
from infer.ops import Elementwise, MatMul, Op

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value for each token of the step. `shape` is one token's; changing it moves no data."""

    step: Step
    activation: Activation | ExternalInput
    shape: tuple[int, ...]

    @property
    def width(self) -> int:
        return self.activation.width

    def apply(self, op: Op, *others: Tensor | Input) -> Tensor:
        """Apply an op with one output to this tensor and `others`. A result of the same width keeps the shape."""
        (result,) = self.step.apply(op, self, *others)
        return Tensor(self.step, result.activation, self.shape) if result.width == self.width else result

    def __matmul__(self, weight: Weight) -> Tensor:
        if not isinstance(weight, Weight):
            raise TypeError(f"x @ w takes a matrix, not a {type(weight).__name__}. A vector goes with + or *")
        if weight.stored.shape[1] != self.width:
            raise ValueError(f"{weight.stored.name} takes rows of {weight.stored.shape[1]}, not {self.width}")
        x = self.transformed(weight.wrapping.before_product if weight.wrapping else None)
        (product,) = self.step.apply(MatMul(), x, weight)
        return product + weight.bias if weight.bias else product

    def transformed(self, transform: Transform | None) -> Tensor:
        """Apply a weight's input transform. Weights that need the same transform of a tensor share one node."""
        if transform is None:
            return self
        return self.step.once((self.activation, transform), lambda: self.apply(transform.op, *transform.constants))

    def __add__(self, other: Tensor | Constant | float) -> Tensor:
        return self._combine(operator.add, other)

    def __mul__(self, other: Tensor | Constant | float) -> Tensor:
        return self._combine(operator.mul, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def _combine(self, formula: Callable[..., object], other: Tensor | Constant | float) -> Tensor:
        if isinstance(other, Tensor | Constant):
            return self.apply(Elementwise(formula), other)
        return self.apply(Elementwise(formula, (float(other),)))


class Step:
    """The ragged batch that a forward is given: tokens of any number of sequences, their positions and caches."""

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._windows: list[int | None] = []
        self._shared: dict[Hashable, Any] = {}
        self._hidden: Activation | None = None

    def apply(self, op: Op, *inputs: Tensor | Input) -> tuple[Tensor, ...]:
        node = Node.of(op, *(source.activation if isinstance(source, Tensor) else source for source in inputs))
        self._nodes.append(node)
        return tuple(Tensor(self, output, (output.width,)) for output in node.outputs)

    def external_input(self, external: ExternalInput) -> Tensor:
        return Tensor(self, external, (external.width,))

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Call `make` the first time that a key is seen, so that layers can share its result."""
        if key not in self._shared:
            self._shared[key] = make()
        shared: T = self._shared[key]
        return shared

    def page_table(self, window: int | None) -> int:
        """The index of the page table for layers with this sliding window."""
        if window not in self._windows:
            self._windows.append(window)
        return self._windows.index(window)

    def keep_hidden(self, hidden: Tensor) -> None:
        """Makes a tensor the graph's second result."""
        assert isinstance(hidden.activation, Activation)
        self._hidden = hidden.activation

    def graph(self, result: Tensor) -> Graph:
        assert isinstance(result.activation, Activation)
        return Graph(tuple(self._nodes), result.activation, tuple(self._windows), self._hidden)
