"""Arrays and variables, as a kernel's author uses them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from infer.lang.ir import Element, Memory, Scalar, Store
from infer.lang.value import Number, Value, as_float, scalar_of

if TYPE_CHECKING:
    from infer.lang.kernel import Kernel


class Array:
    """Memory, indexed as `array[column]` or `array[row, column]`. Only the size of a row has to fit in 31 bits."""

    def __init__(self, kernel: Kernel, memory: Memory) -> None:
        self.kernel = kernel
        self.memory = memory

    def __getitem__(self, index: Number | tuple[Number, Number]) -> Value:
        return self.kernel.emit("load", self.memory.element.scalar, *self._row_column(index), memory=self.memory)

    def __setitem__(self, index: Number | tuple[Number, Number], value: Number) -> None:
        self._store(*self._row_column(index), [value])

    def load4(self, row: Number, column: Number) -> list[Value]:
        """Four 32-bit elements in one load. The column and the length of a row must be multiples of four."""
        scalar = self.memory.element.scalar
        vector = self.kernel.emit("load4", scalar, *self._row_column((row, column)), memory=self.memory)
        return [self.kernel.emit("lane", scalar, vector, lane) for lane in range(4)]

    def prefetch(self, row: Number, column: Number) -> None:
        """Ask for an element of a buffer to be brought into the cache. It takes no register, and nothing waits."""
        if self.kernel.schedule.prefetches:
            self.kernel.emit("prefetch", Scalar.I32, *self._row_column((row, column)), memory=self.memory, pure=False)

    def store2(self, row: Number, column: Number, values: Sequence[Number]) -> None:
        """Two 32-bit elements in one store. The column and the length of a row must be even."""
        self._store(row, column, values, 2)

    def store4(self, row: Number, column: Number, values: Sequence[Number]) -> None:
        """Four 32-bit elements in one store. The column and the length of a row must be multiples of four."""
        self._store(row, column, values, 4)

    def store_pair(self, row: Number, column: Number, first: Value, second: Value) -> None:
        """Write two neighbours, starting at an even index. On some devices this is the only way to write halves."""
        self[row, column] = first
        self[row, column + 1] = second

    def _store(self, row: Number, column: Number, values: Sequence[Number], count: int = 1) -> None:
        if not self.memory.writable:
            raise TypeError(f"{self.memory.name} is read-only")
        if self.memory.element.scalar is Scalar.F32:
            values = [as_float(value) for value in values]
        elif any(scalar_of(value) is not Scalar.I32 for value in values):
            raise TypeError(f"{self.memory.name} holds integers")
        stores = [self.kernel.arguments(row, column + n, value) for n, value in zip(range(count), values, strict=True)]
        for n, (at_row, at_column, value) in enumerate(stores):
            self.kernel.append(Store(self.memory, at_row, at_column, value, vector=1 if n else count))

    def _row_column(self, index: Number | tuple[Number, Number]) -> tuple[Number, Number]:
        row, column = index if isinstance(index, tuple) else (0, index)
        if scalar_of(row) is not Scalar.I32 or scalar_of(column) is not Scalar.I32:
            raise TypeError(f"an index into {self.memory.name} must be an integer")
        return row, column


class PackedArray(Array):
    """An array of bytes or halves, on a device that can only address 32-bit words."""

    def __init__(self, words: Array, element: Element, stride: int) -> None:
        super().__init__(words.kernel, words.memory)
        self._words = words
        self._element = element
        self._stride = stride

    def __getitem__(self, index: Number | tuple[Number, Number]) -> Value:
        row, column = self._row_column(index)
        bits = 8 * self._element.nbytes
        per_word = 32 // bits
        flat = row * self._stride + column
        field = self._words[flat // per_word] >> flat % per_word * bits & (2**bits - 1)
        return self.kernel.emit("from_half", Scalar.F32, field) if self._element is Element.F16 else field

    def __setitem__(self, index: Number | tuple[Number, Number], value: Number) -> None:
        raise TypeError("this device writes whole words only: use `store_pair`")

    def store_pair(self, row: Number, column: Number, first: Value, second: Value) -> None:
        if self._element is not Element.F16:
            raise TypeError("only halves are written in pairs")
        self._words[(row * self._stride + column) // 2] = self.kernel.emit("pack_halves", Scalar.I32, first, second)


class Variable:
    """A mutable scalar. Reading `value` takes a snapshot."""

    def __init__(self, cell: Array) -> None:
        self._cell = cell

    @property
    def value(self) -> Value:
        return self._cell[0]

    @value.setter
    def value(self, new: Number) -> None:
        self._cell[0] = new
