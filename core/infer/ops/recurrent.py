"""What the ops that carry a state from token to token share. Each takes a step's tokens one by one, in one launch.

State cannot be cut back when a draft proves wrong. So an op with a `log` leaves a draft's tokens out of its state, and
keeps the inputs of up to so many after it, in the same slot. The next step begins by applying those that were accepted.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from infer.kernels import Launch, Operands, Site
from infer.lang import Array, Float, Int, Schedule, maximum, minimum, where
from infer.ops.base import Floats, Op, RowKernel
from infer.step import StepTable
from infer.tensor import Rows

_LOG_GROUPS = 4
_GROUPS_Y = 16


def sequences_with_slots(step: StepTable, slots: Floats) -> Iterator[tuple[slice, Floats]]:
    """The rows of each sequence, with its slot to read and write."""
    for row in range(step.rows):
        if step.first_row(row) == row:
            if step.position(row) == 0:
                slots[step.slot(row)] = 0
            yield slice(row, step.last_row(row) + 1), slots[step.slot(row)]


class MatrixRecurrence(Op):
    """A recurrence whose state is a matrix for each head. A head's output has one value for each column of its matrix.

    A slot has the matrices, a spare row for each, and then `log` entries. An entry is a token's row of each input that
    has rows, side by side, and some padding. A kernel may use the spare rows to hold a factor apart from a matrix.
    """

    log: int

    _definition = ("compute", "_scan", "_advance")

    @property
    @abstractmethod
    def state_shape(self) -> tuple[int, int, int]:
        """The number of heads, and the rows and columns of each one's matrix."""

    @property
    @abstractmethod
    def entry_width(self) -> int:
        """The floats in an entry of the log."""

    @abstractmethod
    def _advance(self, s: Floats, token: Floats, *constants: Floats) -> Floats:
        """Updates the matrices for a token, given its inputs side by side, and returns its output."""

    @property
    def state_width(self) -> int:
        """The floats in a slot that has no log."""
        heads, rows, columns = self.state_shape
        return heads * (rows + 1) * columns

    def widths(self, *inputs: int) -> tuple[int, ...]:
        heads, _, columns = self.state_shape
        return (heads * columns,)

    def log_entry_width(self, *inputs: int) -> int:
        return self.entry_width

    def _scan(self, step: StepTable, tokens: Floats, state: Floats, *constants: Floats) -> Floats:
        """The outputs for a step. `tokens` has each row's inputs side by side."""
        out = np.empty((len(tokens), *self.widths()), tokens.dtype)
        for rows, slot in sequences_with_slots(step, state):
            s = slot[: math.prod(self.state_shape)].reshape(self.state_shape)
            log = slot[self.state_width :].reshape(-1, self.entry_width)[:, : tokens.shape[1]]
            for entry in log[: step.replayed(rows.start)]:
                self._advance(s, entry, *constants)
            first_drafted = rows.stop - step.drafted(rows.start)
            for row in range(rows.start, rows.stop):
                if row == first_drafted:
                    s = s.copy()
                out[row] = self._advance(s, tokens[row], *constants)
            log[: rows.stop - first_drafted] = tokens[first_drafted : rows.stop]
        return out

    def log_launches(self, site: Site[Any], schedule: Schedule) -> list[Launch]:
        """The launch that logs the drafts, if a step can have any. It comes after the one that reads the old log."""
        if not self.log or site.max_rows == 1:
            return []
        k = RowKernel("log_drafts", schedule)
        slots = k.floats(site.inputs.state, writable=True)
        parts = {name: k.floats(getattr(site.inputs, name)) for name in _logged_inputs(site)}
        with k.row() as row:
            entry = row - (k.step.last_row(row) + 1 - k.step.drafted(row))
            with k.when(entry >= 0):
                start = self.state_width + entry * self.entry_width
                for name, columns in _logged_inputs(site).items():
                    for i in k.loop(k.group_x * k.workgroup + k.local, len(columns), _LOG_GROUPS * k.workgroup):
                        slots[k.step.slot(row), start + columns.start + i] = parts[name][row, i]
        return [k.launch(_LOG_GROUPS)]


def _logged_inputs(site: Site[Any]) -> dict[str, range]:
    """Where each input that has rows lies in an entry of the log, by the input's name."""
    places = {}
    start = 0
    for name, operand in zip(site.inputs.names, site.inputs, strict=True):
        if isinstance(operand.spec, Rows):
            places[name] = range(start, start + operand.spec.width)
            start += operand.spec.width
    return places


class TokenInputs:
    """Traces reads of a sequence's inputs. The rows before its first stand for the accepted tokens in its log."""

    def __init__(self, k: RowKernel, site: Site[MatrixRecurrence], arrays: Operands[Array], first: Int) -> None:
        """`arrays` are the site's inputs as the kernel has bound them, and `first` is the sequence's first row."""
        self._op = site.op
        self._arrays = arrays
        self._places = _logged_inputs(site)
        self._first = first
        self.slot = k.step.slot(first)
        self.start = first - k.step.replayed(first) if site.op.log else first
        self.first_drafted = k.step.last_row(first) + 1 - k.step.drafted(first) if site.op.log else 0

    def read(self, name: str, row: Int, i: Int) -> Float:
        rows: Array = getattr(self._arrays, name)
        if not self._op.log:
            return rows[row, i]
        logged = self._arrays.state[self.slot, self._logged_at(name, row) + i]
        return where(row < self._first, logged, rows[maximum(row, self._first), i])

    def read4(self, name: str, row: Int, i: Int) -> list[Float]:
        """Four neighbours in one load."""
        rows: Array = getattr(self._arrays, name)
        if not self._op.log:
            return list(rows.load4(row, i))
        logged = self._arrays.state.load4(self.slot, self._logged_at(name, row) + i)
        given = rows.load4(maximum(row, self._first), i)
        return [where(row < self._first, old, new) for old, new in zip(logged, given, strict=True)]

    def _logged_at(self, name: str, row: Int) -> Int:
        entry = where(row < self._first, row - self.start, 0)
        return self._op.state_width + self._places[name].start + entry * self._op.entry_width


class ScanKernel(RowKernel):
    """A kernel whose workgroups along y share out a step's sequences.

    With a workgroup for each row, nearly all would be idle in prefill, and take longer than the work.
    """

    def sequences(self) -> Iterator[tuple[Int, Int]]:
        """The first row and the row after the last, of each sequence that starts in this workgroup's share."""
        share = (self.step.rows + (_GROUPS_Y - 1)) // _GROUPS_Y
        for row in self.loop(self.group_y * share, minimum((self.group_y + 1) * share, self.step.rows)):
            with self.when(self.step.first_row(row) == row):
                yield row, self.step.last_row(row) + 1

    def scan_launch(self, groups: int, max_rows: int) -> Launch:
        """Launch this kernel with `groups` workgroups for each sequence."""
        return replace(self.launch(), grid=(groups, min(max_rows, _GROUPS_Y)))
