"""Many requests at once, and the same answer every time."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import infer
from backends import engine_of
from oracle_cases import MODELS, expected, log_softmax
from random_models import random_ids
from sameness import KINDS, check_sameness


@pytest.fixture
def steps(monkeypatch):
    """Records how many tokens each sequence has in each step."""

    def steps(model):
        engine, seen = engine_of(model), []
        start = engine.start
        monkeypatch.setattr(engine, "start", lambda batch: seen.append([len(f.tokens) for f in batch]) or start(batch))
        return seen

    return steps


@pytest.mark.parametrize("case", KINDS)
def test_an_answer_is_the_same_alone_in_a_crowd_preempted_cached_and_drafted(case):
    check_sameness(case, "cpu")


def test_a_batch_shares_its_steps_up_to_the_limit_on_sequences(llama_file, steps):
    with infer.load(llama_file, "cpu", sequences=3) as model:
        seen = steps(model)
        replies = model.generate_batch(
            [[1], [2, 3], "a", [{"role": "user", "content": ""}]], max_tokens=2, ignore_eos=True
        )
        assert seen[:2] == [[1, 2, 2], [1, 1, 1]] and len(seen) == 4
        assert replies[1] == model.generate([2, 3], max_tokens=2, ignore_eos=True)
        assert model.generate_batch([]) == []


@pytest.mark.parametrize("case", ["llama", "qwen35"])
def test_threads_outnumber_the_slots_and_each_gets_its_own_answer(case):
    def call(n):
        return model.generate(random_ids(5 + 9 * n, seed=n), max_tokens=20, ignore_eos=True, temperature=n % 2, seed=n)

    with infer.load(MODELS / case / "model.gguf", "cpu", sequences=5) as model, ThreadPoolExecutor(16) as workers:
        assert list(workers.map(call, range(16))) == list(map(call, range(16)))


def test_one_request_fails_and_its_neighbour_goes_on(model):
    wanted, stream = model.generate("Hi", max_tokens=9, logprobs=0), model.stream("Hi", max_tokens=9, logprobs=0)
    next(stream.deltas)
    with pytest.raises(infer.InferError, match="forbidden"):
        model.generate("Ho", logit_bias=dict.fromkeys(range(model.vocab_size), -np.inf))
    assert stream.finish() == wanted


def test_an_interrupt_inside_a_step_costs_other_requests_nothing(monkeypatch):
    with infer.load(MODELS / "qwen35/model.gguf", "cpu") as model:
        options, program = {"max_tokens": 9, "logprobs": 3, "ignore_eos": True}, engine_of(model).program
        wanted, stream, run = model.generate("Hi", **options), model.stream("Hi", **options), program.run
        next(stream.deltas)

        def interrupted(**tables):
            run(**tables)
            if "body" in tables:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(program, "run", interrupted)
            model.generate("Ho")
        assert stream.finish() == wanted


def test_a_closed_stream_takes_no_more_steps(model, steps):
    stream, seen = model.stream("Hi", ignore_eos=True, logprobs=0), steps(model)
    next(stream.deltas)
    assert (model.load.running, model.load.waiting) == (1, 0)
    stream.close()
    model.generate([1], max_tokens=2, ignore_eos=True)
    assert (seen[1:], list(stream), stream.completion, model.load.running) == ([[1], [1]], [], None, 0)


@pytest.mark.parametrize("case", ["llama", "lfm2"])
def test_scores_are_those_of_transformers(case):
    ids, logprobs = expected(case)["input_ids"].tolist(), log_softmax(expected(case)["logits"])
    with infer.load(MODELS / case / "model.gguf", "cpu", preset="exact", prefill_chunk=7) as model:
        long, one, none, other = model.score(ids[:20], [ids[20:], ids[20:21], [], [5]])
        (found,) = model.logprobs(ids[:3], [ids[3:4]], top=2)
        assert model.score("a", [" b"])[0].shape == (len(model.tokenizer.encode(" b")),)
    np.testing.assert_allclose(long, logprobs[np.arange(19, len(ids) - 1), ids[20:]], atol=1e-3)
    np.testing.assert_allclose([*one, *none, *other], [long[0], logprobs[19, 5]], atol=1e-3)
    assert long.dtype == np.float32
    assert [token for token, _ in found[0].top] == np.argsort(-logprobs[2])[:2].tolist()


def test_a_replys_log_probabilities_are_the_models_own():
    want = expected("llama")
    with infer.load(MODELS / "llama/model.gguf", "cpu", preset="exact") as model:
        reply = model.generate(want["input_ids"], max_tokens=16, logprobs=0, temperature=0.5, top_k=1)
    best = log_softmax(want["greedy_logits"]).max(axis=1)
    np.testing.assert_allclose([each.logprob for each in reply.logprobs], best, atol=1e-3)


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda model: model.generate_batch("Hi"), "must be a list"),
        (lambda model: model.score("Hi", "ho"), "must be a list"),
        (lambda model: model.score([], ["a"]), "empty"),
        (lambda model: model.score([1], [[1], [9999]]), "continuation 2"),
        (lambda model: model.score([1] * 2000, [[1] * 49]), "2049 tokens"),
        (lambda model: model.generate("Hi", tools=[]), "for a chat"),
    ],
)
def test_a_wrong_call_is_explained(model, call, phrase):
    with pytest.raises(infer.InferError, match=phrase):
        call(model)


def test_ctrl_c_waits_for_the_step_and_harms_no_other_request(model, monkeypatch, request):
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))
    options = {"max_tokens": 9, "logprobs": 0, "ignore_eos": True}
    wanted, stream = model.generate("Hi", **options), model.stream("Hi", **options)
    next(stream.deltas)
    take = stream._generation.take_rows
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(stream._generation, "take_rows", lambda rows: signal.raise_signal(signal.SIGINT) or take(rows))
        model.generate("Ho")
    assert stream.finish() == wanted
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
