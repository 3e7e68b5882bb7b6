"""Runs one sequence through a loaded program a node at a time, so that a visitor sees between them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from infer.engine.engine import BatchEntry, Engine
from infer.engine.pages import PageTable
from infer.model.prompts import Prompt
from infer.runtime.program import Breakpoint
from infer.step import StepTable

Positions = NDArray[np.intp]
Visitor = Callable[[Breakpoint, Positions], None]
"""It is given each node with the positions of its rows, and must run it."""


def walk(engine: Engine, prompt: Prompt, visit: Visitor, *, decode: int = 0, first_wanted: int = 0) -> None:
    """The last `decode` tokens go one by one. The head runs from `first_wanted` on, or once if it pools."""
    ids = prompt.ids
    together = len(ids) if engine.takes_whole_sequences else len(ids) - decode
    if engine.has_pooling:
        first_wanted = len(ids) - 1
    with engine.locked(), engine.sequence() as table:
        table.is_long = engine.is_long(len(ids))
        while table.length < len(ids):
            start = table.length
            end = max(min(start + engine.token_budget(start), together), start + 1)
            end = prompt.media.step_end(start, end) if prompt.media else end
            entry = BatchEntry(table, ids[start:end], max(end - max(start, first_wanted), 0), media=prompt.media)
            watched_step(engine, entry, visit)


def watched_step(engine: Engine, entry: BatchEntry, visit: Visitor) -> None:
    start = entry.table.length

    def watch(stop: Breakpoint) -> None:
        table = StepTable(stop.table)
        rows = np.arange(stop.rows)
        visit(stop, np.asarray(start + (table.source(rows) if stop.in_head else rows), np.intp))

    with engine.locked(), engine.local.with_breakpoints(watch), engine.step([entry]):
        pass


def fill(engine: Engine, table: PageTable, ids: list[int]) -> None:
    """Runs tokens with no visitor."""
    while ids:
        budget = engine.token_budget(table.length)
        with engine.step([BatchEntry(table, ids[:budget])]):
            ids = ids[budget:]
