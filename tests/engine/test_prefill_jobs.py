import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import infer
from infer.engine.engine import Engine
from oracle_cases import MODELS
from random_models import random_ids


@pytest.fixture
def batches(monkeypatch):
    """The lengths of the entries of each step. `batches.before` is called ahead of each."""

    class Batches(list):
        before = staticmethod(lambda: None)

    seen, start = Batches(), Engine.start

    def recording(engine, batch):
        seen.before()
        seen.append([len(entry.tokens) for entry in batch])
        return start(engine, batch)

    monkeypatch.setattr(Engine, "start", recording)
    return seen


@pytest.mark.parametrize(
    ("case", "steps"), [("embeddinggemma", [[40], [30, 20, 10]]), ("qwen3-embedding", [[40, 24], [6, 20, 10]])]
)
def test_only_a_causal_text_is_cut_between_steps(batches, case, steps):
    texts = [random_ids(length) for length in (40, 30, 20, 10)]
    with infer.load(MODELS / case / "model.gguf", "cpu", context=64) as model:
        together = model.embed(texts)
        assert batches == steps
        assert np.array_equal(together, [model.embed([text])[0] for text in texts])
        assert model.embed([]).shape == (0, together.shape[1])


def test_embeddings_of_several_callers_wait_in_one_queue_and_share_a_step(batches):
    with infer.load(MODELS / "embeddinggemma/model.gguf", "cpu") as model, ThreadPoolExecutor(3) as callers:
        has_begun = threading.Event()

        def wait_for_the_others():
            has_begun.set()
            while not batches and model.load.waiting < 2:
                threading.Event().wait(0.001)

        batches.before = wait_for_the_others
        first = callers.submit(model.embed, [[5]])
        assert has_begun.wait(60)
        list(callers.map(model.embed, [[[5, 6]], [[7, 8]]]))
        first.result()
    assert batches == [[1], [2, 2]]


@pytest.mark.parametrize("case", ["qwen3", "qwen3-embedding"])
def test_a_cancelled_call_stops_after_the_present_step(batches, case):
    cancel = threading.Event()
    texts = [random_ids(100)] * 300
    with infer.load(MODELS / case / "model.gguf", "cpu", prefill_chunk=16) as model:
        batches.before = cancel.set
        with pytest.raises(infer.InferError, match="cancelled"):
            model.embed(texts, cancel=cancel) if model.embeds else model.score([1], texts, cancel=cancel)
        assert len(batches) == 1 and (model.load.running, model.load.waiting) == (0, 0)
