"""What a checkpoint has besides its model's weights: refused by name if it would change the result, and else passed."""

import json
import math

import numpy as np
import pytest

import infer
from oracle_cases import MODELS, assert_close, edited_folder, edited_gguf, expected

POSITIONS = np.arange(8, dtype=np.int64)[None]


def logits_of(source, case):
    with infer.load(source, "reference", preset="exact") as model:
        return model.logits(expected(case)["input_ids"])


def adding(more):
    return lambda tensors: tensors | more


def refusal(source):
    with pytest.raises(infer.InferError) as caught:
        infer.load(source, "reference")
    return str(caught.value).replace(str(source), "MODEL")


@pytest.mark.parametrize(
    "file", ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors"]
)
def test_an_adapter_beside_weights_that_may_include_it_is_refused(tmp_path, file):
    folder = edited_folder("llama", tmp_path)
    (folder / file).write_text("{}")
    assert f"has an adapter ({file})" in refusal(folder)


def test_an_adapter_does_not_stand_in_the_way_of_its_tokenizer(tmp_path):
    (edited_folder("llama", tmp_path) / "adapter_config.json").write_text("{}")
    assert infer.load_tokenizer(tmp_path).encode("Hi") == infer.load_tokenizer(MODELS / "llama/hf").encode("Hi")


def test_an_adapter_among_the_weights_is_refused(tmp_path):
    half = {"model.layers.0.self_attn.o_proj.lora_A.default.weight": np.ones((2, 64), np.float32)}
    assert "unmerged LoRA" in refusal(edited_folder("llama", tmp_path, tensors=adding(half)))


@pytest.mark.parametrize("keys", [{"general.type": "adapter"}, {"adapter.type": "lora"}], ids=str)
def test_a_gguf_adapter_is_not_taken_for_its_base(tmp_path, keys):
    assert "adapter" in refusal(edited_gguf(MODELS / "llama/model.gguf", tmp_path / "m.gguf", keys))


@pytest.mark.parametrize("case", ["llama", "qwen2", "qwen3moe", "qwen35", "qwen3vl", "gemma4", "lfm2moe"])
def test_every_family_refuses_remote_code(tmp_path, case):
    folder = edited_folder(case, tmp_path, auto_map={"AutoModel": "modeling_both_ways.Encoder"})
    assert "remote code (auto_map: 'modeling_both_ways.Encoder')" in refusal(folder)


def test_the_familys_own_module_is_remote_code_only_if_the_folder_has_it(tmp_path):
    folder = edited_folder("lfm2", tmp_path, auto_map={"AutoModelForCausalLM": "modeling_lfm2.Lfm2ForCausalLM"})
    assert_close(logits_of(folder, "lfm2"), expected("lfm2")["logits"])
    (folder / "modeling_lfm2.py").write_text("class Lfm2ForCausalLM: ...")
    assert "remote code" in refusal(folder)


@pytest.mark.parametrize(
    ("keys", "phrase"),
    [
        ({"model_file": "own.py"}, "remote code (model_file"),
        ({"transformers_weights": "tuned.safetensors"}, "tuned.safetensors"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantised as gptq"),
        ({"compression_config": {"quant_method": "compressed-tensors"}}, "quantised as compressed-tensors"),
        ({"use_bidirectional_attention": True}, "sets use_bidirectional_attention"),
        ({"rope_traditional": True}, "sets rope_traditional"),
    ],
    ids=str,
)
def test_a_key_that_changes_the_model_is_refused_by_name(tmp_path, keys, phrase):
    assert phrase in refusal(edited_folder("qwen3", tmp_path, **keys))


def test_a_link_to_no_file_is_not_a_model_without_those_settings(tmp_path):
    file = edited_folder("qwen3", tmp_path) / "generation_config.json"
    file.unlink()
    file.symlink_to(tmp_path / "gone")
    assert "generation_config.json is missing" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("case", "name"),
    [("qwen3", "language_model.model.norm.weight"), ("gemma4-moe", "model.language_model.layers.0.experts.up_proj")],
)
def test_two_tensors_for_one_place_are_refused(tmp_path, case, name):
    assert "it has both" in refusal(edited_folder(case, tmp_path, tensors=adding({name: np.ones(64, np.float32)})))


@pytest.mark.parametrize(
    "more",
    [
        {"model.vision_embedder.pos_embedding": np.ones(4, np.float32)},
        {"model.vision_tower.embeddings.position_ids": POSITIONS},
    ],
    ids=["embedder", "integers"],
)
def test_towers_are_passed_over_whatever_their_types(tmp_path, more):
    folder = edited_folder("gemma4", tmp_path, tensors=adding(more))
    assert_close(logits_of(folder, "gemma4"), expected("gemma4")["logits"])


def test_an_unknown_architecture_is_named_before_the_types_of_its_tensors(tmp_path):
    folder = edited_folder("qwen3", tmp_path, model_type="t5", tensors=adding({"position_ids": POSITIONS}))
    assert "the architecture 't5'" in refusal(folder)


@pytest.mark.parametrize("name", ["model.norm.weight", "model.layers.0.mlp.up_proj.weight"])
def test_a_weight_of_a_type_that_nothing_reads_is_refused(tmp_path, name):
    folder = edited_folder("qwen3", tmp_path, tensors=lambda tensors: tensors | {name: tensors[name].astype(np.int8)})
    assert f"{name} as I8" in refusal(folder)


def test_yarns_attn_factor_is_passed_over_and_its_attention_factor_is_not(tmp_path):
    case = "bonsai-qwen3-q1"
    yarn = json.loads((MODELS / case / "hf/config.json").read_bytes())["rope_scaling"]
    factor = 1 / (1 + 0.1 * math.log(yarn["factor"]))
    file = edited_gguf(
        MODELS / case / "model.gguf", tmp_path / "m.gguf", {"qwen3.rope.scaling.yarn_attn_factor": factor}
    )
    for source in (file, edited_folder(case, tmp_path / "a", rope_scaling=yarn | {"attn_factor": factor})):
        assert_close(logits_of(source, case), expected(case)["logits"])
    scaled = logits_of(edited_folder(case, tmp_path / "b", rope_scaling=yarn | {"attention_factor": factor}), case)
    assert np.abs(scaled - expected(case)["logits"]).max() > 0.01
