"""BERT, RoBERTa and XLM-RoBERTa against sentence-transformers."""

import json

import numpy as np
import pytest

import infer
import mock_hub
from encoder_cases import ENCODERS, QUERIES, TEXTS, copied, expected, save_tensors, set_keys, tensors_of
from infer.cli import main
from oracle_cases import edited_gguf

POOLINGS = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
LIMITS = {"bert": 40, "roberta": 48, "bert-reranker": 48, "xlm-roberta-reranker": 48}


def load(source, backend="reference", **settings):
    return infer.load(source, backend, preset="exact", threads=1, **settings)


def check(model, case):
    want = expected(case)
    if model.embeds:
        np.testing.assert_allclose(model.embed(TEXTS, truncate=True), want["embeddings"], atol=1e-5)
    else:
        scores = [model.rerank(query, TEXTS, truncate=True) for query in QUERIES]
        assert scores[0].dtype == np.float32
        np.testing.assert_allclose(scores, want["scores"], atol=1e-4)


@pytest.mark.parametrize(("backend", "case"), [*(("reference", case) for case in LIMITS), ("cpu", "bert-reranker")])
def test_a_folder_gives_the_results_of_sentence_transformers(backend, case):
    with load(ENCODERS / case / "hf", backend) as model:
        check(model, case)


@pytest.mark.parametrize("case", ["bert", "roberta", "xlm-roberta-reranker"])
def test_so_does_the_converters_gguf_file_once_it_is_told_the_limit(case):
    with load(ENCODERS / case / "model.gguf", context=LIMITS[case]) as model:
        check(model, case)


@pytest.mark.parametrize("case", LIMITS)
def test_so_does_a_folder_without_tokenizer_json(tmp_path, case):
    with load(copied(case, tmp_path, without=("tokenizer.json",))) as model:
        check(model, case)


@pytest.mark.parametrize("case", LIMITS)
def test_so_does_the_file_that_quantize_writes(tmp_path, case):
    assert main(["quantize", str(ENCODERS / case / "hf"), str(tmp_path / "m.gguf"), "--format", "F32", "--no-kl"]) == 0
    with load(tmp_path / "m.gguf") as model:
        check(model, case)


@pytest.mark.thorough
def test_the_vocabulary_is_downloaded_if_there_is_no_tokenizer_json(tmp_path, monkeypatch):
    folder = copied("xlm-roberta-reranker", tmp_path, without=("tokenizer.json",))
    files = {file.name: file.read_bytes() for file in folder.iterdir()}
    with mock_hub.serving(files, tmp_path, monkeypatch), load("org/repo") as model:
        check(model, "xlm-roberta-reranker")


@pytest.mark.parametrize("mode", POOLINGS)
def test_each_pooling(tmp_path, mode):
    folder = copied("bert", tmp_path)
    set_keys(folder / "1_Pooling/config.json", pooling_mode=mode)
    with load(folder) as model:
        np.testing.assert_allclose(model.embed(TEXTS, truncate=True), expected("bert")[mode], atol=1e-5)


@pytest.mark.parametrize("backend", ["reference", pytest.param("cpu", marks=pytest.mark.thorough)])
def test_poolings_are_joined_in_their_own_order_and_may_leave_out_the_prompt(tmp_path, backend):
    folder = copied("bert", tmp_path)
    names = ["lasttoken", "weightedmean_tokens", "mean_tokens", "mean_sqrt_len_tokens", "max_tokens", "cls_token"]
    flags = {f"pooling_mode_{name}": True for name in names}
    set_keys(folder / "1_Pooling/config.json", pooling_mode=None, include_prompt=False, **flags)
    want = expected("bert")
    with load(folder, backend) as model:
        np.testing.assert_allclose(model.embed(TEXTS, truncate=True), want["all"], atol=1e-5)
        np.testing.assert_allclose(model.embed(TEXTS, True, prompt_name="query"), want["all_after_query"], atol=1e-5)


