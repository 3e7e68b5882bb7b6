"""The step table: all that changes from one run of a program to the next, as int32 words.

    header      rows, kinds of page table
    records     for each row: token, position, where its sequence's pages start in this table, its sequence's slot of
                recurrent state, that sequence's first and last row, whether values are given for it, three coordinates
    pages       for each sequence: [page index, kind]

Rows of one sequence are adjacent and in order. The head has a table of its own:

    header      rows, unused
    records     for each row: tokens to pick, adjustments, where those start in this table, the body's row, and
                how many rows of that sequence end there
    adjustments for each: a token, then the bits of its bias, penalty and cost

So have copies within the cache, with a record for each `Move`.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infer.lang import Float, Int, float_from_bits
from infer.tensor import PAGE

__all__ = ["StepTable"]

HEADER, RECORD = 2, 10
ROWS, KINDS = range(HEADER)
TOKEN, POSITION, PAGES, SLOT, FIRST_ROW, LAST_ROW, GIVEN, COORDINATES = range(8)
PICKS, ADJUSTMENTS, ADJUSTMENTS_AT, SOURCE, EXTENT = range(5)

SLOTS = -1
"""Stands beside the kinds of page, for slots of recurrent state."""
Move = tuple[int, int, int]
"""A kind, and the page or slot to copy from and to."""


@dataclass(frozen=True)
class Span:
    """Consecutive tokens of one sequence."""

    tokens: Sequence[int]
    start: int
    pages: NDArray[np.int32]
    """[page index, kind], up to the page of the last token."""
    slot: int = 0
    coordinates: NDArray[np.int32] | None = None
    """[token, (time, row, column)], if they are not all the token's position."""
    given: Sequence[range] = ()
    """Positions that have values of their own, such as an image's."""

    def only(self, n: int) -> Span:
        """Of its `n`th token alone."""
        coordinates = None if self.coordinates is None else self.coordinates[n : n + 1]
        return replace(self, tokens=self.tokens[n : n + 1], start=self.start + n, coordinates=coordinates)


@dataclass(frozen=True)
class TopKRequest:
    """A wish for a row's `count` best tokens, after some logits are changed as `infer.ops.pick.adjusted` says."""

    count: int
    tokens: NDArray[np.int32]
    changes: NDArray[np.float32]
    """[tokens, (bias, penalty, cost)]"""


@dataclass(frozen=True)
class SamplingParams:
    """How a row's next tokens will be sampled, each from its `count` best."""

    count: int
    temperature: float
    top_p: float
    min_p: float
    numbers: Sequence[float]
    """The random number of each."""


class StepTable:
    """Reads the table. `words` is a NumPy array, or a kernel's buffer."""

    def __init__(self, words: Any) -> None:
        self._words = words

    @property
    def rows(self) -> Int:
        return self._words[ROWS]

    def token(self, row: Int) -> Int:
        return self._field(row, TOKEN)

    def position(self, row: Int) -> Int:
        return self._field(row, POSITION)

    def source(self, row: Int) -> Int:
        return self._field(row, SOURCE)

    def extent(self, row: Int) -> Int:
        return self._field(row, EXTENT)

    def coordinate(self, row: Int, axis: Int) -> Int:
        return self._field(row, COORDINATES + axis)

    def is_given(self, row: Int) -> Any:
        return self._field(row, GIVEN) != 0

    def slot(self, row: Int) -> Int:
        """Of recurrent state. At position 0 it holds another sequence's, and counts as zeros."""
        return self._field(row, SLOT)

    def first_row(self, row: Int) -> Int:
        """Of the row's sequence, in this step."""
        return self._field(row, FIRST_ROW)

    def last_row(self, row: Int) -> Int:
        return self._field(row, LAST_ROW)

    def sequence(self, row: Int) -> Int:
        """A number that only the rows of one sequence share."""
        return self._field(row, PAGES)

    def move(self, row: Int) -> tuple[Int, Int, Int]:
        return self._field(row, 0), self._field(row, 1), self._field(row, 2)

    def picks(self, row: Int) -> Int:
        return self._field(row, PICKS)

    def adjustments(self, row: Int) -> Int:
        return self._field(row, ADJUSTMENTS)

    def adjustment(self, row: Int, n: Int) -> tuple[Int, Float, Float, Float]:
        at = self._field(row, ADJUSTMENTS_AT) + 4 * n
        bias, penalty, cost = (float_from_bits(self._words[at + i]) for i in (1, 2, 3))
        return self._words[at], bias, penalty, cost

    def page(self, row: Int, kind: int, position: Int) -> Int:
        """The page that holds a position of the row's sequence."""
        return self._words[self._field(row, PAGES) + position // PAGE * self._words[KINDS] + kind]

    def _field(self, row: Int, field: Int) -> Int:
        return self._words[row * RECORD + (HEADER + field)]


def body_table(spans: Sequence[Span]) -> NDArray[np.int32]:
    rows = sum(len(span.tokens) for span in spans)
    words = [rows, spans[0].pages.shape[1]]
    pages, first = HEADER + rows * RECORD, 0
    for span in spans:
        last = first + len(span.tokens) - 1
        for position, token in enumerate(span.tokens, span.start):
            words += token, position, pages, span.slot, first, last, any(position in run for run in span.given)
            words += [position] * 3 if span.coordinates is None else span.coordinates[position - span.start].tolist()
        pages, first = pages + span.pages.size, last + 1
    return np.concatenate([np.array(words, np.int32), *(span.pages.reshape(-1) for span in spans)])


def head_table(
    sources: Sequence[int], picks: Sequence[TopKRequest | None] = (), extents: Sequence[int] = ()
) -> NDArray[np.int32]:
    words, lists = [len(sources), 0], []
    end = HEADER + len(sources) * RECORD
    for source, wish, extent in itertools.zip_longest(sources, picks, extents):
        count, adjustments = (wish.count, len(wish.tokens)) if wish else (0, 0)
        words += count, adjustments, end, source, extent or 1, *[0] * (RECORD - 5)
        if wish and adjustments:
            lists.append(np.column_stack([wish.tokens, wish.changes.view(np.int32)]).reshape(-1))
            end += 4 * adjustments
    return np.concatenate([np.array(words, np.int32), *lists])


def copy_table(moves: Sequence[Move]) -> NDArray[np.int32]:
    return np.array([len(moves), 0, *(word for move in moves for word in (*move, *[0] * (RECORD - 3)))], np.int32)
