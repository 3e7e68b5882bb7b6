"""Files as transformers and the converter may write them, and settings that must be honoured or refused by name."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

import infer
from gguf_files import write_gguf
from infer.checkpoints import open_checkpoint
from infer.plugins import Plugins
from infer_architectures.qwen_patches import grid_for
from infer_architectures.qwen_vision_config import TowerConfig
from oracle_cases import MODELS, assert_close, edited_folder, expected, images_of


def opened(path):
    plugins = Plugins()
    return open_checkpoint(path, plugins.readers.all, plugins.formats.all)


def edited_gguf(case, path, keys=(), tensors=dict, file="model.gguf"):
    """A key set to None is dropped."""
    old = opened(MODELS / case / file)
    metadata = {**old.metadata, **{f"{old.architecture}.{name}": value for name, value in dict(keys).items()}}
    write_gguf(path, {k: v for k, v in metadata.items() if v is not None}, list(tensors(dict(old.tensors)).values()))
    return path


def edited_section(case, folder, section, *, drop=(), tensors=None, **keys):
    old = json.loads((MODELS / case / "hf/config.json").read_bytes())[section]
    new = {name: value for name, value in old.items() if name not in drop} | keys
    return edited_folder(case, folder, tensors=tensors, **{section: new})


def edited_processor(folder, *, drop=(), **keys):
    path = edited_folder("qwen3vl", folder) / "preprocessor_config.json"
    path.write_text(json.dumps({k: v for k, v in json.loads(path.read_bytes()).items() if k not in drop} | keys))
    return folder


def logits_of(source, case, **settings):
    with infer.load(source, "reference", preset="exact", **settings) as model:
        return model.logits(expected(case)["input_ids"], images_of(case))


def check(source, case, **settings):
    assert_close(logits_of(source, case, **settings), expected(case)["logits"])


def joining(**wholes):
    def join(tensors):
        for whole, parts in wholes.items():
            for first in [name for name in tensors if f".{parts[0]}." in name]:
                names = [first.replace(parts[0], part) for part in parts]
                if all(name in tensors for name in names):
                    pieces, name = [tensors.pop(name) for name in names], first.replace(parts[0], whole)
                    shape = sum(piece.shape[0] for piece in pieces), *pieces[0].shape[1:]
                    source = b"".join(piece.data.tobytes() for piece in pieces)
                    tensors[name] = replace(pieces[0], name=name, shape=shape, source=source, offset=0)
        return tensors

    return join


def without(pattern):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if not re.search(pattern, name)}


QKV = {"attn_qkv": ("attn_q", "attn_k", "attn_v")}
DELTA_NET = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}


@pytest.mark.parametrize("case", ["llama", "qwen2", "gemma4", "lfm2", "qwen35", "bonsai-qwen35-q1"])
def test_matrices_that_the_converter_joins(case, tmp_path):
    check(edited_gguf(case, tmp_path / "m.gguf", tensors=joining(**DELTA_NET, **QKV)), case)


def test_a_joined_matrix_that_lacks_a_part_is_refused(tmp_path):
    join = joining(attn_qkv=("attn_q", "attn_k"))
    path = edited_gguf("llama", tmp_path / "m.gguf", tensors=lambda tensors: without("attn_v")(join(tensors)))
    with pytest.raises(infer.InferError, match=r"attn_qkv.weight has the shape \[96, 64\].* needs \[128, 64\]"):
        infer.load(path, "reference")


def test_a_gemma3_gguf_with_no_window_has_only_global_layers(tmp_path):
    path = edited_gguf("gemma3", tmp_path / "m.gguf", {"attention.sliding_window": None})
    folder = edited_folder("gemma3", tmp_path / "hf", layer_types=["full_attention"] * 7)
    assert_close(logits_of(path, "gemma3"), logits_of(folder, "gemma3"))


def test_a_gemma4_gguf_may_count_experts_that_it_does_not_have(tmp_path):
    check(edited_gguf("gemma4", tmp_path / "m.gguf", {"expert_count": 4, "expert_used_count": 2}), "gemma4")


def test_an_lfm2moe_gguf_with_no_expert_bias(tmp_path):
    path = edited_gguf("lfm2moe", tmp_path / "m.gguf", tensors=without("exp_probs_b"))
    folder = edited_folder("lfm2moe", tmp_path / "hf", use_expert_bias=False, tensors=without("expert_bias"))
    assert_close(logits_of(path, "lfm2moe"), logits_of(folder, "lfm2moe"))


def test_a_window_in_a_llama_gguf(tmp_path):
    path = edited_gguf("mixtral", tmp_path / "m.gguf", {"attention.sliding_window": 5})
    folder = edited_folder("mixtral", tmp_path / "hf", sliding_window=5)
    assert_close(logits_of(path, "mixtral"), logits_of(folder, "mixtral"))


def test_gemma4s_sizes_as_save_pretrained_writes_them(tmp_path):
    drop, sizes = ["global_head_dim", "num_global_key_value_heads"], {"head_dim": 32, "num_key_value_heads": 1}
    check(edited_section("gemma4-moe", tmp_path, "text_config", drop=drop, per_layer_config={"1": sizes}), "gemma4-moe")


@pytest.mark.parametrize(
    ("model_type", "defaults"),
    [
        ("mixtral", {"kv_heads": 8, "experts": 8, "chosen": 2}),
        ("qwen3_moe", {"kv_heads": 4, "experts": 128, "chosen": 8, "renormalize": False}),
        ("qwen3_vl_moe_text", {"experts": 60, "chosen": 4}),
        ("qwen3_5_text", {"kv_heads": 4, "head_dim": 256}),
        ("qwen3_5_moe_text", {"kv_heads": 2, "experts": 256, "chosen": 8}),
        ("lfm2", {"kv_heads": 8, "taps": 3}),
        ("lfm2_moe", {"kv_heads": 8, "experts": 32, "chosen": 4, "expert_width": 1792}),
        ("gemma4_text", {"input_width": 256}),
        ("gemma4_unified_text", {"input_width": 0}),
    ],
)
def test_keys_left_out_take_the_defaults_of_transformers(model_type, defaults, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 16}
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"model_type": model_type}))
    (architecture,) = (a for a in Plugins().architectures.all if model_type in getattr(a, "model_types", ()))
    config = architecture.config.read(opened(tmp_path))
    assert {name: getattr(config, name) for name in defaults} == defaults


@pytest.mark.parametrize(
    ("case", "section", "edits"),
    [
        ("qwen35-vision", "vision_config", {"drop": ["deepstack_visual_indexes"]}),
        ("qwen35-vision", "vision_config", {"deepstack_visual_indexes": [0]}),
        ("qwen3vl", "vision_config", {"rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0}}),
        ("qwen3vl", "text_config", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 0}),
    ],
)
def test_keys_that_change_nothing_in_a_model_with_a_tower(case, section, edits, tmp_path):
    check(edited_section(case, tmp_path, section, **edits), case)


def test_deepstack_mergers_are_in_the_order_of_their_list(tmp_path):
    def swapped(tensors):
        return {re.sub(r"(?<=merger_list\.)\d", lambda n: str(1 - int(n[0])), name): t for name, t in tensors.items()}

    folder = edited_section("qwen3vl", tmp_path, "vision_config", deepstack_visual_indexes=[1, 0], tensors=swapped)
    check(folder, "qwen3vl")


def test_the_text_models_epsilon_in_an_mmproj_is_not_the_towers(tmp_path):
    keys = {"vision.attention.layer_norm_epsilon": 0.5}
    tower = edited_gguf("qwen3vl", tmp_path / "mmproj.gguf", keys, file="mmproj.gguf")
    check(MODELS / "qwen3vl/model.gguf", "qwen3vl", mmproj=str(tower))


def test_a_processor_that_normalises_bytes_by_one_mean(tmp_path):
    check(edited_processor(tmp_path, do_rescale=False, image_mean=127.5, image_std=127.5), "qwen3vl")


def test_a_processors_defaults_are_those_of_transformers(tmp_path):
    config = TowerConfig.read(opened(edited_processor(tmp_path, drop=["size", "image_mean", "image_std"])))
    assert (config.image_mean[0], config.image_std[2]) == (0.48145466, 0.27577711)
    assert grid_for(2000, 2000, config, 4096) == (31, 31)  # √(28² · 1280) / 32


@pytest.mark.parametrize(
    ("case", "name", "value"),
    [
        ("qwen3", "per_layer_config", {"1": {"rms_norm_eps": 0.1}}),
        ("qwen3", "final_logit_softcapping", 30.0),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma2", "hidden_activation", "relu"),
        ("lfm2", "hidden_act", "gelu"),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(case, name, value, tmp_path):
    with pytest.raises(infer.InferError, match=f"sets {name} to"):
        infer.load(edited_folder(case, tmp_path, **{name: value}), "reference")


@pytest.mark.parametrize(
    ("case", "name", "value"),
    [
        ("llama", "logit_scale", 0.5),
        ("llama", "attention.rope_pattern", np.array([True, False])),
        ("qwen3", "attention.sliding_window", 8),
        ("qwen35", "hidden_activation", "gelu"),
        ("qwen3moe", "swiglu_clamp_exp", 7.0),
        ("gemma3", "embedding_scale", 2.0),
        ("lfm2", "attention.sliding_window", 8),
        ("lfm2", "attention.head_count_kv", np.array([0.5, 1.5], np.float32)),
    ],
)
def test_a_gguf_key_that_is_not_honoured_is_refused_by_name(case, name, value, tmp_path):
    with pytest.raises(infer.InferError, match=f"sets {name} to"):
        infer.load(edited_gguf(case, tmp_path / "m.gguf", {name: value}), "reference")
