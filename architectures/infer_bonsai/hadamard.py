"""The Walsh-Hadamard transform, with a sign for each feature."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from infer.conformance import Case
from infer.kernels import Launch, Site
from infer.lang import Float, Int, Kernel, Schedule
from infer.ops import Floats, Op, RowKernel
from infer.step import StepTable
from infer.tensor import Rows, Vector

_RADIX = 8


@dataclass(frozen=True)
class Hadamard(Op):
    """Computes H(signs · x) on each run of `block` features. H is orthonormal, and its own inverse."""

    input_names = ("x", "signs")

    block: int
    inverse: bool = False
    """Whether the signs are applied after H, and not before it."""
    heads: tuple[int, int, int] | None = None
    """(copies, key heads, size): x comes in that order, and is first brought into (key heads, copies, size)."""

    def widths(self, *inputs: int) -> tuple[int, ...]:
        return inputs[:1]

    def source(self, i: Int) -> Int:
        """Where feature i lies in x."""
        if self.heads is None:
            return i
        copies, key_heads, size = self.heads
        return (i // size % copies * key_heads + i // size // copies) * size + i % size

    def compute(self, step: StepTable, *inputs: Floats) -> list[Floats]:
        x, signs = inputs
        x = x[:, self.source(np.arange(len(signs)))] * (1 if self.inverse else signs) * self.block**-0.5
        for bit in range(self.block.bit_length() - 1):
            low, high = np.moveaxis(x.reshape(len(x), -1, 2, 1 << bit), 2, 0)
            x = np.stack([low + high, low - high], axis=2).reshape(x.shape)
        return [x * signs if self.inverse else x]

    def launches(self, site: Site[Hadamard], schedule: Schedule) -> list[Launch]:
        """A workgroup for each run. Three rounds of butterflies are done in registers between barriers."""
        k = RowKernel("hadamard", schedule)
        x = k.floats(site.inputs.x)
        signs = k.floats(site.inputs.signs)
        out = k.floats(site.outputs.out, writable=True)
        run = k.shared(self.block)
        start = k.group_x * self.block
        with k.row() as row:
            for i in k.spread(self.block):
                value = x[row, self.source(start + i)] * self.block**-0.5
                run[i] = value if self.inverse else value * signs[start + i]
            stride = 1
            while stride < self.block:
                k.barrier()
                radix = min(_RADIX, self.block // stride)
                for first in _butterflies(k, self.block, stride, radix):
                    indices = [first + n * stride for n in range(radix)]
                    for i, value in zip(indices, _transformed([run[i] for i in indices]), strict=True):
                        run[i] = value
                stride *= radix
            k.barrier()
            for i in k.spread(self.block):
                out[row, start + i] = run[i] * signs[start + i] if self.inverse else run[i]
        return [k.launch(site.outputs.out.spec.width // self.block)]


def _butterflies(k: Kernel, block: int, stride: int, radix: int) -> Iterator[Int]:
    """Where each set of `radix` values starts. Where it can, the inner loop is over neighbours, which a CPU likes."""
    if stride >= k.workgroup:
        for run in k.loop(0, block, stride * radix):
            yield from (run + i for i in k.spread(stride))
    else:
        yield from (i // stride * (stride * radix) + i % stride for i in k.spread(block // radix))


def _transformed(values: list[Float]) -> list[Float]:
    if len(values) == 1:
        return values
    pairs = list(zip(_transformed(values[: len(values) // 2]), _transformed(values[len(values) // 2 :]), strict=True))
    return [low + high for low, high in pairs] + [low - high for low, high in pairs]


CASES = [
    Case("hadamard", op, (Rows(width), Vector(width)))
    for op, width in [(Hadamard(1024, heads=(3, 2, 512)), 3072), (Hadamard(4, inverse=True), 12)]
]
