"""The base class of ops, and the tracer that their portable kernels are written with."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import MISSING, fields, is_dataclass, replace
from typing import Any, ClassVar, TypeAlias

from numpy.typing import NDArray

from infer.errors import InferError
from infer.kernels import STEP, Launch, Operand, Operands, PerRows, Site
from infer.lang import Array, Element, Float, Int, Kernel, Schedule, Value, maximum, minimum
from infer.step import StepTable
from infer.tensor import PAGE, Matrix, MatrixReader, Pages, Rows, Scratch, Slots, Spec, Vector

Floats: TypeAlias = NDArray[Any]

_COLUMNS = 4096  # The most that one workgroup takes of a row.
_TWO_TILES = 141  # Enough rows of a matrix to reach into a second tile of any kernel.


class Op(ABC):
    """An operation in a graph: a frozen dataclass of its constants, with a NumPy definition and portable kernels.

    Without pages or slots among its inputs, it treats each row alone.
    A subclass of an op is another op. It gets no tuned kernel or fusion of its parent's.
    """

    input_names: ClassVar[tuple[str, ...]] = ("x",)
    """What kernels call the inputs, as in `site.inputs.x`. By default these are the parameters of `compute`."""
    output_names: ClassVar[tuple[str, ...]] = ("out",)
    _definition: ClassVar[tuple[str, ...]] = ("compute",)
    """The methods that NumPy runs and no kernel does."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        parameters = list(inspect.signature(cls.compute).parameters.values())[2:]  # After `self` and `step`.
        names = tuple(f"*{each.name}" if each.kind is each.VAR_POSITIONAL else each.name for each in parameters)
        if cls.input_names is Op.input_names and "*inputs" not in names:
            cls.input_names = names
        # A class that changes the definition does not inherit the kernel that was written for the old one.
        methods = {"launches", *cls._definition}
        nearest = next(base for base in cls.__mro__ if methods & vars(base).keys())
        parents = [base for base in cls.__mro__[1:] if issubclass(base, Op) and not inspect.isabstract(base)]
        if "launches" not in vars(nearest) and any(parent.launches is cls.launches for parent in parents):
            cls.launches = _refuse_launches  # type: ignore[method-assign]
        # Nor is it taken to keep a draft log because its parent does.
        if parents and "log_entry_width" not in vars(cls):
            cls.log_entry_width = Op.log_entry_width  # type: ignore[method-assign]

    def widths(self, *inputs: Any, **named: Any) -> tuple[int, ...]:
        """The width of each output from those of the inputs, by default the first's. A matrix's width is its rows."""
        return inputs[:1]

    @abstractmethod
    def compute(self, step: StepTable, *inputs: Any, **named: Any) -> Sequence[Floats]:
        """The definition. Activations are [rows, width], matrices are decoded, and pages are [pages, PAGE, …]."""

    @abstractmethod
    def launches(self, site: Site[Any], schedule: Schedule) -> Sequence[Launch]:
        """Trace kernels that compute the same as the definition, for any device."""

    def options_in_use(self, site: Site[Any]) -> set[str]:
        """The names of the fields that differ from their defaults, and of the optional inputs that are given."""
        if not is_dataclass(self):
            return set()
        optional = (field for field in fields(self) if field.default is not MISSING)
        return {field.name for field in optional if getattr(self, field.name) != field.default}

    def work(self, site: Site[Any], positions: int) -> int:
        """The multiply-adds for one row with a context of `positions`, if they are enough to matter."""
        return 0

    def traffic(self, site: Site[Any], rows: int, positions: int) -> int:
        """The least bytes that it reads and writes for some rows of a sequence that then has so many positions."""

        def moved(spec: Spec) -> int:
            match spec:
                case Matrix():
                    return spec.nbytes
                case Rows():
                    return rows * spec.row_bytes
                case Pages():
                    return positions * spec.token.itemsize
                case Slots():
                    return 2 * spec.slot_bytes
            return 4 * spec.width if isinstance(spec, Vector) else 0

        return sum(moved(operand.spec) for operand in (*site.inputs, *site.outputs))

    def log_entry_width(self, *inputs: Any, **named: Any) -> int:
        """For an op with state, from its inputs' widths: the floats that a token takes in its draft log, or else 0.

        An op that gives more than 0 has a field `log`. For speculation, that is set to a number of tokens, and its slot
        grows by as many entries. It must then heed `StepTable.drafted` and `StepTable.replayed`.
        """
        return 0

    @property
    def needs_whole_sequence(self) -> bool:
        """Whether a sequence must never be cut into steps."""
        return False

    @property
    def long_after(self) -> int | None:
        """The length past which it treats all of a sequence otherwise, as `StepTable.is_long` then tells it.

        A sequence that grows past that length is computed again from its start.
        """
        return None

    def legal(self, index: int, values: Floats) -> Floats:
        """For conformance: make random rows valid as the op's input number `index`."""
        return values

    def comparable(self, site: Site[Any], values: Floats) -> Floats:
        """For `infer diff`: finite rows of an output, in a form where a distance between two means something."""
        return values

    def shrunk(self, inputs: Sequence[Spec]) -> tuple[Op, Sequence[Spec]]:
        """A smaller problem for the same kernels, which is quick to check."""
        return self, [replace(s, rows=min(s.rows, _TWO_TILES)) if isinstance(s, Matrix) else s for s in inputs]


