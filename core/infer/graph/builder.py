"""Symbolic tensors. Running a forward on them writes down its graph."""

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
        """An op whose first input is this tensor, and whose one output has its shape if it is as wide."""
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
        """Matrices that want the same transform of the same tensor share it."""
        if transform is None:
            return self
        return self.step.once((self.activation, transform), lambda: self.apply(transform.op, *transform.constants))

    def __add__(self, other: Tensor | Constant | float) -> Tensor:
        return self._combine(operator.add, other)

    def __mul__(self, other: Tensor | Constant | float) -> Tensor:
        return self._combine(operator.mul, other)

    __radd__, __rmul__ = __add__, __mul__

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

    def apply(self, op: Op, *inputs: Tensor | Input) -> tuple[Tensor, ...]:
        sources = tuple(source.activation if isinstance(source, Tensor) else source for source in inputs)
        outputs = tuple(map(Activation, op.widths(*(source.width for source in sources))))
        self._nodes.append(Node(op, sources, outputs))
        return tuple(Tensor(self, output, (output.width,)) for output in outputs)

    def given(self, given: ExternalInput) -> Tensor:
        return Tensor(self, given, (given.width,))

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Something that every layer with the same key shares."""
        if key not in self._shared:
            self._shared[key] = make()
        shared: T = self._shared[key]
        return shared

    def page_table(self, window: int | None) -> int:
        """The kind of page table for layers that look this far back."""
        if window not in self._windows:
            self._windows.append(window)
        return self._windows.index(window)

    def graph(self, result: Tensor) -> Graph:
        assert isinstance(result.activation, Activation)
        return Graph(tuple(self._nodes), result.activation, tuple(self._windows))
