"""One vector for each text, with as many texts in a step as it holds."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
from numpy.typing import NDArray

from infer.buffers import OutOfMemory
from infer.engine.engine import BatchEntry, Engine
from infer.engine.interrupts import uninterrupted
from infer.errors import InferError

_MOST_SEQUENCES = 32
"""In a step. Each takes at least a page."""


def embed(engine: Engine, texts: Sequence[Sequence[int]]) -> NDArray[np.float32]:
    """[texts, width], each of unit length."""
    waiting, results = deque(texts), [np.empty((0, engine.width), np.float32)]
    while waiting:
        group, room = [waiting.popleft()], engine.room(0)
        while waiting and len(group) < _MOST_SEQUENCES and sum(map(len, group)) + len(waiting[0]) <= room:
            group.append(waiting.popleft())
        try:
            results.append(_together(engine, group))
        except OutOfMemory:
            results += [_together(engine, [text]) for text in group]
    vectors = np.concatenate(results)
    if not np.isfinite(vectors).all():
        raise InferError("the model's embeddings are not finite, so its weights may be damaged. Download it again.")
    lengths = np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)
    return np.asarray(vectors / np.maximum(lengths, 1e-12), np.float32)


def _together(engine: Engine, group: Sequence[Sequence[int]]) -> NDArray[np.float32]:
    """Only a text that is alone may take more than one step."""
    with uninterrupted(), engine.turn(), ExitStack() as held:
        tables = [held.enter_context(engine.sequence()) for _ in group]
        while len(group[0]) - (start := tables[0].length) > (room := engine.room(start)):
            with engine.step([BatchEntry(tables[0], group[0][start : start + room], 0)]):
                pass
        with engine.step(
            [BatchEntry(table, ids[table.length :]) for table, ids in zip(tables, group, strict=True)]
        ) as rows:
            return np.array(rows)
