import json

import numpy as np
import pytest

import infer
from backends import BACKENDS
from infer.cli import main
from infer.plugins import Plugins
from infer.tracing import trace
from oracle_cases import MODELS, edited_folder, edited_gguf, expected
from random_models import random_ids

CASE = "embeddinggemma"
FILE = MODELS / CASE / "model.gguf"


def test_the_first_token_sees_the_last(tmp_path):
    # Without its dense layers the model gives the mean of its tokens' states, which transformers has computed.
    want, plain = expected(CASE), edited_folder(CASE, tmp_path)
    modules = json.loads((plain / "modules.json").read_text())
    (plain / "modules.json").write_text(json.dumps([module for module in modules if "Dense" not in module["type"]]))
    with infer.load(plain, "reference", preset="exact") as model:
        (vector,) = model.embed([want["input_ids"]])
    mean = want["token_embeddings"].mean(axis=0)
    np.testing.assert_allclose(vector, mean / np.linalg.norm(mean), atol=1e-4)
    assert main(["quantize", str(plain), str(tmp_path / "plain.gguf"), "--format", "F32"]) == 0
    with infer.load(tmp_path / "plain.gguf", "reference", preset="exact") as model:
        np.testing.assert_allclose(model.embed([want["input_ids"]])[0], vector, atol=1e-4)


def test_a_model_that_has_lost_its_dense_layers_is_refused(tmp_path):
    folder = edited_folder(CASE, tmp_path / "hf")
    (folder / "modules.json").unlink()
    for source in (folder, edited_gguf(FILE, tmp_path / "m.gguf", {}, {"dense_3.weight": None})):
        with pytest.raises(infer.InferError, match="dense_2 and dense_3"):
            infer.load(source, "reference")


@pytest.mark.parametrize("kind", ["custom_st.Transformer", "pylate.models.Dense.Dense"])
def test_a_stage_in_remote_code_is_not_taken_for_the_one_of_its_name(tmp_path, kind):
    (edited_folder("qwen3", tmp_path) / "modules.json").write_text(json.dumps([{"type": kind, "path": ""}]))
    with pytest.raises(infer.InferError, match=f"remote code .{kind}"):
        infer.load(tmp_path, "reference")


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_text_is_never_cut_and_never_sees_its_neighbours(backend):
    texts = [random_ids(count, seed=count) for count in (300, 1, 70, *range(2, 40), 300)]
    with infer.load(FILE, backend, prefill_chunk=8, context=512) as model:
        together = model.embed(texts)
        assert np.array_equal(together, np.concatenate([model.embed([text]) for text in texts]))
    np.testing.assert_allclose(np.linalg.norm(together, axis=1), 1, atol=1e-6)


@pytest.mark.parametrize("chunk", [5, 256])
def test_last_token_pooling_gives_the_state_that_the_head_would_take(tmp_path, chunk):
    # The head is the table, so the state follows from transformers' logits.
    want, file = expected("qwen3"), MODELS / "qwen3/model.gguf"
    table = trace(Plugins(), file, None).checkpoint.tensors["token_embd.weight"]
    states = np.linalg.lstsq(table.decode(), want["logits"][[-1, 2]].T)[0].T
    pooled = edited_gguf(file, tmp_path / "m.gguf", {"qwen3.pooling_type": 3})
    with infer.load(pooled, "cpu", preset="exact", prefill_chunk=chunk) as model:
        vectors = model.embed([want["input_ids"], want["input_ids"][:3]])
    np.testing.assert_allclose(vectors, states / np.linalg.norm(states, axis=1, keepdims=True), atol=1e-4)


@pytest.mark.parametrize(
    ("file", "change", "phrase"),
    [
        ("1_Pooling/config.json", {"pooling_mode_median_tokens": True}, "median"),
        ("1_Pooling/config.json", {"pooling_mode": "cls"}, "cls"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.modules.activation.Mish"}, "Mish"),
        ("2_Dense/config.json", {"bias": True}, "2_Dense.linear.bias"),
        ("3_Dense/config.json", {"in_features": 64}, "dense layer 3"),
    ],
)
def test_a_stage_that_is_not_understood_is_refused_by_name(tmp_path, file, change, phrase):
    folder = edited_folder(CASE, tmp_path)
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | change))
    with pytest.raises(infer.InferError, match=phrase):
        infer.load(folder, "reference")


@pytest.mark.parametrize("modules", [{}, [3], [{"type": "Dense", "path": "../x"}], [{"type": "LSTM", "path": "x"}]])
def test_a_list_of_modules_is_not_trusted(tmp_path, modules):
    (edited_folder(CASE, tmp_path) / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(infer.InferError, match="modules"):
        infer.load(tmp_path, "reference")


def test_wrong_arguments_are_explained():
    with infer.load(FILE, "reference", context=8) as model:
        assert model.embed([]).shape == (0, 64)
        for texts, phrase in [("a", "list"), ([1, 2], "flat list"), ([[1], []], "text 2"), ([[1] * 9], "text 1 has 9")]:
            with pytest.raises(infer.InferError, match=phrase):
                model.embed(texts)
        with pytest.raises(infer.InferError, match="embed"):
            model.logits([1])
