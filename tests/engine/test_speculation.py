import itertools

import pytest

import infer
from infer.engine.generation import Generation
from infer.engine.options import greedy
from infer.engine.speculation import NGrams, Speculator
from oracle_cases import MODELS, expected
from random_models import random_ids
from sameness import Script

GREEDY = {"max_tokens": 40, "ignore_eos": True, "temperature": 0}


@pytest.mark.parametrize("case", ["qwen35", "lfm2", "gemma3"])
def test_a_drafter_in_any_mood_leaves_the_reply_as_it_was(case):
    prompt = expected(case)["input_ids"].tolist()
    with infer.load(MODELS / case / "model.gguf", "cpu", preset="exact") as model:
        plain = model.generate(prompt, **GREEDY)
        assert plain.token_ids[:16] == expected(case)["greedy_ids"].tolist()
        for moods in itertools.permutations("RPW-"):
            model._batcher.speculator = Speculator(Script(prompt + plain.token_ids, moods))
            assert model.generate(prompt, **GREEDY) == plain
            assert model.load.accepted_tokens


def test_a_sampled_reply_is_the_one_that_its_seed_gives_without_drafts(model):
    options = GREEDY | {"temperature": 1.3, "top_p": 0.9, "seed": 4, "frequency_penalty": 0.5}
    plain = model.generate([1, 2], **options)
    model._batcher.speculator = Speculator(Script([1, 2, *plain.token_ids], "RRP"))
    assert model.generate([1, 2], **options) == plain


def test_a_draft_stops_at_an_end_token_a_stop_string_and_the_limit(model):
    letters = {"logit_bias": dict.fromkeys(range(97, 123), 100)}
    whole = model.generate("Hi", max_tokens=30, **letters)
    model._batcher.speculator = Speculator(Script(model.tokenizer.encode("Hi", True) + whole.token_ids, "R"))
    for length in range(1, 12):
        assert model.generate("Hi", max_tokens=length, **letters).text == whole.text[:length]
        stop = whole.text[length : length + 3]
        assert model.generate("Hi", stop=stop, **letters).text == whole.text.partition(stop)[0]


def test_drafts_that_keep_missing_become_rare_and_right_ones_grow(model):
    plain = model.generate([1], **GREEDY | {"max_tokens": 300})
    for moods, (least, most) in {"W": (5, 30), "R": (270, 300)}.items():
        model._batcher.speculator = Speculator(Script([1, *plain.token_ids], moods))
        model.generate([1], **GREEDY | {"max_tokens": 300})
        assert least < model.load.draft_tokens < most


@pytest.mark.parametrize(
    ("tokens", "draft"),
    [
        ([1, 2, 3, 4, 5], []),
        ([1, 2, 3, 4, 5, 6, 1, 2, 3], [4, 5]),
        ([7, 8, 1, 2, 3, 4, 4, 4, 4, 0, 1, 2, 3, 5, 7, 8, 1, 2, 3], [4, 4, 4, 4]),
        ([1, 2] * 5, [1, 2, 1, 2, 1]),
    ],
)
def test_ngrams_go_on_from_the_longest_match(tokens, draft):
    assert NGrams().propose([(Generation(tokens, greedy(9), 99), 5)]) == [draft]


@pytest.mark.parametrize(("case", "draft"), [("qwen3", "qwen3"), ("qwen35", "qwen35"), ("qwen35moe", "qwen3")])
def test_a_draft_model_changes_no_reply(case, draft):
    prompts = [random_ids(count, seed=count) for count in (30, 70)]
    with infer.load(MODELS / case / "model.gguf", "cpu") as model:
        plain = model.generate_batch(prompts, **GREEDY)
    with infer.load(MODELS / case / "model.gguf", "cpu", speculate=MODELS / draft / "model.gguf") as model:
        assert model.generate_batch(prompts, **GREEDY) == plain
        load, pool = model.load, model._engine.program.device.pool
    assert load.draft_tokens and (load.accepted_tokens == load.draft_tokens) == (case == draft)
    assert pool.held == 0


@pytest.mark.parametrize(
    ("draft", "phrase"),
    [("gemma3/model.gguf", "another vocabulary"), ("embeddinggemma/hf", "write text"), ("ngrams", "off, ngram or a")],
)
def test_an_unfit_draft_model_is_refused(draft, phrase):
    with pytest.raises(infer.InferError, match=phrase):
        infer.load(MODELS / "qwen3/model.gguf", "reference", speculate=MODELS / draft)
