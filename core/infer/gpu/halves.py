"""Activations as 16-bit floats, for matrix units. Each vector is first scaled into a half's range."""

from __future__ import annotations

from dataclasses import replace

from infer.gpu.layout import HalfKind, as_halves
from infer.gpu.matmul import MatmulProblem
from infer.kernels import Launch, Operand
from infer.lang import Element, Schedule, Value, bits_of, float_from_bits, maximum, minimum, where
from infer.ops import RowKernel
from infer.tensor import Scratch

_HELD_QUADS = 32
"""Most loads of four values that an invocation keeps in registers. A longer vector is read twice."""


class HalfActivations:
    """A matmul's activations as halves, in vectors that are padded with zeros to a multiple of `depth` columns."""

    def __init__(self, k: RowKernel, problem: MatmulProblem, kind: HalfKind, depth: int) -> None:
        self._problem = problem
        self._kind = kind
        self.columns = -(-problem.columns // depth) * depth
        self._halves = Operand("halves", Scratch(2 * self.columns * problem.vectors))
        self._scales = Operand("scales", Scratch(4 * problem.vectors))
        self.words = k.buffer(self._halves, Element.I32, self.columns // 2)
        self.scales = k.buffer(self._scales, Element.F32)
        """What each vector's products must be multiplied by."""

    def launch(self, schedule: Schedule) -> Launch:
        """The launch that narrows them, with a workgroup for each vector."""
        problem = self._problem
        quads = problem.columns // 4
        workgroup = max(min(schedule.workgroup, 1 << (quads - 1).bit_length()), schedule.subgroup)
        k = RowKernel(f"narrow_{self._kind}", replace(schedule, workgroup=workgroup))
        x = k.buffer(problem.x, Element.F32, problem.columns)
        out = k.buffer(self._halves, Element.I32, self.columns // 2, writable=True)
        out_scale = k.buffer(self._scales, Element.F32, writable=True)
        with k.row() as token:
            row = token * problem.vectors + k.group_x
            absmax = k.variable(0)  # The bits of the largest magnitude, or of a NaN.
            trips = -(-self.columns // 4 // workgroup)

            def read(trip: Value) -> list[Value]:
                return x.load4(row, 4 * minimum(trip * workgroup + k.local, quads - 1))

            for trip in k.loop(0, trips, unroll=trips <= _HELD_QUADS):
                for value in read(trip):
                    absmax.value = maximum(absmax.value, bits_of(value) & 0x7FFFFFFF)
            scale = float_from_bits(maximum(k.reduce("max", absmax.value), 32 << 23)) * 2.0**-14
            inverse = 1.0 / scale
            for trip in k.loop(0, trips, unroll=trips <= _HELD_QUADS):
                quad = trip * workgroup + k.local
                values = [where(quad < quads, value * inverse, 0.0) for value in read(trip)]
                with k.when(quad < self.columns // 4):
                    out.store2(row, 2 * quad, as_halves(values, self._kind))
            with k.when(k.local == 0):
                out_scale[row] = scale
        return k.launch(problem.vectors)
