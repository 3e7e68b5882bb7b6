"""What every matmul kernel shares: which outputs a workgroup has, and int8 activations."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from infer.gpu.layout import FloatRows, Packed, PackedRows, bind_rows, is_tuned
from infer.kernels import Site
from infer.lang import Array, Float, Int, bits_of, dot4, float_from_bits, fma, maximum, minimum, round_to_int, to_float
from infer.ops import GatedMatMul, MatMul, RowKernel
from infer.packing import CHUNK, STEPS

Product = Site[MatMul | GatedMatMul]


def all_tuned(site: Site[Any]) -> bool:
    return all(is_tuned(matrix.spec) for matrix in site.inputs[1:])


def takes_int8(site: Site[Any]) -> list[bool]:
    """For each matrix, whether it may meet int8 activations."""
    return [site.settings.activations == "int8" and isinstance(m.spec.layout, Packed) for m in site.inputs[1:]]


@dataclass(frozen=True)
class Block:
    """A workgroup's outputs: from `first` on, of one matrix, or of a gate and an up matrix together."""

    matrices: Sequence[PackedRows | FloatRows]
    out: Array
    first: Int
    outputs: int
    """In the whole matrix."""

    def row(self, offset: Int) -> Int:
        """A row that is safe to read, even past the last output."""
        return minimum(self.first + offset, self.outputs - 1)


class Blocks:
    """Deals the outputs of a launch to the workgroups along x, each of which reads `rows` rows of weights."""

    def __init__(self, k: RowKernel, site: Product, rows: int) -> None:
        self._k, self._op = k, site.op
        self.sides = 2 if isinstance(site.op, GatedMatMul) else 1
        self.size = rows // self.sides
        matrices = [bind_rows(k, operand) for operand in site.inputs[1:]]
        self._blocks: list[tuple[range, Block]] = []
        self.groups = 0
        for n, out in enumerate(site.outputs):
            groups = range(self.groups, self.groups + -(-out.spec.width // self.size))
            first = (k.group_x - groups.start) * self.size
            block = Block(matrices[n : n + self.sides], k.floats(out, writable=True), first, out.spec.width)
            self._blocks.append((groups, block))
            self.groups = groups.stop

    def __iter__(self) -> Iterator[Block]:
        """Traces the loop's body once for each matrix, as a branch. No barrier belongs in it."""
        k = self._k
        for groups, block in self._blocks:
            with k.when(len(self._blocks) == 1 or (k.group_x >= groups.start) & (k.group_x < groups.stop)):
                yield block

    def write(self, block: Block, token: Int, offset: Int, sums: Sequence[Float]) -> None:
        """`sums` has one value for each side."""
        with self._k.when((token < self._k.step.rows) & (block.first + offset < block.outputs)):
            gated = isinstance(self._op, GatedMatMul) and self._op.activation
            block.out[token, block.first + offset] = gated(sums[0]) * sums[1] if gated else sums[0]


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
