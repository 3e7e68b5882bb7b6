"""The ops that only vision towers need, with their cases for conformance."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from infer.conformance import Case, Weights
from infer.formats import Format
from infer.kernels import Launch, Site
from infer.lang import Float, Int, Schedule, maximum, minimum, where
from infer.ops import Embed, Floats, Interpolate, Rotate, RowKernel, Select
from infer.step import StepTable
from infer.tensor import Rows

_ROW, _COLUMN = 1, 2
"""The axes of a patch's coordinates."""


@dataclass(frozen=True)
class AveragePool(Select):
    """Takes the mean of the `run` rows that end at each source row of the head."""

    def widths(self, x: int) -> tuple[int, ...]:
        return (x,)

    def compute(self, step: StepTable, x: Floats) -> list[Floats]:
        (runs,) = super().compute(step, x)
        return [runs.reshape(len(runs), self.run, -1).mean(axis=1)]

    def launches(self, site: Site[Select], schedule: Schedule) -> list[Launch]:
        k = RowKernel("average_pool", schedule)
        x = k.floats(site.inputs.x)
        out = k.floats(site.outputs.out, writable=True)
        with k.row() as row:
            end = k.step.source(row) + 1
            for i in k.spread(site.inputs.x.spec.width):
                total = k.variable(0.0)
                for offset in k.loop(0, self.run):
                    total.value += x[maximum(end - self.run + offset, 0), i]
                out[row, i] = total.value / self.run
        return [k.launch()]


@dataclass(frozen=True)
class EmbedCoordinates(Embed):
    """Adds the embeddings of a patch's column and of its row. The table has all the columns', then all the rows'."""

    def compute(self, step: StepTable, table: Floats) -> list[Floats]:
        column, row = self._entries(step, np.arange(step.rows), len(table))
        return [table[column] + table[row]]

    def launches(self, site: Site[Embed], schedule: Schedule) -> list[Launch]:
        k = RowKernel("embed_coordinates", schedule)
        table = k.matrix(site.inputs.table)
        out = k.floats(site.outputs.out, writable=True)
        with k.row() as patch:
            column, row = self._entries(k.step, patch, site.inputs.table.spec.rows)
            for i in k.spread(self.width):
                out[patch, i] = table(column, i) + table(row, i)
        return [k.launch()]

    @staticmethod
    def _entries(step: StepTable, patch: Int, entries: int) -> tuple[Int, Int]:
        half = entries // 2
        column = minimum(step.coordinate(patch, _COLUMN), half - 1)
        row = minimum(step.coordinate(patch, _ROW), half - 1)
        return column, half + row


@dataclass(frozen=True)
class Resample(Interpolate):
    """Samples a square table with any separable filter. Each input row has a weight for every y, then for every x."""

    def legal(self, index: int, values: Floats) -> Floats:
        return np.maximum(values, 0)

    def compute(self, step: StepTable, places: Floats, table: Floats) -> list[Floats]:
        y, x = np.split(places, 2, axis=1)
        return [(y[:, :, None] * x[:, None, :]).reshape(len(places), -1) @ table]

    def launches(self, site: Site[Interpolate], schedule: Schedule) -> list[Launch]:
        k = RowKernel("resample", schedule)
        inputs = k.bind(site.inputs)
        out = k.floats(site.outputs.out, writable=True)
        with k.row() as row:
            for i in k.spread(self.width):
                total = k.variable(0.0)
                for y in k.loop(0, self.side):
                    y_weight = inputs.places[row, y]
                    with k.when(y_weight != 0.0):  # Most are zero.
                        for x in k.loop(0, self.side):
                            weight = y_weight * inputs.places[row, self.side + x]
                            total.value += weight * inputs.table(y * self.side + x, i)
                out[row, i] = total.value
        return [k.launch()]


@dataclass(frozen=True)
class RotateHalves(Rotate):
    """Rotates each half of a head as a head of its own, with its half of the angles. No pair is `adjacent`."""

    def compute(self, step: StepTable, x: Floats, angles: Floats) -> list[Floats]:
        first, second = np.split(x.reshape(len(x), -1, 2, 2, self.head_dim // 4), 2, axis=3)
        cosines, sines = angles.reshape(len(x), 2, 1, 2, 1, -1).swapaxes(0, 1)
        rotated = first * cosines - second * sines, second * cosines + first * sines
        return [np.concatenate(rotated, axis=3).reshape(x.shape)]

    def launches(self, site: Site[Rotate], schedule: Schedule) -> list[Launch]:
        return super().launches(site, schedule)  # It goes through `rotated`.

    def rotated(self, head: Callable[[Int], Float], angles: Callable[[Int], Float], pairs: int, i: Int) -> Float:
        quarter = pairs // 2
        is_first = i % pairs < quarter
        pair = i // pairs * quarter + i % quarter
        cross = head(where(is_first, i + quarter, i - quarter)) * angles(pairs + pair)
        return head(i) * angles(pair) + where(is_first, -cross, cross)


def clamp(x: Float, low: Float, high: Float) -> Float:
    return minimum(maximum(x, low), high)


def cases(formats: Sequence[Format]) -> Iterator[Case]:
    yield Case("towers", AveragePool(4), (Rows(131),))
    yield Case("towers", RotateHalves(12, adjacent=False), (Rows(36), Rows(12)))
    for half in (format for format in formats if format.name == "F16"):
        yield Case("towers", EmbedCoordinates(3), (Weights(70_000, 3, half, multiplied=False),))
        yield Case("towers", Resample(3, 131), (Rows(6), Weights(9, 131, half, multiplied=False)))
