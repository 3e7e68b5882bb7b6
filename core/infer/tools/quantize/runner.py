"""Runs a model, and variants of it in other formats, on the chunks of a text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from infer.backend import DeviceInfo
from infer.engine.engine import BatchEntry, Engine
from infer.model.loading import fit_chunk, start_engine
from infer.plugins import Plugins
from infer.settings import Settings
from infer.tracing import TracedModel


@dataclass(frozen=True)
class Runner:
    """A device and the settings to load models with. It leaves their files open, so that variants can share them."""

    plugins: Plugins
    device: DeviceInfo
    settings: Settings

    def context(self, model: TracedModel) -> int:
        return self.settings.context or model.config.context

    @contextmanager
    def load(self, model: TracedModel, texts: Sequence[Sequence[int]]) -> Iterator[Engine]:
        """Load a model with a context that just holds each of the texts."""
        settings = self.settings.model_copy(update={"context": max(map(len, texts)), "speculate": "off"})
        with closing(start_engine(self.plugins, model, self.device, fit_chunk(settings, model, self.device))) as engine:
            yield engine


def logits(engine: Engine, ids: Sequence[int]) -> NDArray[np.float32]:
    """The logits after each token: [tokens, vocab]."""
    result = np.empty((len(ids), engine.width), np.float32)
    with engine.sequence() as table:
        while table.length < len(ids):
            start = table.length
            tokens = ids[start : start + engine.token_budget(start)]
            with engine.step([BatchEntry(table, tokens, wanted=len(tokens))]) as rows:
                result[start : start + len(tokens)] = rows
    return result
