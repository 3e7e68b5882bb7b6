import json

import pytest
from gguf import GGUFReader

from infer.runtime.program import Program


@pytest.fixture
def inspect(run, monkeypatch):
    monkeypatch.setattr(Program, "__init__", lambda *_: pytest.fail("weights were loaded"))
    return lambda *arguments: run("inspect", *arguments)


def test_counts_agree_with_the_gguf_package(inspect, llama):
    file = llama.with_name("llama-kquants") / "model.gguf"
    facts, tensors = inspect(file, "--json").json, GGUFReader(file).tensors
    assert facts["arch"] == "llama" and facts["parameters"] == sum(tensor.n_elements for tensor in tensors)
    for name in {tensor.tensor_type.name for tensor in tensors} | set(facts["formats"]):
        sizes = [tensor.n_bytes for tensor in tensors if tensor.tensor_type.name == name]
        assert facts["formats"][name] == {"tensors": len(sizes), "bytes": sum(sizes)}


@pytest.mark.parametrize(("kv_dtype", "size"), [("f16", 2), ("f32", 4)])
def test_the_kv_cache_follows_the_settings(inspect, llama, kv_dtype, size):
    config = json.loads((llama / "hf" / "config.json").read_bytes())
    per_token = 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"] * size
    memory = inspect(llama / "hf", "--context", 4096, "--kv-dtype", kv_dtype, "--json").json["memory"]
    assert [(row["context"], row["kv_bytes"]) for row in memory] == [(n, n * per_token) for n in (512, 2048, 4096)]


def test_the_total_is_the_least_limit_that_loads(ask, gguf):
    total = ask("inspect", "--context", 64, "--json").json["memory"][0]["total_bytes"]
    flags = ["Hi", "--context", 64, "--prefill-chunk", 64, "--max-tokens", 1, "--memory-limit"]
    assert (ask(*flags, total).status, ask(*flags, total - 1).status) == (0, 1)


def test_the_table_marks_what_does_not_fit(inspect, gguf):
    assert "more than" not in inspect(gguf).out
    assert "more than 1.0 KiB" in inspect(gguf, "--memory-limit", "1KiB").out


def test_the_placement_is_shown_or_why_there_is_none(inspect, gguf):
    cut = inspect(gguf, "--backend", "cpu", "--layer-split", "cpu=1,cpu", "--json").json["placement"]["devices"]
    assert ["layer 0" in cut[0]["holds"], "layer 1, the head" in cut[1]["holds"]] == [True, True]
    assert "layers 0–1, the head" in inspect(gguf).out
    assert "It does not fit: the model needs" in inspect(gguf, "--memory-limit", "1KiB").out


def test_two_models_are_refused(inspect):
    assert inspect("a.gguf", "-m", "b.gguf").failed(2, "two models")
