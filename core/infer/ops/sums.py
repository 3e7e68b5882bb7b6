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
    """(a vector) to the sum of each run of it, in a step of one row."""

    def widths(self, *inputs: int) -> tuple[int, ...]:
        return (inputs[0] // RUN,)

    def compute(self, step: StepTable, *inputs: Floats) -> list[Floats]:
        return [inputs[0].reshape(1, -1, RUN).sum(axis=-1)]

    def launches(self, site: Site[Sums], schedule: Schedule) -> list[Launch]:
        k = RowKernel("sums", schedule)
        values, out = k.floats(site.inputs[0]), k.floats(site.outputs[0], writable=True)
        with k.row() as row:
            total = k.variable(0.0)
            for i in k.spread(RUN // 4):
                a, b, c, d = values.load4(0, k.group_x * RUN + 4 * i)
                total.value += (a + b) + (c + d)
            whole = k.reduce("add", total.value)
            with k.when(k.local == 0):
                out[row, k.group_x] = whole
        return [k.launch(site.outputs[0].spec.width)]
