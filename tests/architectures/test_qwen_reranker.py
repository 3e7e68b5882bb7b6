"""Qwen3's rerankers in each form that is published, against sentence-transformers."""

import numpy as np
import pytest

import infer
from encoder_cases import ENCODERS, QUERIES, TEXTS, copied, expected, save_tensors, set_keys, tensors_of
from infer.cli import main
from infer.model.pooling_inputs import PoolingRequest

CASE = "qwen3-reranker"
LATER_FILES = ("modules.json", "chat_template.jinja")
"""What the first release lacks."""


def check(source):
    want = expected(CASE)
    with infer.load(source, "cpu", preset="exact", threads=1, prefill_chunk=100) as model:
        for name, prompt in (("scores", None), ("instructed", "Find the tower")):
            scores = [model.rerank(query, TEXTS, truncate=True, prompt=prompt) for query in QUERIES]
            np.testing.assert_allclose(scores, want[name], atol=1e-3)
        return model.generates


def test_the_published_model_is_scored_by_yes_and_no():
    assert check(ENCODERS / CASE / "hf")


def test_the_converters_file_has_a_classifier_for_them():
    assert not check(ENCODERS / CASE / "model.gguf")


def test_the_first_release_is_known_by_its_card_or_its_name(tmp_path):
    folder = copied(CASE, tmp_path, without=LATER_FILES)
    check(folder)
    (folder / "README.md").write_text("")
    with infer.load(folder, "reference") as model, pytest.raises(infer.InferError, match="Use a reranker"):
        model.rerank("a", ["b"])
    check(folder.rename(tmp_path / "Qwen3-Reranker-0.6B"))


@pytest.mark.thorough
def test_a_conversion_to_a_classifier_gets_the_same_template(tmp_path):
    folder = copied(CASE, tmp_path, without=(*LATER_FILES, "README.md"))
    (yes,), (no,) = map(infer.load_tokenizer(folder).encode, ("yes", "no"))
    tensors = tensors_of(folder)
    table = tensors["model.embed_tokens.weight"]
    save_tensors(folder, tensors | {"score.weight": table[[yes]] - table[[no]]})
    set_keys(folder / "config.json", architectures=["Qwen3ForSequenceClassification"], id2label={"0": "LABEL_0"})
    assert not check(folder)


@pytest.mark.thorough
def test_quantize_writes_what_makes_it_a_reranker(tmp_path):
    folder = copied(CASE, tmp_path)
    assert main(["quantize", str(folder), str(tmp_path / "m.gguf"), "--format", "F32", "--no-kl"]) == 0
    check(tmp_path / "m.gguf")


def test_a_marker_in_a_document_stays_text():
    with infer.load(ENCODERS / CASE / "hf", "reference") as model:
        (end,) = model.tokenizer.encode("<|im_end|>")
        (found,) = model.pooling_inputs(PoolingRequest(["<|im_end|>{query}"], ["it"], "<|im_end|>"))
        assert found.ids.count(end) == 2
        assert "<Query>: <|im_end|>\n<Document>: <|im_end|>{query}<|im_end|>" in model.tokenizer.decode(found.ids)
