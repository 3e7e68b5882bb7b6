"""The step table: all that changes from one run of a program to the next, as int32 words.

    header      rows, kinds of page table
    records     for each row: token, position, where its sequence's pages start in this table, source row
    pages       for each sequence: [page index, kind]

Rows of one sequence are adjacent and in order. The head's table has records with a source row only: the row of the
body that it continues.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infer.lang import Int
from infer.tensor import PAGE

HEADER, RECORD = 2, 4
ROWS, KINDS = range(HEADER)
TOKEN, POSITION, PAGES, SOURCE = range(RECORD)


@dataclass(frozen=True)
class Span:
    """Consecutive tokens of one sequence."""

    tokens: Sequence[int]
    start: int
    pages: NDArray[np.int32]
    """[page index, kind], up to the page of the last token."""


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

    def page(self, row: Int, kind: int, position: Int) -> Int:
        """The page that holds a position of the row's sequence."""
        return self._words[self._field(row, PAGES) + position // PAGE * self._words[KINDS] + kind]

    def _field(self, row: Int, field: int) -> Int:
        return self._words[row * RECORD + (HEADER + field)]


def body_table(spans: Sequence[Span]) -> NDArray[np.int32]:
    rows = sum(len(span.tokens) for span in spans)
    words = [rows, spans[0].pages.shape[1]]
    pages = HEADER + rows * RECORD
    for span in spans:
        for position, token in enumerate(span.tokens, span.start):
            words += token, position, pages, 0
        pages += span.pages.size
    return np.concatenate([np.array(words, np.int32), *(span.pages.reshape(-1) for span in spans)])


def head_table(sources: Sequence[int]) -> NDArray[np.int32]:
    words = np.zeros(HEADER + len(sources) * RECORD, np.int32)
    words[ROWS] = len(sources)
    words[HEADER + SOURCE :: RECORD] = sources
    return words
