"""`/v1/rerank`, and the options that it shares with `/v1/embeddings`."""

import numpy as np
import pytest

from encoder_cases import ENCODERS, QUERIES, TEXTS, expected

LOGITS = expected("bert-reranker")["scores"][0]
BODY = {"model": "tiny", "query": QUERIES[0], "documents": TEXTS[:3]}


@pytest.fixture
def reranker(serve):
    return serve(ENCODERS / "bert-reranker/hf", backend="reference")


def test_results_are_probabilities_from_the_best_down(reranker):
    order = np.argsort(-LOGITS).tolist()
    reply = reranker.call("/v1/rerank", BODY | {"documents": TEXTS, "truncation": True}).json
    assert [(each["index"], each["document"]) for each in reply["results"]] == [(n, {"text": TEXTS[n]}) for n in order]
    scores = [each["relevance_score"] for each in reply["results"]]
    np.testing.assert_allclose(scores, 1 / (1 + np.exp(-LOGITS[order])), atol=1e-4)

    lengths = [len(reranker.model.tokenizer.encode(f"{QUERIES[0]} {text}")) + 3 for text in TEXTS]
    assert reply["usage"]["total_tokens"] == sum(min(length, 48) for length in lengths)

    best = {"index": int(LOGITS[:3].argmax()), "relevance_score": pytest.approx(LOGITS[:3].max(), abs=1e-4)}
    objects = [{"body": text, "id": 7} for text in TEXTS[:3]]
    for path, keys in (
        ("/v2/rerank", {}),
        ("/v1/rerank", {"return_documents": False, "documents": objects, "rank_fields": ["body"]}),
    ):
        assert reranker.call(path, BODY | {"top_n": 1, "raw_scores": True} | keys).json["results"] == [best]

    cut = reranker.call("/v2/rerank", BODY | {"documents": ["a b c d"], "max_tokens_per_doc": 2}).json
    assert cut["results"] == reranker.call("/v2/rerank", BODY | {"documents": ["a b"]}).json["results"]


def test_what_is_wrong_is_refused_by_name(reranker):
    for keys, words in [
        ({"documents": TEXTS}, "the query with documents[3] has"),
        ({"documents": []}, "documents"),
        ({"documents": [{"image": "a.png"}]}, "documents[0] has no string 'text'"),
        ({"query": None}, "query"),
        ({"top_n": 0}, "top_n"),
        ({"return_embeddings": True}, "return_embeddings is not supported"),
    ]:
        reply = reranker.call("/v1/rerank", BODY | keys)
        assert reply.status == 400 and words in reply.json["error"]["message"]
    assert "infer rerank" in reranker.call("/v1/embeddings", {"input": "a"}).json["error"]["message"]


def test_embeddings_take_a_prompt_and_truncation(serve):
    server = serve(ENCODERS / "bert/hf", backend="reference")
    assert server.call("/v1/embeddings", {"input": TEXTS}).json["error"]["code"] == "context_length_exceeded"
    for keys in ({"truncate": True}, {"truncate_prompt_tokens": -1}):
        reply = server.call("/v1/embeddings", {"input": TEXTS, "prompt_name": "query"} | keys).json
        np.testing.assert_allclose([each["embedding"] for each in reply["data"]], expected("bert")["query"], atol=1e-5)
    reply = server.call("/v1/embeddings", {"input": TEXTS[0], "truncate_prompt_tokens": 4}).json
    assert reply["usage"]["prompt_tokens"] == 4
    assert server.call("/v1/rerank", BODY).status == 400
