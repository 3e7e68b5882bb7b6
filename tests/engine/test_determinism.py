"""A sequence's logits are the same to the bit, however its tokens reach the device."""

import random
from contextlib import ExitStack

import numpy as np
import pytest

import infer
from backends import BACKENDS, engine_of, logits_in_steps
from infer.engine.engine import BatchEntry
from random_models import Shape, random_ids, write_model

IDS = random_ids(600)  # More pages than the cache starts with.
MODELS = {
    "llama": ("deterministic", Shape(heads=6), {"*": "Q5_0", "attn_v": "Q8_0"}),
    "qwen3": ("exact", Shape(heads=3, kv_heads=1, head_dim=12, tied=True), "F16"),
    "gemma3": ("deterministic", Shape(window=70), "Q8_0"),
}


@pytest.fixture(scope="module", params=[(backend, arch) for backend in BACKENDS for arch in MODELS], ids="-".join)
def load(request, tmp_path_factory):
    backend, arch = request.param
    preset, shape, formats = MODELS[arch]
    path = write_model(tmp_path_factory.mktemp("models") / "m.gguf", arch, shape, formats)
    return lambda **settings: infer.load(path, backend, preset=preset, **settings)


@pytest.fixture(scope="module")
def whole(load):
    with load(threads=1, prefill_chunk=len(IDS)) as model:
        logits = model.logits(IDS)
    assert np.isfinite(logits).all()
    return logits


@pytest.mark.parametrize(("threads", "chunk"), [(2, 600), (3, 600), (1, 7), (2, 64), (3, 129)])
def test_threads_and_chunks_change_nothing(load, whole, threads, chunk):
    with load(threads=threads, prefill_chunk=chunk) as model:
        np.testing.assert_array_equal(model.logits(IDS), whole)


def test_decode_equals_prefill(load, whole):
    with load() as model:
        np.testing.assert_array_equal(logits_in_steps(model, IDS, first=50), whole)


def test_what_an_earlier_sequence_left_in_the_pages_changes_nothing(load, whole):
    with load() as model:
        model.logits(random_ids(300, seed=1))
        np.testing.assert_array_equal(model.logits(IDS[:130]), whole[:130])


def test_a_ragged_batch_equals_each_sequence_alone(load, whole):
    sequences = [IDS, *(random_ids(length, seed=length) for length in (3, 90, 150, 200))]
    with load() as model:
        alone = [whole, *map(model.logits, sequences[1:])]

    draw = random.Random(0)
    with load() as model, ExitStack() as stack:
        engine = engine_of(model)
        scopes = [stack.enter_context(ExitStack()) for _ in sequences]
        tables = {index: scope.enter_context(engine.sequence()) for index, scope in enumerate(scopes)}
        while tables:
            feeds, wanted = [], []
            for index in draw.sample(sorted(tables), draw.randint(1, len(tables))):
                start = tables[index].length
                tokens = sequences[index][start : start + draw.choice([1, 1, 2, 17, 50])]
                feeds.append(BatchEntry(tables[index], tokens, draw.choice([0, 1, len(tokens)])))
                wanted.append(alone[index][start + len(tokens) - feeds[-1].wanted : start + len(tokens)])
            with engine.step(feeds) as logits:
                np.testing.assert_array_equal(logits, np.concatenate(wanted))
            for index in [index for index, table in tables.items() if table.length == len(sequences[index])]:
                scopes[index].close()  # Its pages go to those that carry on.
                del tables[index]
