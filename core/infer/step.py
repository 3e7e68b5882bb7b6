"""The step table: all that changes from one run of a program to the next, as int32 words.

It is a header, then a record for each row, then the lists that records point to. There are three kinds:

    body    A record describes a token. The lists are each sequence's pages, as [page index, kind].
            The rows of one sequence are adjacent and in order.
    head    A record names a row of the body. Its other words, and the lists, are those of `ops/sampling_table.py`.
    copy    A record is a `Move` within the cache.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infer.lang import Int, maximum
from infer.tensor import PAGE

__all__ = ["LAYOUT", "StepTable"]

HEADER = 2
RECORD = 13
ROWS, KINDS = range(HEADER)
TOKEN, POSITION, PAGES, SLOT, FIRST_ROW, LAST_ROW, EXTERNAL, COORDINATES = range(8)  # A record of the body.
REPLAYED, DRAFTED, FLAGS = range(COORDINATES + 3, RECORD)
SOURCE, EXTENT = range(2)  # A record of the head.

LAYOUT = {"HEADER": HEADER, "RECORD": RECORD, "ROWS": ROWS, "KINDS": KINDS}
"""Provisional: the sizes and offsets, in words, with which native code reads a table of the body."""
LAYOUT |= {"POSITION": POSITION, "PAGES": PAGES, "SLOT": SLOT, "FIRST_ROW": FIRST_ROW, "LAST_ROW": LAST_ROW}
LAYOUT |= {"REPLAYED": REPLAYED, "DRAFTED": DRAFTED, "EXTERNAL": EXTERNAL}

SLOTS = -1
"""The kind of a `Move` that copies recurrent state, and not a page."""
Move = tuple[int, int, int]
"""A copy within the cache: its kind, then the source and target pages or slots."""


@dataclass(frozen=True)
class Span:
    """The consecutive tokens that one sequence contributes to a step."""

    tokens: Sequence[int]
    start: int
    pages: NDArray[np.int32]
    """[page index, kind], up to the page of the last token."""
    slot: int = 0
    coordinates: NDArray[np.int32] | None = None
    """[token, (time, row, column)], if they are not all the token's position."""
    external: Sequence[range] = ()
    """The runs of positions whose values come from outside the model, such as an image's embeddings."""
    replayed: int = 0
    drafted: int = 0
    second_text: int | None = None
    """In a pair of texts, the position from which tokens have the type 1."""
    is_long: bool = False

    def external_rows(self) -> list[int]:
        """For each token, how many rows of its external run the span has from that token on. For text, none."""
        counts = [0] * len(self.tokens)
        for run in self.external:
            end = min(run.stop, self.start + len(self.tokens))
            for position in range(max(run.start, self.start), end):
                counts[position - self.start] = end - position
        return counts


def _field_reader(field: int) -> Callable[["StepTable", Int], Int]:
    return lambda self, row: self._field(row, field)


class StepTable:
    """Reads a step table, alike in an op's definition and in its kernel: `words` is a NumPy array or a buffer."""

    def __init__(self, words: Any) -> None:
        self.words = words

    @property
    def rows(self) -> Int:
        return self.words[ROWS]

    token = _field_reader(TOKEN)
    position = _field_reader(POSITION)
    slot = _field_reader(SLOT)
    """The sequence's slot of recurrent state. At position 0 it holds stale values, which count as zeros."""
    first_row = _field_reader(FIRST_ROW)
    """The first row of this step that belongs to the same sequence."""
    last_row = _field_reader(LAST_ROW)
    drafted = _field_reader(DRAFTED)
    """So many of the sequence's last rows are a draft, which ops with a `log` keep out of their state."""
    replayed = _field_reader(REPLAYED)
    """So many tokens of the last step's draft were accepted. Those ops first apply them, from the log."""
    sequence = _field_reader(PAGES)
    """A number that only the rows of one sequence share."""
    source = _field_reader(SOURCE)
    """The row of the body that a row of the head continues."""
    extent = _field_reader(EXTENT)
    """How many rows of that sequence end at the source row."""

    def token_type(self, row: Int) -> Int:
        """1 in the second text of a pair, for a cross-encoder that tells the two apart, and otherwise 0."""
        return self._field(row, FLAGS) & 1

    def is_long(self, row: Int) -> Int:
        """1 if the row's sequence is longer than an op's `long_after`, wherever the row is in it, and otherwise 0."""
        return self._field(row, FLAGS) >> 1

    def coordinate(self, row: Int, axis: Int) -> Int:
        return self._field(row, COORDINATES + axis)

    def is_external(self, row: Int) -> Any:
        """Whether the row has values from outside the model."""
        return self._field(row, EXTERNAL) != 0

    def image_end(self, row: Int) -> Int:
        """The last position in this step of the image that the row belongs to. For text, the row's own position."""
        return self.position(row) + maximum(self._field(row, EXTERNAL) - 1, 0)

    def move(self, row: Int) -> tuple[Int, Int, Int]:
        return self._field(row, 0), self._field(row, 1), self._field(row, 2)

    def page(self, row: Int, kind: int, position: Int) -> Int:
        """The page that holds a position of the row's sequence."""
        return self.words[self._field(row, PAGES) + position // PAGE * self.words[KINDS] + kind]

    def _field(self, row: Int, field: Int) -> Int:
        return self.words[row * RECORD + (HEADER + field)]


def body_table(spans: Sequence[Span]) -> NDArray[np.int32]:
    rows = sum(len(span.tokens) for span in spans)
    words = [rows, spans[0].pages.shape[1]]
    pages_at = HEADER + rows * RECORD
    first = 0
    for span in spans:
        last = first + len(span.tokens) - 1
        external = span.external_rows()
        for position, token in enumerate(span.tokens, span.start):
            words += token, position, pages_at, span.slot, first, last, external[position - span.start]
            words += [position] * 3 if span.coordinates is None else span.coordinates[position - span.start].tolist()
            is_second = span.second_text is not None and position >= span.second_text
            words += span.replayed, span.drafted, is_second + 2 * span.is_long
        pages_at += span.pages.size
        first = last + 1
    return np.concatenate([np.array(words, np.int32), *(span.pages.reshape(-1) for span in spans)])


def head_table(sources: Sequence[int], extents: Sequence[int] = ()) -> NDArray[np.int32]:
    table = np.zeros(HEADER + len(sources) * RECORD, np.int32)
    table[ROWS] = len(sources)
    table[HEADER + SOURCE :: RECORD] = sources
    table[HEADER + EXTENT :: RECORD] = extents or 1
    return table


def copy_table(moves: Sequence[Move]) -> NDArray[np.int32]:
    return np.array([len(moves), 0, *(word for move in moves for word in (*move, *[0] * (RECORD - 3)))], np.int32)
