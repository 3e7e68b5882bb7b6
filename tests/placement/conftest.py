import functools
from contextlib import closing

import numpy as np
import pytest

import infer
from backends import logits_in_steps
from devices import usable
from infer.model.loading import draft_of, prepared
from infer.placement.fitting import ModelFitter
from infer.plugins import Plugins
from oracle_cases import MODELS, expected, images_of


@pytest.fixture
def vulkan():
    with usable("vulkan"):
        yield "vulkan"


@pytest.fixture(scope="session")
def chosen():
    """The planner's choice for a case. Nothing is loaded."""
    plugins = Plugins()

    def of(case, backend, **given):
        traced, info, settings = prepared(plugins, MODELS / case / "model.gguf", backend, None, "default", given)
        with closing(ModelFitter(plugins, traced, info, settings, draft_of(plugins, traced, settings))) as fitting:
            return fitting.choose()[1]

    return of


@pytest.fixture(scope="session")
def results():
    """Of a case's prompt in one step, and of four more tokens one by one. Or its embeddings."""

    def of(model, case):
        want = expected(case)
        ids = want["input_ids"].tolist()
        if model.embeds:
            return model.embed([ids, ids[:5]])
        more = want["greedy_ids"][:4].tolist()
        return np.array(logits_in_steps(model, ids + more, first=len(ids), images=images_of(case)))

    return of


@pytest.fixture(scope="session")
def unsplit(results):
    @functools.cache
    def of(case, backend, preset="default"):
        with infer.load(MODELS / case / "model.gguf", backend, preset=preset) as model:
            return results(model, case)

    return of
