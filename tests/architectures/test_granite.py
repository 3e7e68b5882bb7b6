"""The forms and options of Granite's checkpoints that the oracle's cases lack."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import infer
from infer.model.quantize.conversion import as_gguf
from infer.plugins import Plugins
from infer.tracing import trace
from oracle_cases import MODELS, assert_close, edited_folder, expected
from sameness import check_sameness

DENSE = Path(__file__).parents[2] / "examples/infer-granite/tests/fixture"
HYBRID = expected("granitehybrid")
MAMBAS = [f"model.layers.{layer}.mamba." for layer in (0, 2)]


def logits_of(source, ids=HYBRID["input_ids"]):
    with infer.load(source, "reference", preset="exact") as model:
        return model.logits(ids.tolist())


def as_granite_4(folder):
    """The dense Granite 3 of the example, laid out as granite-4.0-micro is."""
    shutil.copytree(DENSE / "hf", folder)
    config = json.loads((folder / "config.json").read_bytes())
    layers = config["num_hidden_layers"]
    config |= {"model_type": "granitemoehybrid", "layer_types": ["attention"] * layers, "num_local_experts": 0}
    config |= {"position_embedding_type": "rope", "shared_intermediate_size": config["intermediate_size"]}
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 7}))
    tensors = load_file(folder / "model.safetensors")
    for layer in (f"model.layers.{n}." for n in range(layers)):
        gate, up, down = (tensors.pop(f"{layer}mlp.{kind}_proj.weight") for kind in ("gate", "up", "down"))
        tensors[f"{layer}shared_mlp.input_linear.weight"] = np.vstack([gate, up])
        tensors[f"{layer}shared_mlp.output_linear.weight"] = down
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_a_dense_model_runs_from_each_of_its_layouts(tmp_path):
    wanted = np.load(DENSE / "expected.npz")
    for source in (DENSE / "hf", DENSE / "model.gguf", as_granite_4(tmp_path / "hf")):
        assert trace(Plugins(), source, None).architecture.name == "granite"
        assert_close(logits_of(source, wanted["ids"]), wanted["logits"])


@pytest.mark.parametrize(
    "keys",
    [
        {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "mamba_d_head": "auto"},
        {"time_step_limit": [0.0, math.inf], "position_embedding_type": None},
        {"time_step_limit": [0.0, {"__float__": "Infinity"}], "drop": ["mamba_expand", "mamba_conv_bias"]},
    ],
)
def test_each_spelling_of_a_config_means_the_same(tmp_path, keys):
    assert_close(logits_of(edited_folder("granitehybrid", tmp_path, **keys)), HYBRID["logits"])


def test_equal_limits_make_the_time_step_a_constant(tmp_path):
    def with_constant_step(tensors):
        for mamba in MAMBAS:
            tensors[f"{mamba}in_proj.weight"][-8:] = 0
            tensors[f"{mamba}dt_bias"] = np.full(8, math.log(math.expm1(0.25)), np.float32)
        return tensors

    limited = edited_folder("granitehybrid", tmp_path / "a", time_step_limit=[0.25, 0.25])
    assert_close(
        logits_of(limited), logits_of(edited_folder("granitehybrid", tmp_path / "b", tensors=with_constant_step))
    )


def test_the_input_projection_may_have_a_bias(tmp_path):
    def with_time_bias_in_projection(tensors):
        for mamba in MAMBAS:
            bias = np.zeros(len(tensors[f"{mamba}in_proj.weight"]), np.float32)
            bias[-8:] = tensors[f"{mamba}dt_bias"]
            tensors[f"{mamba}dt_bias"][:] = 0
            tensors |= {f"{mamba}in_proj.bias": bias, f"{mamba}out_proj.bias": np.zeros(64, np.float32)}
        return tensors

    folder = edited_folder("granitehybrid", tmp_path, tensors=with_time_bias_in_projection, mamba_proj_bias=True)
    assert_close(logits_of(folder), HYBRID["logits"])
    with pytest.raises(infer.InferError, match="mamba_proj_bias"):
        as_gguf(Plugins(), trace(Plugins(), folder, None))


@pytest.mark.parametrize(
    ("keys", "phrase"),
    [
        ({"mamba_n_groups": 3}, "8 Mamba heads cannot share 3 groups"),
        ({"mamba_d_head": 32}, "width of 128 is not 8 heads of 32"),
        ({"mamba_conv_bias": False}, r"conv1d\.bias"),
        ({"mamba_proj_bias": True}, r"lacks the tensor .*in_proj\.bias"),
        ({"position_embedding_type": "alibi"}, "position_embedding_type"),
        ({"layer_types": ["mamba", "attention"]}, "3 layers and 2 layer_types"),
        ({"layer_types": ["mamba", "attention", "conv"]}, "layer_types"),
        ({"time_step_limit": [0.1]}, "time_step_limit"),
        ({"hidden_act": "gelu"}, "hidden_act"),
    ],
)
def test_a_config_that_cannot_be_run_is_refused_by_name(tmp_path, keys, phrase):
    with pytest.raises(infer.InferError, match=phrase):
        trace(Plugins(), edited_folder("granitehybrid", tmp_path, **keys), None)


def test_a_time_step_limit_is_not_lost_on_the_way_to_gguf(tmp_path):
    limited = trace(Plugins(), edited_folder("granitehybrid", tmp_path, time_step_limit=[0.001, 0.1]), None)
    with pytest.raises(infer.InferError, match="cannot state its setting time_step_limit"):
        as_gguf(Plugins(), limited)


@pytest.mark.parametrize(
    ("speculate", "logged_tokens"), [pytest.param("off", 0, marks=pytest.mark.thorough), ("ngram", 7)]
)
def test_a_reply_keeps_its_bits_with_snapshots_and_with_a_draft_log(speculate, logged_tokens):
    def load(*arguments, **settings):
        model = infer.load(*arguments, **settings)
        assert model._engine.program.graph.logged_tokens == logged_tokens
        return model

    check_sameness("granitehybrid", "cpu", others=4, load=load, speculate=speculate)


@pytest.mark.thorough
def test_threads_and_chunks_change_no_bit():
    logits = []
    for threads, chunk in ((1, 48), (3, 7)):
        with infer.load(MODELS / "granitehybrid/model.gguf", "cpu", threads=threads, prefill_chunk=chunk) as model:
            logits.append(model.logits(HYBRID["input_ids"].tolist()))
    np.testing.assert_array_equal(*logits)
