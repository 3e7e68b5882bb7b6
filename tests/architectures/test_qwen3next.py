"""The layouts of Qwen3-Next's checkpoints that the oracle's case lacks, and its multi-token head."""

import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import infer
from infer.conformance.heads import draft_logits, run_step
from infer.plugins import Plugins
from infer.tracing import trace
from oracle_cases import MODELS, assert_close, edited_folder, edited_gguf, expected
from plain_heads import QwenHead, qwen35moe_with_head

CASE = MODELS / "qwen3next"
WANTED = expected("qwen3next")


def logits_of(source):
    with infer.load(source, "reference", preset="exact", speculate="off") as model:
        return model.logits(WANTED["input_ids"].tolist())


def head_logits(source, arrays):
    """The head's logits after each of the first tokens of a case's reply."""
    with infer.load(source, "reference", preset="exact", speculate="mtp") as model, model._engine.sequence() as table:
        run_step(model._engine, table, arrays["input_ids"].tolist())
        return draft_logits(model._engine, model._batcher.speculator.head, table, arrays["greedy_ids"][:3].tolist())


def test_an_older_gguf_file_has_q_k_v_and_z_as_transformers_has_them(tmp_path):
    fused = trace(Plugins(), CASE / "hf", None).checkpoint.tensors["model.layers.0.linear_attn.in_proj_qkvz.weight"]
    older = {"blk.0.ssm_in.weight": replace(fused, name="blk.0.ssm_in.weight")}
    parts = dict.fromkeys(["blk.0.attn_qkv.weight", "blk.0.attn_gate.weight"])
    assert_close(logits_of(edited_gguf(CASE / "model.gguf", tmp_path / "m.gguf", {}, older | parts)), WANTED["logits"])
    with pytest.raises(infer.InferError, match=r"both the tensor blk\.0\.ssm_in\.weight and blk\.0\.attn_qkv"):
        logits_of(edited_gguf(CASE / "model.gguf", tmp_path / "both.gguf", {}, older))


def test_a_layer_without_experts_is_one_whose_shared_expert_does_it_all(tmp_path):
    """With no weights, the shared expert's gate is a half."""
    mlp = "model.layers.0.mlp."

    def only_shared(tensors):
        is_silenced = (f"{mlp}experts.", f"{mlp}shared_expert_gate.")
        return {name: np.zeros_like(x) if name.startswith(is_silenced) else x for name, x in tensors.items()}

    def dense(tensors):
        own = {f"{mlp}{kind}_proj.weight": tensors[f"{mlp}shared_expert.{kind}_proj.weight"] for kind in ("gate", "up")}
        own[f"{mlp}down_proj.weight"] = tensors[f"{mlp}shared_expert.down_proj.weight"].astype(np.float32) / 2
        return {name: x for name, x in tensors.items() if not name.startswith(mlp)} | own

    wanted = logits_of(edited_folder("qwen3next", tmp_path / "shared", tensors=only_shared))
    for keys in ({"mlp_only_layers": [0]}, {"decoder_sparse_step": 2}):
        folder = edited_folder("qwen3next", tmp_path / "dense", tensors=dense, intermediate_size=64, **keys)
        assert_close(logits_of(folder), wanted)


def as_qwen3next(folder):
    """Rewrites a folder of the case `qwen35moe`, which has 2 key heads, as the same model in Qwen3-Next's layout."""

    def by_key_head(*parts):
        return np.concatenate([part.reshape(2, -1, 64) for part in parts], axis=1).reshape(-1, 64)

    config = json.loads((folder / "config.json").read_bytes())["text_config"]
    config["rope_parameters"] = {key: value for key, value in config["rope_parameters"].items() if "mrope" not in key}
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "qwen3_next"}))
    tensors = {name.replace("language_model.", ""): x for name, x in load_file(folder / "model.safetensors").items()}
    for stem in (f"model.layers.{n}.linear_attn.in_proj_" for n in range(3)):
        qkv, z, b, a = (tensors.pop(f"{stem}{part}.weight") for part in ("qkv", "z", "b", "a"))
        tensors[f"{stem}qkvz.weight"] = by_key_head(*np.split(qkv, [32, 64]), z)
        tensors[f"{stem}ba.weight"] = by_key_head(b, a)
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_the_head_gives_the_logits_of_a_plain_forward(tmp_path):
    arrays = expected("qwen35moe")
    folder = qwen35moe_with_head(tmp_path)
    wanted = QwenHead("qwen35moe", folder).logits(len(arrays["input_ids"]), arrays["greedy_ids"][:3])
    assert_close(head_logits(as_qwen3next(folder), arrays), wanted)


def test_the_converters_head_is_that_of_the_folder():
    assert_close(head_logits(CASE / "model.gguf", WANTED), head_logits(CASE / "hf", WANTED))
