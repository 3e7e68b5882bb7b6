"""Ops that look values up, or move them between rows and columns."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from infer.kernels import Launch, Site
from infer.lang import Schedule, maximum, minimum, round_to_int, to_float, where
from infer.ops.base import Floats, Op, RowKernel
from infer.step import StepTable


@dataclass(frozen=True)
class Embed(Op):
    """Each token's row of a table, or zeros if the table is a piece that does not have it."""

    input_names = ("table",)

    width: int
    first: int = 0
    """The token of the table's first row."""

    def widths(self, *inputs: int) -> tuple[int, ...]:
        return (self.width,)

    def compute(self, step: StepTable, *inputs: Floats) -> list[Floats]:
        (table,), index = inputs, step.token(np.arange(step.rows)) - self.first
        inside = (index >= 0) & (index < len(table))
        return [np.where(inside[:, None], table[np.where(inside, index, 0)], 0)]

    def traffic(self, site: Site[Embed], rows: int, positions: int) -> int:
        table = site.inputs[0].spec
        return int(rows * (table.nbytes // table.rows + 4 * self.width))

    def launches(self, site: Site[Embed], schedule: Schedule) -> list[Launch]:
        k = RowKernel("embed", schedule)
        table, out = k.matrix(site.inputs[0]), k.floats(site.outputs[0], writable=True)
        with k.row() as row:
            index = k.step.token(row) - self.first
            inside = (index >= 0) & (index < site.inputs[0].spec.rows)
            for i in k.spread(self.width):
                out[row, i] = where(inside, table(where(inside, index, 0), i), 0.0)
        return [k.launch()]


@dataclass(frozen=True)
class Select(Op):
    """The rows of the body that the head continues. Each is the last of a `run`, which is laid side by side."""

    run: int = 1

    def widths(self, *inputs: int) -> tuple[int, ...]:
        return (self.run * inputs[0],)

    def compute(self, step: StepTable, *inputs: Floats) -> list[Floats]:
        last = step.source(np.arange(step.rows))
        return [np.hstack([inputs[0][np.maximum(last - back, 0)] for back in reversed(range(self.run))])]

    def launches(self, site: Site[Select], schedule: Schedule) -> list[Launch]:
        k = RowKernel("select_rows", schedule)
        x, out = k.floats(site.inputs[0]), k.floats(site.outputs[0], writable=True)
        width = site.inputs[0].spec.width
        with k.row() as row:
            source = maximum(k.step.source(row) - (self.run - 1) + k.group_x, 0)
            for i in k.spread(width):
                out[row, k.group_x * width + i] = x[source, i]
        return [k.launch(self.run)]


@dataclass(frozen=True)
class Average(Select):
    """The mean of a sequence's rows, up to the one that the head continues."""

    @property
    def needs_whole_sequence(self) -> bool:
        return True

    def compute(self, step: StepTable, *inputs: Floats) -> list[Floats]:
        ends = [(step.source(row) + 1, step.extent(row)) for row in range(step.rows)]
        return [np.stack([inputs[0][end - count : end].mean(axis=0) for end, count in ends])]

    def launches(self, site: Site[Select], schedule: Schedule) -> list[Launch]:
        k = RowKernel("average_rows", schedule)
        x, out = k.floats(site.inputs[0]), k.floats(site.outputs[0], writable=True)
        with k.row() as row:
            end, count = k.step.source(row) + 1, k.step.extent(row)
            for i in k.spread(site.inputs[0].spec.width):
                total = k.variable(0.0)
                for source in k.loop(end - count, end):
                    total.value += x[source, i]
                out[row, i] = total.value / count
        return [k.launch()]


@dataclass(frozen=True)
class Slice(Op):
    """Some columns."""

    start: int
    width: int

    def widths(self, *inputs: int) -> tuple[int, ...]:
        return (self.width,)

    def compute(self, step: StepTable, *inputs: Floats) -> list[Floats]:
        return [inputs[0][:, self.start : self.start + self.width]]

    def launches(self, site: Site[Slice], schedule: Schedule) -> list[Launch]:
        k = RowKernel("slice", schedule)
        x, out = k.floats(site.inputs[0]), k.floats(site.outputs[0], writable=True)
        with k.row() as row:
            for i in k.columns(self.width):
                out[row, i] = x[row, self.start + i]
        return [k.launch(k.groups_for(self.width))]


@dataclass(frozen=True)
class Overlay(Op):
    """(x, given). In the rows that the step marks, the given values take the place of x, or are added to it."""

    input_names = ("x", "external")

    adds: bool

    def widths(self, *inputs: int) -> tuple[int, ...]:
        return inputs[:1]

    def compute(self, step: StepTable, *inputs: Floats) -> list[Floats]:
        (x, given), marked = inputs, step.is_given(np.arange(step.rows))
        out = x.copy()
        out[marked] = given[marked] + x[marked] if self.adds else given[marked]
        return [out]

    def launches(self, site: Site[Overlay], schedule: Schedule) -> list[Launch]:
        k = RowKernel("overlay", schedule)
        (x, given), out = map(k.floats, site.inputs), k.floats(site.outputs[0], writable=True)
        with k.row() as row:
            marked = k.step.is_given(row)
            for i in k.spread(site.outputs[0].spec.width):
                out[row, i] = where(marked, given[row, i] + x[row, i] if self.adds else given[row, i], x[row, i])
        return [k.launch()]


@dataclass(frozen=True)
class Interpolate(Op):
    """(places, table). The table's rows form a square, which is read bilinearly at each (y, x), from 0 to side − 1."""

    input_names = ("places", "table")

    side: int
    width: int

    def widths(self, *inputs: int) -> tuple[int, ...]:
        return (self.width,)

    def legal(self, index: int, values: Floats) -> Floats:
        return np.asarray(np.minimum(values % self.side, self.side - 1))

    def compute(self, step: StepTable, *inputs: Floats) -> list[Floats]:
        places, table = inputs
        y, x = np.maximum(1 - np.abs(places.T[..., None] - np.arange(self.side, dtype=np.float32)), 0)
        return [(y[:, :, None] * x[:, None, :]).reshape(len(places), -1) @ table]

    def launches(self, site: Site[Interpolate], schedule: Schedule) -> list[Launch]:
        k = RowKernel("interpolate", schedule)
        places, table, out = (
            k.floats(site.inputs[0]),
            k.matrix(site.inputs[1]),
            k.floats(site.outputs[0], writable=True),
        )
        with k.row() as row:
            axes = []
            for place in (places[row, 0], places[row, 1]):
                low = minimum(maximum(round_to_int(place - 0.5), 0), self.side - 1)
                share = place - to_float(low)
                axes.append([(low, 1.0 - share), (minimum(low + 1, self.side - 1), share)])
            for i in k.spread(self.width):
                out[row, i] = sum(table(y * self.side + x, i) * (a * b) for y, a in axes[0] for x, b in axes[1])
        return [k.launch()]


@dataclass(frozen=True)
class Concatenate(Op):
    """Rows side by side."""

    input_names = ("*parts",)

    def widths(self, *inputs: int) -> tuple[int, ...]:
        return (sum(inputs),)

    def compute(self, step: StepTable, *inputs: Floats) -> list[Floats]:
        return [np.hstack(inputs)]

    def launches(self, site: Site[Concatenate], schedule: Schedule) -> list[Launch]:
        k = RowKernel("concatenate", schedule)
        out, width, start = k.floats(site.outputs[0], writable=True), site.outputs[0].spec.width, 0
        with k.row() as row:
            for i in k.columns(width):
                for operand in site.inputs:
                    with k.when((i >= start) & (i < start + operand.spec.width)):
                        out[row, i] = k.floats(operand)[row, i - start]
                    start += operand.spec.width
        return [k.launch(k.groups_for(width))]
