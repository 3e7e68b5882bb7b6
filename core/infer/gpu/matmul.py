"""What every matmul kernel shares: which outputs and tokens a workgroup has, and int8 activations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from infer import lang
from infer.gpu.layout import Factors, FloatRows, PackedRows, bind_rows
from infer.kernels import Launch, Operand, PerRows, Site
from infer.lang import Array, Element, Float, Int, Schedule, fma, maximum, minimum, to_float, where
from infer.ops import GatedMatMul, Gating, MatMul, RowKernel
from infer.ops.gating import gated
from infer.packing import CHUNK, STEPS
from infer.tensor import Matrix, Rows, Scratch, Vector


@dataclass(frozen=True)
class TokenTile:
    """A workgroup's tokens: the entries from `first` up to `end` of a list, which `row` maps to rows of the output."""

    first: Int
    end: Int
    row: Callable[[Int], Int] = lambda entry: entry
    expert: Int = 0
    """The expert that multiplies them. If the stack has no such expert, their outputs are zeros."""


class TokenTiling(Protocol):
    """How a launch divides its tokens into tiles of at most `size`. `grid` counts the tiles along x and along y."""

    size: int
    grid: tuple[int, int | PerRows]

    def tile(self, k: RowKernel, x: Int) -> TokenTile: ...


class _InOrder(TokenTiling):
    def __init__(self, size: int) -> None:
        self.size = size
        self.grid = 1, PerRows(size)

    def tile(self, k: RowKernel, x: Int) -> TokenTile:
        return TokenTile(k.group_y * self.size, k.step.rows)


@dataclass(frozen=True)
class MatmulProblem:
    """One launch's work: x times each matrix, or, with an activation, times a gate and an up matrix together."""

    x: Operand[Rows | Scratch]
    matrices: Sequence[Operand[Matrix]]
    outputs: Sequence[Operand[Rows | Scratch]]
    tokens: TokenTiling
    max_rows: int
    activation: Callable[[Float], Float] | Gating | None = None
    experts: int = 1
    """The number of experts that are stacked in each matrix."""
    rows_per_vector: int = 1
    """The number of neighbouring rows of the output that come from one vector of x."""
    biases: Operand[Vector] | None = None
    """They are added to the products before any activation. Each expert has an equal run of them."""
    bias_starts: Sequence[int] = ()
    """Where each side's biases start within an expert's run."""

    @classmethod
    def of(cls, site: Site[MatMul | GatedMatMul], tokens: int) -> MatmulProblem:
        if isinstance(site.op, GatedMatMul):
            weights = site.inputs.gate, site.inputs.up
            return cls(site.inputs.x, weights, site.outputs, _InOrder(tokens), site.max_rows, site.op.activation)
        return cls(site.inputs.x, site.inputs.weights, site.outputs, _InOrder(tokens), site.max_rows)

    @property
    def columns(self) -> int:
        return self.matrices[0].spec.columns

    @property
    def vectors(self) -> int:
        """The number of vectors that x has for each row of the step."""
        return self.x.spec.row_bytes // (4 * self.columns)

    @property
    def layouts(self) -> list[Any]:
        return [matrix.spec.layout for matrix in self.matrices]

    def quantize(self, schedule: Schedule) -> tuple[Launch, Operand[Scratch], Operand[Scratch]]:
        """A launch that quantises x with `quantize_chunk`, and the operands that get its words and its scales."""
        chunks = self.vectors * self.columns // CHUNK
        words = Operand("words", Scratch(chunks * 32))
        scales = Operand("scales", Scratch(chunks * 16))
        k = RowKernel("quantize", replace(schedule, workgroup=min(schedule.workgroup, 64), subgroup=0))
        x = k.floats(self.x)
        outs = k.buffer(words, Element.I32, chunks * 8, writable=True), k.floats(scales, writable=True)
        with k.row() as row:
            for chunk in k.spread(chunks):
                for out, values in zip(outs, quantize_chunk(x, row, chunk), strict=True):
                    for n, value in enumerate(values):
                        out[row, chunk * len(values) + n] = value
        return k.launch(), words, scales


@dataclass(frozen=True)
class OutputTile:
    """A workgroup's outputs, from `first` on, among the `width` of one matrix or of a gate and up pair."""

    matrices: Sequence[PackedRows | FloatRows]
    out: Array
    first: Int
    width: int
    expert: Int
    workgroups: range

    def row(self, offset: Int) -> Int:
        """The row of weights for an output of the tile. It is safe to read, even past the last output."""
        return self.expert * self.width + minimum(self.first + offset, self.width - 1)


