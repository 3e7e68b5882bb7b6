"""Cross-encoders on each GPU backend."""

import numpy as np
import pytest

import infer
from encoder_cases import ENCODERS, QUERIES, TEXTS, expected


@pytest.mark.thorough
def test_pairs_get_the_scores_of_sentence_transformers(gpu):
    with infer.load(ENCODERS / "bert-reranker/hf", gpu, preset="exact") as model:
        scores = [model.rerank(query, TEXTS, truncate=True) for query in QUERIES]
    np.testing.assert_allclose(scores, expected("bert-reranker")["scores"], atol=1e-4)
