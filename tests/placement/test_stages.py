"""A model in stages, without the machines."""

from functools import partial

import numpy as np
import pytest

import infer
from infer.backend import DeviceLost
from infer.buffers import OutOfMemory
from infer.errors import UsageError
from oracle_cases import MODELS
from random_models import random_ids
from sameness import check_sameness
from stages import LocalWorkers, in_stages

OPTIONS = {"max_tokens": 40, "ignore_eos": True, "logprobs": 2, "temperature": 0}


@pytest.mark.parametrize(
    ("case", "count"),
    [("llama", 2), ("qwen3moe", 2), ("qwen35", 4), ("gemma4", 2), ("qwen3vl", 2), ("embeddinggemma", 2), ("llama", 1)],
)
def test_stages_change_no_bit(case, count, results, unsplit):
    with in_stages(count, MODELS / case / "model.gguf") as model:
        assert len(model.placement) == count
        assert np.array_equal(results(model, case), unsplit(case, "cpu"))


def test_stages_on_a_gpu_change_no_bit_and_pick_there(vulkan, results, unsplit):
    path = MODELS / "qwen3moe/model.gguf"
    with in_stages(2, path, vulkan, "deterministic", expert_cache=3) as model:
        assert np.array_equal(found := results(model, "qwen3moe"), unsplit("qwen3moe", vulkan, "deterministic"))
        assert model.generate([7], max_tokens=1, temperature=0).token_ids == [model.logits([7]).argmax()]
        assert model.load.expert_hits and found.any()


def test_each_stage_holds_only_its_own_weights_and_state():
    path = MODELS / "qwen35/model.gguf"
    with infer.load(path, "cpu", speculate="off") as whole, in_stages(2, path) as model:  # Stages have no head.
        for size in ("weight_bytes", "cache_bytes"):
            parts = [getattr(each, size) for each in model.placement]
            assert all(parts) and sum(parts) == getattr(whole.placement[0], size)


@pytest.mark.parametrize("case", ["gemma3", "qwen35"])
def test_batching_caching_and_speculation_hold_with_steps_in_flight(case):
    check_sameness(case, "cpu", others=6, load=partial(in_stages, 2))


def test_as_many_steps_are_in_flight_as_there_are_stages():
    path, workers, prompts = (
        MODELS / "qwen35/model.gguf",
        LocalWorkers(3),
        [random_ids(n, seed=n) for n in range(3, 10)],
    )
    with infer.load(path, "cpu") as whole, in_stages(workers, path) as model:
        assert model.generate_batch(prompts, **OPTIONS) == whole.generate_batch(prompts, **OPTIONS)
    assert (workers.most_open_steps, workers.is_closed) == (3, True)


def test_requests_take_turns_in_stages_that_hold_one_at_a_time():
    path, settings = MODELS / "qwen35/model.gguf", {"context": 320, "prefill_chunk": 32}
    prompts = [random_ids(count, seed=count) for count in (20, 270, 3, 130, 250)]
    with in_stages(2, path, **settings) as model:
        wanted = [model.generate(ids, **OPTIONS) for ids in prompts]
        limit = max(each.weight_bytes + each.cache_bytes + each.scratch_bytes for each in model.placement)
    with in_stages(2, path, memory_limit=limit, **settings) as model:
        assert model.generate_batch(prompts, **OPTIONS) == wanted
        assert model.load.preemptions


def test_a_lost_stage_fails_the_request_and_the_health_check(monkeypatch):
    def lose(*_):
        raise DeviceLost("a stage is gone")

    with in_stages(workers := LocalWorkers(2), MODELS / "llama/model.gguf") as model:
        monkeypatch.setattr(workers.stages[0], "step", lose)
        with pytest.raises(DeviceLost, match="a stage is gone"):
            model.generate_batch([[1], [2], [3]])
        assert not model.healthy


@pytest.mark.parametrize(
    ("count", "settings", "error", "message"),
    [
        (3, {}, UsageError, "2 stages at most"),
        (2, {"layer_split": "cpu=1,cpu"}, UsageError, "cannot count layers"),
        (2, {"memory_limit": 1000}, OutOfMemory, "for the embeddings, layer 0 alone"),
    ],
)
def test_stages_that_cannot_load_are_closed(count, settings, error, message):
    with pytest.raises(error, match=message):
        in_stages(workers := LocalWorkers(count), MODELS / "llama/model.gguf", **settings)
    assert workers.is_closed
