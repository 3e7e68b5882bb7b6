"""Ops that look values up, or move them between rows, columns and pages."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from infer.kernels import Launch, Site
from infer.lang import Element, Int, Schedule, maximum, minimum, round_to_int, to_float, where
from infer.ops.base import Floats, Op, RowKernel
from infer.step import StepTable
from infer.tensor import Pages


@dataclass(frozen=True)
class Embed(Op):
    """Looks up each token's row of an embedding table. If the table is a shard that lacks the token, it gives zeros."""

    width: int
    first: int = 0
    """The token of the table's first row."""

    def widths(self, *inputs: int) -> tuple[int, ...]:
        return (self.width,)

    def compute(self, step: StepTable, table: Floats) -> list[Floats]:
        index = step.token(np.arange(step.rows)) - self.first
        inside = (index >= 0) & (index < len(table))
        return [np.where(inside[:, None], table[np.where(inside, index, 0)], 0)]

    def traffic(self, site: Site[Embed], rows: int, positions: int) -> int:
        table = site.inputs.table.spec
        return int(rows * (table.nbytes // table.rows + 4 * self.width))

    def launches(self, site: Site[Embed], schedule: Schedule) -> list[Launch]:
        k = RowKernel("embed", schedule)
        inputs = k.bind(site.inputs)
        out = k.floats(site.outputs.out, writable=True)
        with k.row() as row:
            index = k.step.token(row) - self.first
            inside = (index >= 0) & (index < site.inputs.table.spec.rows)
            for i in k.spread(self.width):
                out[row, i] = where(inside, inputs.table(where(inside, index, 0), i), 0.0)
        return [k.launch()]


@dataclass(frozen=True)
class EmbedPositions(Embed):
    """Looks up each token's position in a table, and not its id. One past the end gets the last row."""

    def table_row(self, step: StepTable, row: Int) -> Int:
        return step.position(row)

    def compute(self, step: StepTable, table: Floats) -> list[Floats]:
        return [table.take(self.table_row(step, np.arange(step.rows)), axis=0, mode="clip")]

    def launches(self, site: Site[Embed], schedule: Schedule) -> list[Launch]:
        k = RowKernel("embed_positions", schedule)
        table = k.matrix(site.inputs.table)
        out = k.floats(site.outputs.out, writable=True)
        with k.row() as row:
            index = minimum(self.table_row(k.step, row), site.inputs.table.spec.rows - 1)
            for i in k.spread(self.width):
                out[row, i] = table(index, i)
        return [k.launch()]


@dataclass(frozen=True)
class EmbedTokenTypes(EmbedPositions):
    """Looks up each token's type, which says to which text of a pair it belongs."""

    def table_row(self, step: StepTable, row: Int) -> Int:
        return step.token_type(row)


@dataclass(frozen=True)
class Select(Op):
    """Gathers the body's rows for the head. With a `run`, it concatenates so many rows that end at each source row."""

    run: int = 1

    def widths(self, x: int) -> tuple[int, ...]:
        return (self.run * x,)

    def compute(self, step: StepTable, x: Floats) -> list[Floats]:
        last = step.source(np.arange(step.rows))
        return [np.hstack([x[np.maximum(last - back, 0)] for back in reversed(range(self.run))])]

    def launches(self, site: Site[Select], schedule: Schedule) -> list[Launch]:
        k = RowKernel("select_rows", schedule)
        inputs = k.bind(site.inputs)
        out = k.floats(site.outputs.out, writable=True)
        width = site.inputs.x.spec.width
        with k.row() as row:
            source = maximum(k.step.source(row) - (self.run - 1) + k.group_x, 0)
            for i in k.spread(width):
                out[row, k.group_x * width + i] = inputs.x[source, i]
        return [k.launch(self.run)]


@dataclass(frozen=True)
class Average(Select):
    """Mean pooling: averages a sequence's rows, up to the source row of the head."""

    @property
    def needs_whole_sequence(self) -> bool:
        return True

    def compute(self, step: StepTable, x: Floats) -> list[Floats]:
        ends = [(step.source(row) + 1, step.extent(row)) for row in range(step.rows)]
        return [np.stack([x[end - count : end].mean(axis=0) for end, count in ends])]

    def launches(self, site: Site[Select], schedule: Schedule) -> list[Launch]:
        k = RowKernel("average_rows", schedule)
        inputs = k.bind(site.inputs)
        out = k.floats(site.outputs.out, writable=True)
        with k.row() as row:
            end = k.step.source(row) + 1
            count = k.step.extent(row)
            for i in k.spread(site.inputs.x.spec.width):
                total = k.variable(0.0)
                for source in k.loop(end - count, end):
                    total.value += inputs.x[source, i]
                out[row, i] = total.value / count
        return [k.launch()]


@dataclass(frozen=True)
class SelectFirst(Average):
    """Takes the first of the rows that `Average` would take the mean of, which is that of the CLS token."""

    def compute(self, step: StepTable, x: Floats) -> list[Floats]:
        rows = np.arange(step.rows)
        return [x[step.source(rows) + 1 - step.extent(rows)]]

    def launches(self, site: Site[Select], schedule: Schedule) -> list[Launch]:
        k = RowKernel("select_first_rows", schedule)
        x = k.floats(site.inputs.x)
        out = k.floats(site.outputs.out, writable=True)
        with k.row() as row:
            first = k.step.source(row) + 1 - k.step.extent(row)
            for i in k.spread(site.inputs.x.spec.width):
                out[row, i] = x[first, i]
        return [k.launch()]


@dataclass(frozen=True)
class Slice(Op):
    """Takes `width` columns of each row, beginning at `start`."""

    start: int
    width: int

    def widths(self, *inputs: int) -> tuple[int, ...]:
        return (self.width,)

    def compute(self, step: StepTable, x: Floats) -> list[Floats]:
        return [x[:, self.start : self.start + self.width]]

    def traffic(self, site: Site[Slice], rows: int, positions: int) -> int:
        return 2 * rows * 4 * self.width

    def launches(self, site: Site[Slice], schedule: Schedule) -> list[Launch]:
        k = RowKernel("slice", schedule)
        inputs = k.bind(site.inputs)
        out = k.floats(site.outputs.out, writable=True)
        with k.row() as row:
            for i in k.columns(self.width):
                out[row, i] = inputs.x[row, self.start + i]
        return [k.launch(k.groups_for(self.width))]


@dataclass(frozen=True)
class Overlay(Op):
    """In the rows that the step marks, puts external values such as an image's in place of x, or adds them to it."""

    adds: bool

    def compute(self, step: StepTable, x: Floats, external: Floats) -> list[Floats]:
        marked = step.is_external(np.arange(step.rows))
        out = x.copy()
        out[marked] = external[marked] + x[marked] if self.adds else external[marked]
        return [out]

    def launches(self, site: Site[Overlay], schedule: Schedule) -> list[Launch]:
        k = RowKernel("overlay", schedule)
        out = k.floats(site.outputs.out, writable=True)
        inputs = k.bind(site.inputs)
        with k.row() as row:
            marked = k.step.is_external(row)
            for i in k.spread(site.outputs.out.spec.width):
                overlaid = inputs.external[row, i] + inputs.x[row, i] if self.adds else inputs.external[row, i]
                out[row, i] = where(marked, overlaid, inputs.x[row, i])
        return [k.launch()]


@dataclass(frozen=True)
class Interpolate(Op):
    """Samples a table bilinearly. Its rows form a square, and each place is a (y, x) from 0 to side − 1."""

    side: int
    width: int

    def widths(self, *inputs: int) -> tuple[int, ...]:
        return (self.width,)

    def legal(self, index: int, values: Floats) -> Floats:
        return np.asarray(np.minimum(values % self.side, self.side - 1))

    def compute(self, step: StepTable, places: Floats, table: Floats) -> list[Floats]:
        y, x = np.maximum(1 - np.abs(places.T[..., None] - np.arange(self.side, dtype=np.float32)), 0)
        return [(y[:, :, None] * x[:, None, :]).reshape(len(places), -1) @ table]

    def launches(self, site: Site[Interpolate], schedule: Schedule) -> list[Launch]:
        k = RowKernel("interpolate", schedule)
        inputs = k.bind(site.inputs)
        out = k.floats(site.outputs.out, writable=True)
        with k.row() as row:
            axes = []
            for place in (inputs.places[row, 0], inputs.places[row, 1]):
                low = minimum(maximum(round_to_int(place - 0.5), 0), self.side - 1)
                fraction = place - to_float(low)
                axes.append([(low, 1.0 - fraction), (minimum(low + 1, self.side - 1), fraction)])
            for i in k.spread(self.width):
                corners = (inputs.table(y * self.side + x, i) * (a * b) for y, a in axes[0] for x, b in axes[1])
                out[row, i] = sum(corners)
        return [k.launch()]


@dataclass(frozen=True)
class Concatenate(Op):
    """Joins the columns of its inputs, row by row."""

    def widths(self, *parts: int) -> tuple[int, ...]:
        return (sum(parts),)

    def compute(self, step: StepTable, *parts: Floats) -> list[Floats]:
        return [np.hstack(parts)]

    def launches(self, site: Site[Concatenate], schedule: Schedule) -> list[Launch]:
        k = RowKernel("concatenate", schedule)
        out = k.floats(site.outputs.out, writable=True)
        start = 0
        with k.row() as row:
            for i in k.columns(site.outputs.out.spec.width):
                for part in site.inputs.parts:
                    with k.when((i >= start) & (i < start + part.spec.width)):
                        out[row, i] = k.floats(part)[row, i - start]
                    start += part.spec.width
        return [k.launch(k.groups_for(site.outputs.out.spec.width))]


@dataclass(frozen=True)
class Copy(Op):
    """Copies pages or slots within a cache, bit for bit, for each of the step's moves that is of its `kind`."""

    output_names = ()

    kind: int

    def widths(self, *inputs: int) -> tuple[int, ...]:
        return ()

    def compute(self, step: StepTable, cache: Floats) -> list[Floats]:
        for kind, source, target in map(step.move, range(step.rows)):
            if kind == self.kind:
                cache[target] = cache[source]
        return []

    def launches(self, site: Site[Copy], schedule: Schedule) -> list[Launch]:
        k = RowKernel("copy", schedule)
        cache = site.inputs.cache
        count = (cache.spec.page_bytes if isinstance(cache.spec, Pages) else cache.spec.slot_bytes) // 4
        words = k.buffer(cache, Element.I32, count, writable=True)
        with k.row() as row:
            kind, source, target = k.step.move(row)
            with k.when(kind == self.kind):
                for i in k.columns(count):
                    words[target, i] = words[source, i]
        return [k.launch(k.groups_for(count))]
