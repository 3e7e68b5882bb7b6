"""The backends that the model tests run on, and ways to drive a model's engine directly."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

import infer
from infer.engine.engine import BatchEntry, Engine

BACKENDS = ["reference", "cpu"]


def engine_of(model: infer.Model) -> Engine:
    return model._engine


def logits_in_steps(
    model: infer.Model, ids: Sequence[int], first: int, then: int = 1, images: Sequence[object] = ()
) -> NDArray[np.float32]:
    """Every position's logits, from a step of `first` tokens and then steps of `then`."""
    engine, rows = engine_of(model), []
    prompt = model._prompts.with_images(list(ids), images, expands=False)
    with engine.sequence() as table:
        while tokens := prompt.ids[table.length : table.length + (then if rows else first)]:
            with engine.step([BatchEntry(table, tokens, len(tokens), media=prompt.media)]) as logits:
                rows.append(logits.copy())
    return np.concatenate(rows)
