import numpy as np
import pytest

from encoder_cases import ENCODERS, QUERIES, TEXTS, expected


@pytest.mark.thorough
def test_a_replica_reranks_and_its_refusals_reach_the_client(serve, monkeypatch):
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 2}')
    body = {"query": QUERIES[0], "documents": TEXTS, "raw_scores": True}
    with serve("-m", ENCODERS / "bert-reranker/hf", "--ray", "local", "--replicas", 1) as client:
        assert client.call("/v1/rerank", body).json["error"]["code"] == "context_length_exceeded"
        results = client.call("/v1/rerank", body | {"truncate": True}).json["results"]
    scores = [each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])]
    np.testing.assert_allclose(scores, expected("bert-reranker")["scores"][0], atol=1e-4)
