"""Adapters of embedding models and rerankers. Each must do what a copy of the model with the update merged does."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import infer
from adapters import write_adapter
from encoder_cases import ENCODERS, QUERIES, TEXTS, copied, save_tensors, set_keys, tensors_of
from mock_hub import serving

WIDTH = 48
QUERY = "encoder.layer.1.attention.self.query"


def exact(source, **settings):
    return infer.load(source, "reference", preset="exact", **settings)


def merged_and_adapter(case, folder, module):
    rng = np.random.default_rng(0)
    first, second = rng.normal(0, 0.3, (3, WIDTH)), rng.normal(0, 0.3, (WIDTH, 3))
    merged = copied(case, folder / "merged")
    tensors = tensors_of(merged)
    tensors[f"{module}.weight"] += second @ first
    save_tensors(merged, tensors)
    return merged, write_adapter(folder / "adapter", {module: (first, second)})


def add_dense_layer(folder, seed):
    listed = json.loads((folder / "modules.json").read_bytes())
    dense = {"path": "2_Dense", "type": "sentence_transformers.models.Dense"}
    (folder / "modules.json").write_text(json.dumps([*listed, dense]))
    set_keys(folder / "2_Dense/config.json", in_features=WIDTH, out_features=16, bias=False)
    weight = np.random.default_rng(seed).normal(0, 0.1, (16, WIDTH)).astype(np.float32)
    save_file({"linear.weight": weight}, folder / "2_Dense/model.safetensors")


@pytest.fixture
def tuned(tmp_path):
    """A base, the adapter as sentence-transformers saves it, and the embeddings that the two must give."""
    base = copied("bert", tmp_path / "base")
    add_dense_layer(base, seed=1)
    merged, adapter = merged_and_adapter("bert", tmp_path, QUERY)
    add_dense_layer(merged, seed=2)
    set_keys(merged / "config_sentence_transformers.json", default_prompt_name="query")
    set_keys(merged / "sentence_bert_config.json", max_seq_length=20)
    shutil.copytree(merged, adapter, dirs_exist_ok=True)
    for name in ("config.json", "model.safetensors"):
        (adapter / name).unlink()
    with exact(merged) as model:
        return base, adapter, model.embed(TEXTS, truncate=True)


def test_the_adapters_dense_layer_prompt_and_limit_take_the_place_of_the_bases(tuned):
    base, adapter, wanted = tuned
    with exact(base, lora=adapter) as alone, exact(base) as shared:
        for model in (alone, shared.with_adapter(adapter)):
            np.testing.assert_allclose(model.embed(TEXTS, truncate=True), wanted, atol=1e-5)


@pytest.mark.thorough
def test_they_are_downloaded_with_it(tuned, tmp_path, monkeypatch):
    base, adapter, wanted = tuned
    files = {file.relative_to(adapter).as_posix(): file.read_bytes() for file in adapter.rglob("*") if file.is_file()}
    with serving(files, tmp_path, monkeypatch), exact(base, lora="org/adapter") as model:
        np.testing.assert_allclose(model.embed(TEXTS, truncate=True), wanted, atol=1e-5)


def test_another_pooling_or_a_dense_layer_that_the_base_lacks_is_refused(tuned):
    base, adapter, _ = tuned
    with pytest.raises(infer.InferError, match=r"Dense 48 to 16 .* its base has Pooling \(mean\)\. Merge"):
        exact(ENCODERS / "bert/hf", lora=adapter)
    set_keys(adapter / "1_Pooling/config.json", pooling_mode="cls")
    with pytest.raises(infer.InferError, match=r"Pooling \(cls\).* its base has Pooling \(mean\)"):
        exact(base, lora=adapter)
    (adapter / "2_Dense/model.safetensors").unlink()
    with pytest.raises(infer.InferError, match="dense layer 2_Dense has no"):
        exact(base, lora=adapter)


def test_a_cross_encoder_takes_an_adapter_on_its_gguf_file(tmp_path):
    merged, adapter = merged_and_adapter("xlm-roberta-reranker", tmp_path, f"roberta.{QUERY}")
    with exact(merged) as wanted, exact(ENCODERS / "xlm-roberta-reranker/model.gguf", lora=adapter) as model:
        np.testing.assert_allclose(*(each.rerank(QUERIES[0], TEXTS[:2]) for each in (model, wanted)), atol=1e-4)
