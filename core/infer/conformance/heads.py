"""A tiny model with a tiny multi-token head, run as speculation runs them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from infer.backend import DeviceInfo
from infer.conformance.models import PROMPT, with_random_weights
from infer.engine.draft_head import DraftHead
from infer.engine.engine import BatchEntry, Engine
from infer.engine.pages import PageTable
from infer.model.loading import fit_chunk, start_engine
from infer.model.speculation import start_head
from infer.ops import Floats
from infer.plugins import Plugins
from infer.settings import Settings
from infer.tracing import TracedModel

_DRAFT = 3


def tiny_head(plugins: Plugins, model: TracedModel) -> TracedModel:
    head = model.architecture.multi_token_head
    assert head
    checkpoint = replace(model.checkpoint, metadata={**model.checkpoint.metadata, **head.tiny}, tensors={})
    return with_random_weights(plugins, head.drafting_for(model.architecture, model.graph), checkpoint, seed=1)


def head_results_on(
    plugins: Plugins, model: TracedModel, head: TracedModel, device: DeviceInfo, settings: Settings
) -> Floats:
    """The logits of a draft after a prompt, and of another after a draft of which one token was accepted."""
    tokens: list[int] = np.random.default_rng(1).integers(0, model.config.vocab, PROMPT + 2 * _DRAFT).tolist()
    settings = fit_chunk(settings.model_copy(update={"speculate": "mtp"}), model)
    with closing(start_engine(plugins, model, device, settings, head)) as engine, engine.sequence() as table:
        drafter = start_head(plugins, engine.local, settings, head)
        while table.length < PROMPT:
            run_step(engine, table, tokens[table.length : PROMPT][: engine.token_budget(table.length)])
        first = draft_logits(engine, drafter, table, tokens[PROMPT:][:_DRAFT])
        if engine.pages.log or not engine.pages.recurrent:
            run_step(engine, table, tokens[PROMPT:][: 1 + _DRAFT], drafted=_DRAFT, accepted=1)
        run_step(engine, table, tokens[-1:])
        return np.concatenate([first, draft_logits(engine, drafter, table, tokens[-_DRAFT:])])


def run_step(engine: Engine, table: PageTable, tokens: Sequence[int], drafted: int = 0, accepted: int = 0) -> None:
    """A step that keeps its hidden states. The last tokens may be a draft, of which so many are accepted."""
    with engine.locked():
        _reserve(engine, table, len(tokens))
        engine.start([BatchEntry(table, tokens, 1 + drafted, drafted=drafted, keeps_hidden=True)])()
        engine.pages.commit(table, len(tokens) - drafted + accepted, accepted)


def draft_logits(engine: Engine, head: DraftHead, table: PageTable, tokens: Sequence[int]) -> Floats:
    """The head's logits after each of the tokens, which follow those in the table."""
    rows = []
    hidden = table.hidden[table.length - 1][None]
    with engine.locked():
        _reserve(engine, table, len(tokens))
        for index, token in enumerate(tokens):
            (logits,), hidden = head.run([head.span(table, token, index)], hidden, wants_logits=True)
            rows.append(np.array(logits))
    return np.stack(rows)


def _reserve(engine: Engine, table: PageTable, tokens: int) -> None:
    engine.pages.reserve(table, tokens)
    engine.growth.grow()
