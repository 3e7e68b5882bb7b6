"""What a decode step costs a GPU besides its arithmetic: launches, bytes, and waits for the host."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest

import infer
from backends import engine_of, logits_in_steps
from benchmarks.launches import Step
from devices import GPU_BACKENDS, usually_on
from infer.buffers import BufferPool, OutOfMemory
from infer.engine import multi_step as multi_step
from infer.runtime.program import Program
from oracle_cases import MODELS


@pytest.mark.parametrize(
    ("shape", "launches"),
    [
        ("qwen3-0.6b", {"dense": 6}),
        ("llama3.1-8b", {"dense": 6}),
        ("gemma3-1b", {"dense": 6}),
        ("lfm2-1.2b", {"dense": 6}),
        ("qwen3.5-0.8b", {"dense": 6, "delta net": 6}),
        ("qwen3-30b-a3b", {"experts": 8}),
        ("qwen3.5-35b-a3b", {"experts": 8, "delta net and experts": 8}),
        ("gemma4-e4b", {"dense": 8}),
        ("gemma4-26b-a4b", {"experts": 8}),
        ("gemma4-31b", {"dense": 7}),
    ],
)
def test_published_shapes_decode_in_few_launches_and_move_little_but_weights(shape, launches):
    step = Step.of(shape)
    assert step.launches == launches
    assert 1 <= step.traffic <= 1.1


USUAL = [("vulkan", "qwen35moe"), ("cuda", "qwen35moe"), ("cuda", "gemma2")]


@pytest.mark.parametrize(
    ("gpu", "case"),
    [
        pytest.param(*each, marks=() if each in USUAL else pytest.mark.thorough)
        for each in product(GPU_BACKENDS, ["qwen35moe", "gemma2", "gemma4", "gemma4-moe"])
    ],
    indirect=["gpu"],
)
def test_merged_launches_give_the_bits_of_separate_ones(gpu, case):
    with infer.load(MODELS / case / "model.gguf", gpu, prefill_chunk=1) as model:
        program = engine_of(model).program
        assert program.lowered.body.merged and program.lowered.head.merged
        merged = logits_in_steps(model, [5, 9, 2], first=1)
        with program.with_breakpoints(lambda stop: stop.run()):
            assert np.array_equal(logits_in_steps(model, [5, 9, 2], first=1), merged)


@pytest.fixture
def replies(monkeypatch):
    """Runs a function in single steps, then with multi-step decode. Gives its result, and each decode's length."""
    lengths, start = [], Program.start_multi_step
    monkeypatch.setattr(Program, "start_multi_step", lambda *given: lengths.append(given[3]) or start(*given))

    def both(function):
        lengths.clear()
        monkeypatch.setattr(multi_step, "SECONDS", 0)
        expected = function()
        assert not lengths
        monkeypatch.setattr(multi_step, "SECONDS", 1e9)
        assert function() == expected
        return expected, list(lengths)

    return both


SAMPLING = [
    {"temperature": 0, "logit_bias": {7: 3.0}},
    {"temperature": 1.5, "top_k": 64, "seed": 1},
    {"temperature": 3.0, "top_k": 40, "top_p": 0.6, "seed": 2},
    {"temperature": 1.0, "top_k": 9, "min_p": 0.5, "seed": 3},
    {"temperature": 1e-300, "top_k": 2, "top_p": 0, "seed": 4},
    {"temperature": 2.0, "top_p": 0.9, "seed": 5},
    {"temperature": 0, "presence_penalty": 0.1, "frequency_penalty": 0.2, "repetition_penalty": 1.05},
    {"temperature": 0.3, "frequency_penalty": -0.2, "logit_bias": {7: 3.0}, "seed": 6},
]


@usually_on("vulkan", "webgpu")
def test_queued_steps_choose_the_tokens_that_single_steps_would(gpu, replies):
    with infer.load(MODELS / "llama/model.gguf", gpu, prefill_chunk=64, prefix_cache=0) as model:
        for options in SAMPLING if gpu == "vulkan" else SAMPLING[-1:]:
            _, lengths = replies(lambda o=options: model.generate([5], max_tokens=20, ignore_eos=True, **o).token_ids)
            assert lengths == [19]


def test_replies_that_need_the_host_at_every_token_take_single_steps(vulkan, replies):
    with infer.load(MODELS / "llama/model.gguf", vulkan, prefill_chunk=64, prefix_cache=0) as model:
        for options in ({"logprobs": 1}, {"regex": "[ab]{9}"}):
            assert replies(lambda o=options: model.generate([5], max_tokens=5, **o).token_ids)[1] == []


def test_the_last_token_of_a_prompt_is_in_no_multi_step_decode(vulkan, replies):
    with infer.load(MODELS / "llama/model.gguf", vulkan, prefill_chunk=64, prefix_cache=0) as model:
        steps, engine = [], engine_of(model)
        engine.token_budget = lambda depth: steps.append(depth) or (1 if len(steps) <= 2 else 64)
        _, lengths = replies(
            lambda: steps.clear() or model.generate([5, 6, 7], max_tokens=9, ignore_eos=True).token_ids
        )
    assert lengths == [8]


def test_a_device_with_no_memory_for_multi_step_decode_takes_single_steps(vulkan, replies, monkeypatch):
    def full(pool, nbytes, label, acquire=BufferPool.acquire):
        if label == "the multi-step log":
            raise OutOfMemory(label)
        return acquire(pool, nbytes, label)

    monkeypatch.setattr(BufferPool, "acquire", full)
    with infer.load(MODELS / "llama/model.gguf", vulkan, prefill_chunk=64, prefix_cache=0) as model:
        tokens, lengths = replies(lambda: model.generate([5], max_tokens=9, ignore_eos=True).token_ids)
    assert (len(tokens), lengths) == (9, [])


@pytest.mark.parametrize("case", ["qwen35", "gemma3"])
def test_queued_steps_that_go_past_the_end_leave_no_trace(vulkan, replies, case):
    def conversation():
        first = model.generate([5, 6], max_tokens=70, ignore_eos=True, temperature=2.0, top_k=20, seed=1)
        cut = model.generate([5, 6], stop=first.text[6:9], ignore_eos=True, temperature=2.0, top_k=20, seed=1)
        with ThreadPoolExecutor(3) as pool:
            prompts = [[5, 6, *cut.token_ids, n] for n in range(3)]
            later = pool.map(lambda ids: model.generate(ids, max_tokens=9 + 4 * ids[-1], ignore_eos=True), prompts)
            return [each.token_ids for each in (first, cut, *later)]

    with infer.load(MODELS / case / "model.gguf", vulkan, preset="deterministic", prefill_chunk=64) as model:
        _, lengths = replies(conversation)
    assert 32 in lengths
