"""An op that does nothing but read memory, to measure how fast that can be done."""

from __future__ import annotations

from dataclasses import dataclass

from infer.kernels import Launch, Site
from infer.lang import Schedule
from infer.ops.base import Floats, Op, RowKernel
from infer.step import StepTable

RUN = 16384


@dataclass(frozen=True)
class Sums(Op):
    """Sums each `RUN` floats of a vector, in a step of one row."""

    def widths(self, x: int) -> tuple[int, ...]:
        return (x // RUN,)

    def compute(self, step: StepTable, x: Floats) -> list[Floats]:
        return [x.reshape(1, -1, RUN).sum(axis=-1)]

    def launches(self, site: Site[Sums], schedule: Schedule) -> list[Launch]:
        k = RowKernel("sums", schedule)
        inputs = k.bind(site.inputs)
        out = k.floats(site.outputs.out, writable=True)
        with k.row() as row:
            partial = k.variable(0.0)
            for i in k.spread(RUN // 4):
                a, b, c, d = inputs.x.load4(0, k.group_x * RUN + 4 * i)
                partial.value += (a + b) + (c + d)
            total = k.reduce("add", partial.value)
            with k.when(k.local == 0):
                out[row, k.group_x] = total
        return [k.launch(site.outputs.out.spec.width)]
