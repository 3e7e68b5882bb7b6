"""What every matmul kernel shares: which outputs and tokens a workgroup has, and int8 activations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from infer.gpu.layout import FloatRows, Packed, PackedRows, bind_rows, is_tuned
from infer.kernels import Launch, Operand, PerRows, Site
from infer.lang import (
    Array,
    Element,
    Float,
    Int,
    bits_of,
    dot4,
    float_from_bits,
    fma,
    maximum,
    minimum,
    round_to_int,
    to_float,
    where,
)
from infer.ops import GatedMatMul, MatMul, RowKernel
from infer.packing import CHUNK, STEPS
from infer.tensor import Matrix, Rows, Scratch


def matrices_of(site: Site[Any]) -> list[Matrix]:
    return [operand.spec for operand in site.inputs if isinstance(operand.spec, Matrix)]


def all_tuned(site: Site[Any]) -> bool:
    return all(map(is_tuned, matrices_of(site)))


def takes_int8(site: Site[Any]) -> list[bool]:
    """For each matrix, whether it may meet int8 activations."""
    return [site.settings.activations == "int8" and isinstance(m.layout, Packed) for m in matrices_of(site)]


@dataclass(frozen=True)
class Batch:
    """A workgroup's tokens: the places from `first` on, and before `end`, in a list of rows of the output."""

    first: Int
    end: Int
    row: Callable[[Int], Int] = lambda place: place
    expert: Int = 0
    """Whose weights they meet. If the stack has no such expert, their outputs are zeros."""


class Batching(Protocol):
    """How a launch deals its tokens to workgroups."""

    @property
    def size(self) -> int:
        """Most tokens in a batch."""

    @property
    def grid(self) -> tuple[int, int | PerRows]:
        """Batches along x, and along y."""

    def batch(self, k: RowKernel, x: Int) -> Batch: ...


@dataclass(frozen=True)
class InOrder:
    """Runs of the step's rows."""

    size: int

    @property
    def grid(self) -> tuple[int, PerRows]:
        return 1, PerRows(self.size)

    def batch(self, k: RowKernel, x: Int) -> Batch:
        return Batch(k.group_y * self.size, k.step.rows)


@dataclass(frozen=True)
class Product:
    """One launch's work: x times each matrix, or, with an activation, times a gate and an up matrix together."""

    x: Operand[Rows | Scratch]
    matrices: Sequence[Operand[Matrix]]
    outputs: Sequence[Operand[Rows | Scratch]]
    batching: Batching
    max_rows: int
    activation: Callable[[Float], Float] | None = None
    experts: int = 1
    """How many each matrix is a stack of."""
    uses: int = 1
    """Neighbouring rows of the output that come from one vector of x."""

    @classmethod
    def of(cls, site: Site[MatMul | GatedMatMul], tokens: int) -> Product:
        activation = site.op.activation if isinstance(site.op, GatedMatMul) else None
        return cls(site.inputs[0], site.inputs[1:], site.outputs, InOrder(tokens), site.max_rows, activation)

    @property
    def columns(self) -> int:
        return self.matrices[0].spec.columns

    @property
    def weight_rows(self) -> int:
        """That the batches along x read between them."""
        return sum(matrix.spec.rows for matrix in self.matrices) // self.experts * self.batching.grid[0]

    @property
    def vectors(self) -> int:
        """That x has for each row of the step."""
        return self.x.spec.row_bytes // (4 * self.columns)

    @property
    def layouts(self) -> list[Any]:
        return [matrix.spec.layout for matrix in self.matrices]

    def bind_x(self, k: RowKernel) -> Array:
        """With a row for each vector."""
        return k.buffer(self.x, Element.F32, self.columns)


@dataclass(frozen=True)
class Block:
    """A workgroup's outputs: from `first` on, of one matrix, or of a gate and an up matrix together."""

    matrices: Sequence[PackedRows | FloatRows]
    out: Array
    first: Int
    outputs: int
    """In the whole matrix, or in one expert."""
    expert: Int

    def row(self, offset: Int) -> Int:
        """A row that is safe to read, even past the last output."""
        return self.expert * self.outputs + minimum(self.first + offset, self.outputs - 1)


