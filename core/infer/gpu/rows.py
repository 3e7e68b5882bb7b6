"""Norms and elementwise work, with one workgroup for a row and 16 bytes to a load.

In a step of one row, every workgroup of the next matmul repeats these kernels before it can start. So they have few
instructions, and a norm issues all of its loads before its first barrier and keeps the row in registers.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from infer.gpu.matmul import add_dot
from infer.kernels import Launch, Site
from infer.lang import Array, Float, Int, Kernel, Schedule, sqrt
from infer.lang.inline import WorksInPlace
from infer.ops import AddNorm, Elementwise, Mix, RmsNorm, RowKernel

_MOST_VALUES = 64
"""Of a row, for each invocation."""


class _InPlaceKernel(RowKernel, WorksInPlace):
    """Each invocation reads only its own columns of a row, and writes each once, after its last read of it."""


def fits(site: Site[Any], schedule: Schedule) -> bool:
    width: int = site.outputs[0].spec.width
    head: int = site.inputs.weight.spec.width if isinstance(site.op, RmsNorm) else width
    return width % 4 == 0 and width <= _MOST_VALUES * schedule.workgroup and (head == width or head % 16 == 0)


def rms_norm(site: Site[RmsNorm], schedule: Schedule) -> list[Launch]:
    if site.inputs.weight.spec.width < site.inputs.x.spec.width:
        return _head_norm(site, schedule)
    k = _InPlaceKernel("rms_norm", schedule)
    inputs = k.bind(site.inputs)
    out = k.floats(site.outputs.out, writable=True)
    with k.row() as row:
        own = _Share(k, row, site.inputs.x.spec.width)
        own.store(out, own.normalize(own.load(inputs.x), own.load(inputs.weight), site.op.eps))
    return [k.launch()]


def add_norm(site: Site[AddNorm], schedule: Schedule) -> list[Launch]:
    k = _InPlaceKernel("add_norm", schedule)
    inputs = k.bind(site.inputs)
    outputs = k.bind(site.outputs, writable=True)
    with k.row() as row:
        own = _Share(k, row, site.inputs.x.spec.width)
        x = own.load(inputs.x)
        if inputs.x_weight:
            x = own.normalize(x, own.load(inputs.x_weight), site.op.eps)
        total = [left + right for left, right in zip(own.load(inputs.residual), x, strict=True)]
        normed = own.normalize(total, own.load(inputs.weight), site.op.eps)
        own.store(outputs.total, total)
        own.store(outputs.normed, normed)
    return [k.launch()]


def elementwise(site: Site[Elementwise], schedule: Schedule) -> list[Launch]:
    k = _InPlaceKernel("elementwise", schedule)
    inputs = k.bind(site.inputs)
    out = k.floats(site.outputs.out, writable=True)
    is_scalar = [operand.spec.width == 1 for operand in site.inputs]
    with k.row() as row:
        for at in _columns(k, site.outputs.out.spec.width):
            operands = [[x[row, 0]] * 4 if one else x.load4(row, at) for x, one in zip(inputs, is_scalar, strict=True)]
            out.store4(row, at, [site.op.formula(*each, *site.op.constants) for each in zip(*operands, strict=True)])
    return [k.launch()]


def mix(site: Site[Mix], schedule: Schedule) -> list[Launch]:
    k = RowKernel("mix", schedule)
    inputs = k.bind(site.inputs)
    out = k.floats(site.outputs.out, writable=True)
    width = site.outputs.out.spec.width
    with k.row() as row:
        weights = site.op.weights(site, inputs, row)
        for at in _columns(k, width):
            terms = [inputs.expert_outputs.load4(row, at + rank * width) for rank in range(len(weights))]
            out.store4(row, at, [add_dot(0.0, weights, each) for each in zip(*terms, strict=True)])
    return [k.launch()]


def _head_norm(site: Site[RmsNorm], schedule: Schedule) -> list[Launch]:
    """All the heads are normalised at once: each invocation leaves sums of squares, and one for each head adds them."""
    k = _InPlaceKernel("head_norm", schedule)
    inputs = k.bind(site.inputs)
    out = k.floats(site.outputs.out, writable=True)
    width = site.inputs.x.spec.width
    size = site.inputs.weight.spec.width
    squares = k.shared(width // 4)
    scales = k.shared(width // size)
    with k.row() as row:
        for at in _columns(k, width):
            values = inputs.x.load4(row, at)
            squares[at // 4] = add_dot(0.0, values, values)
        k.barrier()
        for head in k.spread(width // size):
            total = k.variable(0.0)
            for at in k.loop(0, size // 4, 4):
                total.value += sum(squares.load4(0, head * (size // 4) + at))
            scales[head] = 1.0 / sqrt(total.value / size + site.op.eps)
        k.barrier()
        for at in _columns(k, width):
            scale = scales[at // size]
            pairs = zip(inputs.x.load4(row, at), inputs.weight.load4(0, at % size), strict=True)
            out.store4(row, at, [value * scale * weight for value, weight in pairs])
    return [k.launch()]


def _columns(k: Kernel, width: int) -> Iterator[Int]:
    """Traces the loop's body for each of an invocation's fours of columns: in whole trips, and then for the rest."""
    stride = 4 * k.workgroup
    whole = width // stride * stride
    if whole:
        for start in k.loop(0, whole, stride, unroll=True):
            yield 4 * k.local + start
    if whole < width:
        with k.when(4 * k.local < width - whole):
            yield 4 * k.local + whole


class _Share:
    """The columns of a row that one invocation holds. Any that lie past the row's end read as zeros."""

    def __init__(self, k: Kernel, row: Int, width: int) -> None:
        self._k = k
        self._row = row
        self._width = width
        stride = 4 * k.workgroup
        self._whole = [4 * k.local + start for start in range(0, width - stride + 1, stride)]
        self._rest = [4 * k.local + width // stride * stride] if width % stride else []

    def load(self, array: Array) -> list[Float]:
        values = [value for at in self._whole for value in array.load4(self._row, at)]
        for at in self._rest:
            cells = [self._k.variable(0.0) for _ in range(4)]
            with self._k.when(at < self._width):
                for cell, value in zip(cells, array.load4(self._row, at), strict=True):
                    cell.value = value
            values += [cell.value for cell in cells]
        return values

    def store(self, array: Array, values: Sequence[Float]) -> None:
        for n, at in enumerate(self._whole):
            array.store4(self._row, at, values[4 * n : 4 * n + 4])
        for at in self._rest:
            with self._k.when(at < self._width):
                array.store4(self._row, at, values[-4:])

    def normalize(self, x: Sequence[Float], weight: Sequence[Float], eps: float) -> list[Float]:
        weighted = [value * each for value, each in zip(x, weight, strict=True)]
        scale = 1.0 / sqrt(self._k.reduce("add", add_dot(0.0, x, x)) * (1 / self._width) + eps)
        return [value * scale for value in weighted]