@pytest.mark.parametrize(("name", "function"), [("Tanh", np.tanh), ("ReLU", lambda x: np.maximum(x, 0))])
def test_a_dense_layer_has_its_activation(tmp_path, name, function):
    folder = copied("bert", tmp_path)
    with load(folder) as model:
        pooled = model.probe(TEXTS[0], "pooled")["pooled"].reshape(-1)
    modules = json.loads((folder / "modules.json").read_text())
    modules.append({"type": "sentence_transformers.models.Dense", "path": "2_Dense"})
    (folder / "modules.json").write_text(json.dumps(modules))
    activation = f"torch.nn.modules.activation.{name}"
    set_keys(folder / "2_Dense/config.json", in_features=48, out_features=5, activation_function=activation)
    layer = np.random.default_rng(0).normal(0, 0.2, (5, 49)).astype(np.float32)
    save_tensors(folder / "2_Dense", {"linear.weight": layer[:, 1:], "linear.bias": layer[:, 0]})
    want = function(layer[:, 1:] @ pooled + layer[:, 0])
    with load(folder) as model:
        np.testing.assert_allclose(model.embed(TEXTS[:1])[0], want / np.linalg.norm(want), atol=1e-5)


def test_an_old_checkpoint_with_a_head_from_pretraining_is_pooled_by_the_mean(tmp_path):
    folder = copied("bert", tmp_path, without=("modules.json",))
    tensors = {"cls.predictions.bias": np.zeros(3, np.float32)}
    for name, values in tensors_of(folder).items():
        tensors["bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")] = values
    save_tensors(folder, tensors)
    with load(folder) as model:
        check(model, "bert")


def test_two_labels_give_the_log_odds_of_the_second(tmp_path):
    folder = copied("bert-reranker", tmp_path)
    tensors = tensors_of(folder)
    for name in ("classifier.weight", "classifier.bias"):
        tensors[name] = np.concatenate([tensors[name], 3 * tensors[name]])
    save_tensors(folder, tensors)
    set_keys(folder / "config.json", id2label=None)
    with load(folder) as model:
        want = 2 * expected("bert-reranker")["scores"][0, :2]
        np.testing.assert_allclose(model.rerank(QUERIES[0], TEXTS[:2]), want, atol=1e-4)


def test_a_context_ends_with_the_table_of_positions(caplog):
    with load(ENCODERS / "roberta/hf", context=65) as model:
        assert model.context == 64 and "no later positions" in caplog.text
        assert model.embed([[5] * 64]).shape == (1, 48)
        with pytest.raises(infer.InferError, match="65 tokens"):
            model.embed([[5] * 65])


def test_a_pair_gives_the_same_bits_alone_and_among_others():
    documents = [*TEXTS, *(TEXTS[-1][:length] for length in range(0, 90, 7))]
    with load(ENCODERS / "bert-reranker/hf", "cpu") as model:
        alone = [model.rerank(QUERIES[0], [document], truncate=True)[0] for document in documents]
        assert model.rerank(QUERIES[0], documents, truncate=True).tolist() == alone


@pytest.mark.parametrize(
    ("keys", "phrase"),
    [
        ({"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"is_decoder": True}, "is_decoder"),
        ({"num_attention_heads": 5}, "5 equal heads"),
        ({"id2label": dict(enumerate("abc"))}, "one label or two"),
        ({"auto_map": {"AutoModel": "jinaai/jina-bert--modeling.JinaBertModel"}}, "remote code"),
        ({"model_type": "roberta", "pad_token_id": "1"}, "pad_token_id"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, keys, phrase):
    folder = copied("bert-reranker", tmp_path)
    set_keys(folder / "config.json", **keys)
    with pytest.raises(infer.InferError, match=phrase):
        load(folder)


@pytest.mark.parametrize("name", ["cls", "cls.output"])
def test_a_gguf_file_that_has_lost_its_pooler_is_refused(tmp_path, name):
    file = ENCODERS / "xlm-roberta-reranker/model.gguf"
    with pytest.raises(infer.InferError, match="pooler"):
        load(edited_gguf(file, tmp_path / "m.gguf", {}, {f"{name}.weight": None, f"{name}.bias": None}))
