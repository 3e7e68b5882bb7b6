"""Estimates the importance of each matrix's columns from the weights alone, for when there is no importance matrix.

A few channels of a trained model carry values that are hundreds of times the usual, and an error in a column that reads
one of them costs more than those of all the others. The weights show such channels in two ways:

- What writes the channel is large: a norm's weight, or the rows of gate and up.
- The columns that read it stand out. Training shrinks those that must ignore it, and grows those that use it.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from infer.cache import fingerprint
from infer.checkpoints.views import pieces
from infer.code_version import code_version
from infer.graph.ir import Activation, Constant, Graph, Input, Node, Weight, inputs_of
from infer.model.quantize.encoding import Floats, LazyImportance, decoded
from infer.model.quantize.roles import is_table
from infer.ops import Elementwise, Experts, LayerNorm, MatMul, RmsNorm
from infer.weights import TensorUse

_LEAST_ROWS = 64
"""The columns of a matrix with fewer rows differ mostly by chance."""
_MOST_DEVIATION = 16
"""A column that is further from the median counts no more, since it may simply be unused."""
_IN_MEMORY = 2**20
"""Weights that are resident at once."""


class ImportanceEstimate:
    """The estimates for the matrices of some graphs. No weight is read until an estimate is."""

    def __init__(self, graphs: Sequence[Graph], uses: Sequence[TensorUse]) -> None:
        nodes = [node for graph in graphs for node in graph.nodes]
        self._writers: dict[Input, Node] = {output: node for node in nodes for output in node.outputs}
        self._readers = defaultdict[Input, list[Weight]](list)
        self._estimates: dict[tuple[str, int], Callable[[], Floats]] = {}
        for node in nodes:
            if type(node.op) is MatMul:
                self._readers[node.inputs.x] += inputs_of([node], Weight)
            elif type(node.op) is Experts:
                gates, ups, downs = (getattr(node.inputs, name) for name in ("gates", "ups", "downs"))
                self._readers[node.inputs.x] += [gates, ups]
                self._add([downs], functools.partial(self._of_experts, node.inputs.x, gates, ups, downs, node.op.count))
        for x, readers in self._readers.items():
            self._add(readers, functools.partial(self._of_input, x))
        self._tables = {use.stored.name for use in uses if is_table(use)}
        estimator: type = type(self)
        sources = [code_version(estimator), *(origin.identity for use in uses for origin in use.stored.origins)]
        self._identity = fingerprint(str(sources)) if all(sources) else None

    def of(self, name: str, columns: int) -> LazyImportance | None:
        """The estimate for the tensor of this name in a file. A table has none, since all its columns count."""
        read = None if name in self._tables else self._estimates.get((name, columns))
        return LazyImportance(read, self._identity) if read else None

    def _add(self, matrices: Sequence[Weight], estimate: Callable[[], Floats]) -> None:
        @functools.cache
        def read() -> Floats:
            with np.errstate(all="ignore"):  # A weight that is not finite is refused when it is encoded.
                return estimate()

        for matrix in matrices:
            self._estimates.setdefault((matrix.stored.name, matrix.stored.shape[1]), read)

    def _of_input(self, x: Input) -> Floats:
        """All the matrices that read one activation share an estimate: [1, columns]."""
        return _importance(self._mean_squares(x)[None], self._readers[x])

    def _of_experts(self, x: Input, gates: Weight, ups: Weight, downs: Weight, count: int) -> Floats:
        """The estimate for each expert's `down`: [experts, columns]."""
        inputs = self._mean_squares(x)
        inner = _product_squares(gates, inputs) * _product_squares(ups, inputs)
        return _importance(inner.reshape(count, -1), [downs])

    def _mean_squares(self, x: Input) -> Floats:
        """How large each channel is beside the others, if the channels that enter a norm are alike and independent."""
        if isinstance(x, Constant):
            return np.square(x.read())
        ones = np.ones(x.width, np.float32)
        node = self._writers.get(x)
        if node is None:
            return ones
        if isinstance(node.op, RmsNorm | LayerNorm):
            return np.resize(sum(map(self._mean_squares, inputs_of([node], Constant))), x.width)
        if type(node.op) is MatMul:
            products = zip(inputs_of([node], Weight), node.outputs, strict=True)
            matrix = next(weight for weight, output in products if output is x)
            source = self._writers.get(node.inputs.x)
            is_normed = source is not None and isinstance(source.op, RmsNorm | LayerNorm)
            return _product_squares(matrix, self._mean_squares(node.inputs.x) if is_normed else None)
        if isinstance(node.op, Elementwise) and (node.op.formula is operator.mul or len(node.inputs) == 1):
            factors = (each for each in node.inputs if isinstance(each, Activation | Constant))
            return functools.reduce(operator.mul, map(self._mean_squares, factors), ones)
        return ones


def _importance(mean_squares: Floats, readers: Sequence[Weight]) -> Floats:
    """Join both signs of an outlier, for a stack of matrices that has a row of `mean_squares` for each."""
    matrices = len(mean_squares)
    deviation = np.ones_like(mean_squares)
    for reader in readers:
        if reader.width >= _LEAST_ROWS * matrices:
            columns = _over_median(_column_squares(reader, matrices)).clip(1 / _MOST_DEVIATION, _MOST_DEVIATION)
            deviation = np.maximum(deviation, np.maximum(columns, 1 / columns))
    # A small weight in a norm often stands before a large channel, so it does not make a column count much less.
    return np.asarray(np.nan_to_num((1 + _over_median(mean_squares)) * deviation**2), np.float32)


def _over_median(values: Floats) -> Floats:
    """Each row over its median. A row that is mostly zeros tells nothing, and becomes ones."""
    median = np.median(values, axis=1, keepdims=True)
    return np.where(median > 0, values / median, np.float32(1))


def _column_squares(stack: Weight, matrices: int) -> Floats:
    """The sum of squares in each column of each matrix. In float64, the order of the rows does not show in it."""
    rows = stack.width // matrices
    sums = [
        sum(piece.sum(axis=0, dtype=np.float64) for piece in _squares(stack, first, first + rows))
        for first in range(0, stack.width, rows)
    ]
    return np.array(sums, np.float32)


def _product_squares(matrix: Weight, inputs: Floats | None) -> Floats:
    """The mean square of each output, for independent inputs with these mean squares, or else with equal ones."""
    inputs = np.ones(matrix.stored.shape[1], np.float32) if inputs is None else inputs
    return np.concatenate([np.einsum("ij,j->i", piece, inputs) for piece in _squares(matrix, 0, matrix.width)])


def _squares(matrix: Weight, first: int, stop: int) -> Iterator[Floats]:
    for piece in pieces(matrix.stored, _IN_MEMORY, first, stop):
        yield np.square(decoded(piece.format, piece.data)).reshape(piece.shape)
