"""Tensor specs: what a kernel may assume about each buffer that it is given."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from infer.formats import Block, Format
from infer.lang import Element, Float, Int, Kernel
from infer.packing import CHUNK, pack_chunk, packable, packable_codebook, unpack_step

__all__ = ["PAGE", "InPlace", "Layout", "Matrix", "Pages", "Rows", "Scratch", "Slots", "Spec", "Vector"]
# These are provisional, for a backend's layouts.
__all__ += ["CHUNK", "MatrixReader", "pack_chunk", "packable", "packable_codebook", "unpack_step"]

PAGE = 64
"""Tokens in a page of the KV cache."""

MatrixReader = Callable[[Int, Int], Float]
"""Traces the reading of the weight at (row, column)."""


class Layout(Protocol):
    """How a device stores a matrix. A layout is hashable, and equal layouts are read by the same code.

    Experts can be cached if a matrix is its experts' bytes end to end, each as a matrix of its own would have them.
    """

    @property
    def format(self) -> Format: ...

    def nbytes(self, rows: int, columns: int) -> int: ...

    def reader(self, kernel: Kernel, key: Hashable, columns: int) -> MatrixReader:
        """Bind the matrix to a kernel as the argument `key`. This is all that a portable kernel needs of a layout."""


@dataclass(frozen=True)
class InPlace:
    """The layout that leaves a matrix as the checkpoint's own bytes."""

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
    """Weights: [rows, columns], stored in a layout that the device chose."""

    rows: int
    columns: int
    layout: Layout

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes(self.rows, self.columns)


@dataclass(frozen=True)
class KvQuantization:
    """The element of a quantised KV cache. Each run of a head has one word for its scale, then words of codes."""

    bits: int
    head_dim: int

    @property
    def name(self) -> str:
        return f"q{self.bits}"

    @property
    def lowest(self) -> int:
        return -(1 << self.bits - 1)

    @property
    def run(self) -> int:
        """How many values share a scale."""
        return self.head_dim if self.head_dim % 32 else 32

    @property
    def hadamard(self) -> int:
        """The size of the transform that keys and queries go through."""
        return math.gcd(self.head_dim, 32)

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def run_words(self) -> int:
        return 1 + math.ceil(self.run / self.per_word)

    @property
    def head_words(self) -> int:
        return self.head_dim // self.run * self.run_words

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype([("scale", np.float32), (self.name, np.int32, (self.run_words - 1,))])

    @classmethod
    def of(cls, dtype: np.dtype[Any], head_dim: int) -> KvQuantization | None:
        """The quantisation whose runs have this dtype, or None for a cache of floats."""
        return next((codes for codes in (cls(8, head_dim), cls(4, head_dim)) if codes.dtype == dtype), None)


@dataclass(frozen=True)
class Pages:
    """One layer's keys, or its values: [pages, PAGE · width]. The order within a page is the attention kernel's."""

    width: int
    element: Element | KvQuantization

    @classmethod
    def of(cls, kv_dtype: str, width: int, head_dim: int) -> Pages:
        return cls(
            width, KvQuantization(int(kv_dtype[1:]), head_dim) if kv_dtype.startswith("q") else Element(kv_dtype)
        )

    @property
    def token(self) -> np.dtype[Any]:
        """A token as the NumPy definition has it: an array of floats, or of runs."""
        if isinstance(self.element, KvQuantization):
            return np.dtype((self.element.dtype, (self.width // self.element.run,)))
        return np.dtype((f"f{self.element.nbytes}", (self.width,)))

    @property
    def page_bytes(self) -> int:
        return PAGE * self.token.itemsize


@dataclass(frozen=True)
class Slots:
    """One layer's recurrent state: float32 [slots, width], with a slot for each sequence."""

    width: int

    @property
    def slot_bytes(self) -> int:
        return 4 * self.width


@dataclass(frozen=True)
class Scratch:
    """Temporary memory that passes between the launches of one op, with `row_bytes` for each row of the step."""

    row_bytes: int


@dataclass(frozen=True)
class Table:
    """The step table, as `infer.step` lays it out."""


Spec = Rows | Vector | Matrix | Pages | Slots | Scratch | Table


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)