def _refuse_launches(self: Op, site: Site[Any], schedule: Schedule) -> Sequence[Launch]:
    raise InferError(
        f"the op {type(self).__name__} changes the NumPy definition that it inherits, and has no kernel of its own. "
        "Give it a `launches` method, or use --backend reference."
    )


class RowKernel(Kernel):
    """A kernel whose grid has the step's rows along y. It reads the step table as `step`."""

    def __init__(self, name: str, schedule: Schedule) -> None:
        super().__init__(name, schedule)
        self.step = StepTable(self.buffer(STEP, Element.I32))

    def floats(self, operand: Operand[Rows | Vector | Pages | Slots | Scratch], *, writable: bool = False) -> Array:
        spec = operand.spec
        if isinstance(spec, Pages):
            assert isinstance(spec.element, Element)
            return self.buffer(operand, spec.element, PAGE * spec.width, writable=writable)
        width = spec.row_bytes // 4 if isinstance(spec, Scratch) else spec.width
        # With a stride of 0, a vector reads the same for every row.
        return self.buffer(operand, Element.F32, 0 if isinstance(spec, Vector) else width, writable=writable)

    def matrix(self, operand: Operand[Matrix]) -> MatrixReader:
        return operand.spec.layout.reader(self, operand, operand.spec.columns)

    def bind(self, operands: Operands[Operand[Any]], *, writable: bool = False) -> Operands[Any]:
        """Declare a site's inputs or its outputs, and keep their names. Recurrent state is always writable."""
        arrays = (
            self.matrix(x) if isinstance(x.spec, Matrix) else self.floats(x, writable=writable or type(x.spec) is Slots)
            for x in operands
        )
        return Operands.named(arrays, operands.names)

    def sum_over(self, count: Int, term: Callable[[Int], Float]) -> Value:
        """The sum of `term(i)` for i below `count`. The workgroup shares the loop, and every invocation gets it."""
        total = self.variable(0.0)
        for i in self.spread(count):
            total.value += term(i)
        return self.reduce("add", total.value)

    def max_over(self, count: Int, term: Callable[[Int], Float], initial: Float) -> Value:
        """The maximum of `initial` and every `term(i)`, in the manner of `sum_over`."""
        largest = self.variable(initial)
        for i in self.spread(count):
            largest.value = maximum(largest.value, term(i))
        return self.reduce("max", largest.value)

    @contextmanager
    def row(self) -> Iterator[Value]:
        with self.when(self.group_y < self.step.rows):
            yield self.group_y

    @contextmanager
    def sequence(self) -> Iterator[tuple[Value, Value]]:
        """The first row of a sequence and the row after its last. The workgroups of its other rows do nothing."""
        with self.row() as row, self.when(self.step.first_row(row) == row):
            yield row, self.step.last_row(row) + 1

    @contextmanager
    def rows(self, count: int) -> Iterator[list[Value]]:
        """`count` rows to a workgroup. Past the step's end, its last row is given again."""
        with self.when(self.group_y * count < self.step.rows):
            first = self.group_y * count
            yield [minimum(first + n, self.step.rows - 1) if n else first for n in range(count)]

    def columns(self, width: int) -> Iterator[Value]:
        """A loop over a row, which is shared among `groups_for(width)` workgroups."""
        if width <= _COLUMNS:
            return self.spread(width)
        start = self.group_x * _COLUMNS
        return self.loop(start + self.local, minimum(start + _COLUMNS, width), self.workgroup)

    @staticmethod
    def groups_for(width: int) -> int:
        return -(-width // _COLUMNS)

    def launch(self, groups: int = 1, rows: int = 1) -> Launch:
        """Launch this kernel with `groups` workgroups for every `rows` rows."""
        return Launch(self, tuple(memory.key for memory in self.parameters), (groups, PerRows(rows)))
