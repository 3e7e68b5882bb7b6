"""Convolution and delta-net state belongs to one sequence, however its tokens are batched."""

import numpy as np
import pytest

import infer
from backends import BACKENDS, engine_of, logits_in_steps
from infer.engine.engine import BatchEntry
from infer.plugins import Plugins
from infer.step import SLOTS
from infer.tracing import trace
from oracle_cases import MODELS, assert_close, edited_gguf, expected
from random_models import random_ids

pytestmark = pytest.mark.parametrize("backend", BACKENDS)
hybrids = pytest.mark.parametrize("case", ["lfm2", "qwen35moe"])


@hybrids
def test_a_slot_starts_from_zeros_and_any_cut_gives_the_same_bits(backend, case):
    ids = expected(case)["input_ids"].tolist()
    with infer.load(MODELS / case / "model.gguf", backend) as model:
        alone = model.logits(ids)
        for size in (1, 2, 7):
            model.logits(random_ids(9))
            assert np.array_equal(logits_in_steps(model, ids, size, size), alone)
        assert engine_of(model).program.cache_counts[SLOTS] == 1


@hybrids
def test_sequences_that_join_one_by_one_keep_their_own_state(backend, case):
    texts = [random_ids(12, seed=seed) for seed in range(4)]
    with infer.load(MODELS / case / "model.gguf", backend) as model:
        alone, engine, rows = [model.logits(text) for text in texts], engine_of(model), [[] for _ in texts]
        tables = [engine.pages.new_table() for _ in texts]
        for time in range(15):
            running = [n for n in range(4) if n <= time and tables[n].length < 12]
            feeds = [BatchEntry(tables[n], texts[n][tables[n].length :][: n + 1], 1) for n in running]
            if feeds:
                with engine.step(feeds) as logits:
                    for n, row in zip(running, logits, strict=True):
                        rows[n].append(row.copy())
    for n in range(4):
        assert np.array_equal(rows[n], alone[n][n :: n + 1])


def test_a_model_may_have_no_attention_at_all(backend, tmp_path):
    file = MODELS / "lfm2/model.gguf"
    later = [name for name in trace(Plugins(), file, None).checkpoint.tensors if name[:5] in ("blk.2", "blk.3")]
    keys = {"lfm2.block_count": 2, "lfm2.attention.head_count_kv": [0, 0]}
    cut, ids = edited_gguf(file, tmp_path / "m.gguf", keys, dict.fromkeys(later)), random_ids(70)
    with infer.load(cut, backend, preset="exact") as model:
        # Two convolutions of three taps reach four tokens back.
        assert_close(logits_in_steps(model, ids, 66)[-1], model.logits(ids[-5:])[-1])
