import numpy as np
import pytest

from encoder_cases import ENCODERS, QUERIES, TEXTS, expected

SCORES = expected("bert-reranker")["scores"][0]
DOCUMENTS = [TEXTS[0], TEXTS[1], TEXTS[3]]


@pytest.fixture
def rerank(run):
    start = "rerank", "-m", ENCODERS / "bert-reranker/hf", "--backend", "reference", "--preset", "exact", QUERIES[0]
    return lambda *arguments, **keywords: run(*start, *arguments, **keywords)


def test_documents_are_listed_from_the_best_down(rerank):
    results = rerank(*TEXTS, "--truncate", "--json").json
    assert [(each["index"], each["document"]) for each in results] == [(n, TEXTS[n]) for n in np.argsort(-SCORES)]
    np.testing.assert_allclose([each["score"] for each in results], sorted(SCORES, reverse=True), atol=1e-4)


def test_lines_of_a_pipe_are_documents(rerank):
    best = int(SCORES[[0, 1, 3]].argmax())
    score, text = rerank("--truncate", "--top-n", 1, stdin="\r\n".join(DOCUMENTS).encode("utf-16")).out.split("\t")
    assert text == DOCUMENTS[best] + "\n" and float(score) == pytest.approx(SCORES[[0, 1, 3]][best], abs=2e-4)


def test_what_cannot_be_ranked_is_named(rerank, run, gguf):
    assert rerank(stdin="\n".join(DOCUMENTS).encode()).failed(1, "line 3 of stdin", "truncate")
    assert rerank(stdin=b"\n").failed(2, "nothing to rerank")
    assert run("rerank", "-m", gguf, "--backend", "reference", "a", "b").failed(1, "Use a reranker")


def test_embed_takes_the_same_flags(run):
    start = "embed", "-m", ENCODERS / "bert/hf", "--backend", "reference", "--preset", "exact", "--json"
    vectors = run(*start, "--truncate", "--prompt-name", "query", *TEXTS).json
    np.testing.assert_allclose(vectors, expected("bert")["query"], atol=1e-5)