class Blocks:
    """Deals a product to the workgroups, each of which reads `rows` rows of weights for one batch of tokens."""

    def __init__(self, k: RowKernel, product: Product, rows: int) -> None:
        self._k, self._product = k, product
        self.sides = 2 if product.activation else 1
        self.size = rows // self.sides
        widths = [matrix.spec.rows // product.experts for matrix in product.matrices[:: self.sides]]
        counts = [-(-width // self.size) for width in widths]
        self._groups = sum(counts)
        self._group = k.group_x % self._groups if product.batching.grid[0] > 1 else k.group_x
        self._batch = batch = product.batching.batch(k, k.group_x // self._groups)
        self.has_tokens, self._has_weights = batch.first < batch.end, batch.expert < product.experts

        matrices = [bind_rows(k, operand) for operand in product.matrices]
        self._blocks: list[tuple[range, Block]] = []
        for n, (operand, width) in enumerate(zip(product.outputs, widths, strict=True)):
            groups, out = (
                range(sum(counts[:n]), sum(counts[: n + 1])),
                k.buffer(operand, Element.F32, width, writable=True),
            )
            first = (self._group - groups.start) * self.size
            self._blocks.append((groups, Block(matrices[n : n + self.sides], out, first, width, batch.expert)))

    def __iter__(self) -> Iterator[Block]:
        """Traces the loop's body once for each matrix, as a branch. No barrier belongs in it."""
        for groups, block in self._blocks:
            with self._k.when(len(self._blocks) == 1 or (self._group >= groups.start) & (self._group < groups.stop)):
                yield block

    def count(self) -> Int:
        """How many outputs this workgroup's block has. A matrix's last may be short."""
        left: Int = 0
        for groups, block in self._blocks:
            left = where(self._group >= groups.start, block.outputs - block.first, left)
        return minimum(left, self.size)

    def weights(self) -> Iterator[tuple[Block, int, PackedRows | FloatRows]]:
        """The same for each side of the block, and only if the batch has weights."""
        with self._k.when(self._has_weights):
            yield from ((block, side, matrix) for block in self for side, matrix in enumerate(block.matrices))

    def rounds(self, columns: int) -> Iterator[Int]:
        """A loop over the first of every so many columns, which a batch without weights skips. It may have barriers."""
        return self._k.loop(0, where(self._has_weights, self._product.columns, 0), columns)

    def vector(self, token: Int) -> Int:
        """Which vector of x a token of the batch has. Past the batch's end, its last is given again."""
        return self._batch.row(minimum(self._batch.first + token, self._batch.end - 1)) // self._product.uses

    def write(self, block: Block, token: Int, offset: Int, sums: Sequence[Float]) -> None:
        """`sums` has one value for each side."""
        place, gated = self._batch.first + token, self._product.activation
        with self._k.when((place < self._batch.end) & (block.first + offset < block.outputs)):
            block.out[self._batch.row(place), block.first + offset] = gated(sums[0]) * sums[1] if gated else sums[0]

    def launch(self) -> Launch:
        k, (x, y) = self._k, self._product.batching.grid
        return Launch(k, tuple(memory.key for memory in k.parameters), (x * self._groups, y))


def quantize_chunk(x: Array, row: Int, chunk: Int) -> tuple[list[Int], list[Float]]:
    """Eight words of signed bytes; and their scale, with the sums of the first 16, the last 16 and all 32 values."""
    values = [value for at in range(0, CHUNK, 4) for value in x.load4(row, chunk * CHUNK + at)]
    # Compared as integers, a NaN is the largest, so it reaches the scale and does not turn into a number.
    top = float_from_bits(functools.reduce(maximum, (bits_of(value) & 0x7FFFFFFF for value in values)))
    inverse, scale = 127.0 / maximum(top, 1e-30), top * (1 / 127)
    levels = [round_to_int(value * inverse) for value in values]
    words = [sum((level & 255) << 8 * i for i, level in enumerate(levels[at : at + 4])) for at in range(0, CHUNK, 4)]
    low, high = (to_float(sum(half)) * scale for half in (levels[: CHUNK // 2], levels[CHUNK // 2 :]))
    return words, [scale, low, high, low + high]


def add_chunk(
    total: Float,
    levels: Sequence[Int],
    factors: Sequence[tuple[Float, Float | None]],
    words: Sequence[Int],
    scales: Sequence[Float],
) -> Float:
    """`total` plus a chunk of weights times a chunk from `quantize_chunk`."""
    steps = STEPS // len(factors)
    for part, (scale, offset) in enumerate(factors):
        dot: Int = sum(dot4(levels[step], words[step]) for step in range(part * steps, (part + 1) * steps))
        total = fma(to_float(dot), scale * scales[0], total)
        if offset is not None:
            total = fma(-offset, scales[3 if len(factors) == 1 else 1 + part], total)
    return total
