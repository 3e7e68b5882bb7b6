"""Activations as int8, for the matvec.

A vector lies so that neighbouring invocations, which have neighbouring chunks, read neighbouring words:

    [4][chunk]          floats: the scale, and the sums of the first 16, the last 16 and all 32 values
    [2][chunk][4]       words of signed bytes

A *wide* vector has 16 bits for a value, for inputs with outliers. Its low bytes follow in a second section like the
last, and a product takes two dot products in place of one.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from infer.gpu.matmul import MatmulProblem, pack_bytes, round_chunk
from infer.kernels import Launch, Operand
from infer.lang import Array, Element, Float, Int, Kernel, Schedule, bits_of, dot4, float_from_bits, to_float, where
from infer.ops import RowKernel
from infer.packing import CHUNK, STEPS
from infer.tensor import Scratch


@dataclass(frozen=True)
class Int8Vector:
    """The layout of one quantised vector, with the code that writes and reads it."""

    chunks: int
    run: int
    """The neighbouring chunks that one invocation reads in turn."""
    is_wide: bool

    @property
    def words(self) -> int:
        return 4 * self.chunks * (5 if self.is_wide else 3)

    def fill(self, k: Kernel, target: Array, x: Array, vector: Int) -> None:
        """The workgroup quantises one vector of x into its own memory."""
        for place in k.spread(self.chunks):
            self._quantize(k, target, 0, x, vector, place)
        k.barrier()

    def quantize_all(self, problem: MatmulProblem, schedule: Schedule) -> tuple[Launch, Operand[Scratch]]:
        """A launch that quantises every vector of x, and the operand that gets them."""
        quantized = Operand(f"{problem.x.name} as int8", Scratch(4 * problem.vectors * self.words))
        k = RowKernel("quantize", replace(schedule, subgroup=0))
        x = k.buffer(problem.x, Element.F32, problem.columns)
        target = k.buffer(quantized, Element.I32, self.words, writable=True)
        item = k.group_x * k.workgroup + k.local
        count = problem.vectors * self.chunks
        with k.row() as row, k.when(item < count):
            vector = row * problem.vectors + item // self.chunks
            self._quantize(k, target, vector, x, vector, item % self.chunks)
        return k.launch(-(-count // k.workgroup)), quantized

    def read(self, source: Array, vector: Int, chunk: Int) -> tuple[list[Int], list[Float]]:
        """A chunk's words and scales, as `add_chunk` takes them."""
        place = chunk % self.run * (self.chunks // self.run) + chunk // self.run if self.run > 1 else chunk
        starts = range(4 * self.chunks, self.words, 4 * self.chunks)
        words = [word for start in starts for word in source.load4(vector, 4 * place + start)]
        return words, [float_from_bits(source[vector, place + n * self.chunks]) for n in range(4)]

    def _quantize(self, k: Kernel, target: Array, target_row: Int, x: Array, vector: Int, place: Int) -> None:
        runs = self.chunks // self.run
        chunk = place % runs * self.run + place // runs if self.run > 1 else place
        # Chunks are 128 bytes apart, so neighbours that read them in one order would meet in the same banks.
        swizzle = k.local % STEPS
        values = [value for step in range(STEPS) for value in x.load4(vector, chunk * CHUNK + 4 * (swizzle ^ step))]
        levels, scale = round_chunk(values, 127 << 8 if self.is_wide else 127)
        terms = [[level + 128 >> 8 for level in levels], levels] if self.is_wide else [levels]
        words = [word for term in terms for word in _unswizzled(pack_bytes(term), swizzle)]
        ones = k.variable(0x01010101).value

        def half_sum(start: int) -> Float:
            total: Int = 0
            for term in range(start, len(words), STEPS):
                total = sum((dot4(word, ones) for word in words[term : term + STEPS // 2]), total << 8)
            return to_float(total) * scale

        low = half_sum(0)
        high = half_sum(STEPS // 2)
        for n, value in enumerate((scale, low, high, low + high)):
            target[target_row, place + n * self.chunks] = bits_of(value)
        for at in range(0, len(words), 4):
            target.store4(target_row, 4 * place + (4 + at) * self.chunks, words[at : at + 4])


def _unswizzled(words: Sequence[Int], swizzle: Int) -> list[Int]:
    """Word n of the result is word `n ^ swizzle` of the eight."""
    result = list(words)
    for bit in (1, 2, 4):
        result = [where(swizzle & bit == 0, word, result[n ^ bit]) for n, word in enumerate(result)]
    return result
