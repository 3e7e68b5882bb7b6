import json

import numpy as np
import pytest

from oracle_cases import MODELS, description, expected, log_softmax


def true_logprobs(case):
    ids = expected(case)["input_ids"]
    return log_softmax(expected(case)["logits"])[np.arange(len(ids) - 1), ids[1:]]


@pytest.fixture
def on(run):
    flags = "--backend", "reference", "--preset", "exact"
    return lambda case, *arguments, **keywords: run("-m", MODELS / case / "model.gguf", *flags, *arguments, **keywords)


def test_lines_are_scored_as_transformers_would_and_a_bad_one_is_named(on):
    ids = expected("llama")["input_ids"].tolist()
    lines = [{"id": 7, "prompt": ids[:9], "continuations": [ids[9:]]}, {"prompt": "a"}]
    result = on("llama", "score", stdin="\n".join(map(json.dumps, lines)).encode())
    good, bad = map(json.loads, result.out.splitlines())
    np.testing.assert_allclose(good["logprobs"], [true_logprobs("llama")[8:]], atol=1e-3)
    assert (good["id"], good["totals"]) == (7, pytest.approx([sum(good["logprobs"][0])]))
    assert (result.status, bad["line"]) == (1, 2) and "line 2: " in result.err


def test_arguments_give_a_table_or_json(on):
    totals = on("llama", "score", "The", " tower", " a", "--json").json["totals"]
    rows = on("llama", "score", "The", " tower", " a").out.splitlines()[1:]
    assert [float(row.split()[-1]) for row in rows] == pytest.approx(totals, abs=1e-4)
    assert on("llama", "score", "The").failed(2, "continuations")


@pytest.mark.parametrize("case", ["llama", "qwen3"])
def test_perplexity_is_that_of_transformers_with_or_without_bos(on, case):
    text, wanted = description(case)["prompt"].encode(), true_logprobs(case)
    whole = on(case, "perplexity", "--json", stdin=text).json
    assert (whole["perplexity"], whole["tokens"]) == (pytest.approx(np.exp(-wanted.mean()), rel=1e-3), len(wanted))
    cut = on(case, "perplexity", "--json", "--window", 10, stdin=text).json
    assert cut["tokens"] == whole["tokens"] and cut["perplexity"] != whole["perplexity"]
