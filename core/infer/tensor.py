"""Tensor specs: what a kernel may assume about each buffer that it is given."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Protocol

from infer.formats import Block, Format
from infer.lang import Element, Float, Int, Kernel

PAGE = 64
"""Tokens in a page of the KV cache."""

MatrixReader = Callable[[Int, Int], Float]
"""Traces the reading of the weight at (row, column)."""


class Layout(Protocol):
    """How a device holds a matrix. It is hashable, and equal layouts are read by the same code."""

    @property
    def format(self) -> Format: ...

    def nbytes(self, rows: int, columns: int) -> int: ...

    def reader(self, kernel: Kernel, key: Hashable, columns: int) -> MatrixReader:
        """Bind the matrix to a kernel as the argument `key`. This is all that a portable kernel needs of a layout."""


@dataclass(frozen=True)
class InPlace:
    """The checkpoint's own bytes."""

    format: Format

    def nbytes(self, rows: int, columns: int) -> int:
        return self.format.size_of((rows, columns))

    def reader(self, kernel: Kernel, key: Hashable, columns: int) -> MatrixReader:
        data = kernel.buffer(key, Element.U8, self.nbytes(1, columns))

        def read(row: Int, column: Int) -> Float:
            start = column // self.format.weights * self.format.nbytes
            return self.format.value(Block(lambda offset: data[row, start + offset]), column % self.format.weights)

        return read


@dataclass(frozen=True)
class Rows:
    """Activations: float32 [rows, width], with a row for each token of the step."""

    width: int

    @property
    def row_bytes(self) -> int:
        return 4 * self.width


@dataclass(frozen=True)
class Vector:
    """Constants: float32 [width]."""

    width: int


@dataclass(frozen=True)
class Matrix:
    rows: int
    columns: int
    layout: Layout

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes(self.rows, self.columns)


@dataclass(frozen=True)
class Pages:
    """One layer's keys, or its values: [pages, PAGE · width]. The order within a page is the attention kernel's."""

    width: int
    element: Element

    @property
    def page_bytes(self) -> int:
        return PAGE * self.width * self.element.nbytes


@dataclass(frozen=True)
class Slots:
    """One layer's recurrent state: float32 [slots, width], with a slot for each sequence."""

    width: int

    @property
    def slot_bytes(self) -> int:
        return 4 * self.width


@dataclass(frozen=True)
class Scratch:
    """Bytes for each row of the step, that pass between the launches of one op."""

    row_bytes: int


@dataclass(frozen=True)
class Table:
    """The step table, as `infer.step` lays it out."""


Spec = Rows | Vector | Matrix | Pages | Slots | Scratch | Table