class OutputTiles:
    """Divides a matmul among the workgroups, each of which reads `rows` rows of weights for one tile of tokens.

    A gated matmul has two `sides`, gate and up, which share those rows. A tile has `size` outputs.
    """

    def __init__(self, k: RowKernel, problem: MatmulProblem, rows: int) -> None:
        self._k = k
        self._problem = problem
        self.sides = 2 if problem.activation else 1
        self.size = rows // self.sides
        widths = [matrix.spec.rows // problem.experts for matrix in problem.matrices[:: self.sides]]
        counts = [-(-width // self.size) for width in widths]
        self._groups = sum(counts)
        self._group = k.group_x % self._groups if problem.tokens.grid[0] > 1 else k.group_x
        self._tokens = problem.tokens.tile(k, k.group_x // self._groups)
        self.has_tokens = self._tokens.first < self._tokens.end
        self.has_weights = self._tokens.expert < problem.experts

        self.matrices = [bind_rows(k, operand) for operand in problem.matrices]
        self._tiles: list[OutputTile] = []
        for n, (operand, width) in enumerate(zip(problem.outputs, widths, strict=True)):
            groups = range(sum(counts[:n]), sum(counts[: n + 1]))
            out = k.buffer(operand, Element.F32, width, writable=True)
            first = (self._group - groups.start) * self.size
            matrices = self.matrices[n : n + self.sides]
            self._tiles.append(OutputTile(matrices, out, first, width, self._tokens.expert, groups))

    def __iter__(self) -> Iterator[OutputTile]:
        """Traces the loop's body once for each output of the matmul, as a branch. No barrier belongs in it."""
        for tile in self._tiles:
            groups = tile.workgroups
            with self._k.when(len(self._tiles) == 1 or (self._group >= groups.start) & (self._group < groups.stop)):
                yield tile

    def has_token(self, token: Int) -> Int:
        """Whether the tile has a token of this number."""
        return self._tokens.first + token < self._tokens.end

    def count(self) -> Int:
        """The number of outputs in this workgroup's tile. A matrix's last tile may be short."""
        left: Int = 0
        for tile in self._tiles:
            left = where(self._group >= tile.workgroups.start, tile.width - tile.first, left)
        return minimum(left, self.size)

    def vector(self, token: Int) -> Int:
        """The vector of x for a token of the tile. Past the tile's end, its last vector is given again."""
        entry = minimum(self._tokens.first + token, self._tokens.end - 1)
        return self._tokens.row(entry) // self._problem.rows_per_vector

    def write(self, tile: OutputTile, token: Int, offset: Int, sums: Sequence[Float]) -> None:
        """Write one output, unless it lies past the tile's end. `sums` has one value for each side."""
        entry = self._tokens.first + token
        activation = self._problem.activation
        with self._k.when((entry < self._tokens.end) & (tile.first + offset < tile.width)):
            sums = self._biased(sums, tile.first + offset)
            value = gated(activation, sums[0], sums[1]) if activation else sums[0]
            tile.out[self._tokens.row(entry), tile.first + offset] = value

    def _biased(self, sums: Sequence[Float], output: Int) -> Sequence[Float]:
        """The sums with their biases, if there are any. An expert that is not in the stack has none."""
        problem = self._problem
        if problem.biases is None:
            return sums
        biases = self._k.floats(problem.biases)
        run = minimum(self._tokens.expert, problem.experts - 1) * (problem.biases.spec.width // problem.experts)
        own = [biases[run + start + output] for start in problem.bias_starts]
        return [total + where(self.has_weights, bias, 0.0) for total, bias in zip(sums, own, strict=True)]

    def launch(self) -> Launch:
        x, y = self._problem.tokens.grid
        return replace(self._k.launch(), grid=(x * self._groups, y))


def add_dot(total: Float, left: Iterable[Float], right: Iterable[Float]) -> Float:
    """`total` plus a dot product, summed from the first term to the last."""
    for x, y in zip(left, right, strict=True):
        total = fma(x, y, total)
    return total


def round_chunk(values: Sequence[Float], largest: int) -> tuple[list[Int], Float]:
    """The values as integers from −`largest` to `largest`, and the scale that they share."""
    # Compared as integers, a NaN is the largest, so it reaches the scale and does not turn into a number.
    absmax = lang.float_from_bits(functools.reduce(maximum, (lang.bits_of(value) & 0x7FFFFFFF for value in values)))
    inverse = float(largest) / maximum(absmax, 1e-30)
    return [lang.round_to_int(value * inverse) for value in values], absmax * (1 / largest)


def pack_bytes(levels: Sequence[Int]) -> list[Int]:
    """The low bytes of some integers, four to a word."""
    fours = (levels[at : at + 4] for at in range(0, len(levels), 4))
    return [a & 255 | (b & 255) << 8 | (c & 255) << 16 | d << 24 for a, b, c, d in fours]


def quantize_chunk(x: Array, row: Int, chunk: Int) -> tuple[list[Int], list[Float]]:
    """Eight words of signed bytes; and their scale, with the sums of the first 16, the last 16 and all 32 values."""
    values = [value for at in range(0, CHUNK, 4) for value in x.load4(row, chunk * CHUNK + at)]
    levels, scale = round_chunk(values, 127)
    low, high = (to_float(sum(half)) * scale for half in (levels[: CHUNK // 2], levels[CHUNK // 2 :]))
    return pack_bytes(levels), [scale, low, high, low + high]


def add_chunk(total: Float, levels: Sequence[Int], factors: Factors, x: Sequence[Int], scales: list[Float]) -> Float:
    """`total` plus a chunk of weights times the words and scales from `quantize_chunk`.

    If x has sixteen words, they are the high and then the low bytes of 16-bit levels.
    """
    steps = STEPS // len(factors)
    for part, (scale, offset) in enumerate(factors):
        own = range(part * steps, (part + 1) * steps)
        dot: Int = 0
        for start in range(0, len(x), STEPS):
            dot = sum((lang.dot4(levels[step], x[start + step]) for step in own), dot << 8)
        total = fma(to_float(dot), scale * scales[0], total)
        if offset is not None:
            total = fma(-offset, scales[3 if len(factors) == 1 else 1 + part], total)
    return total
