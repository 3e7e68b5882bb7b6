"""GGUF files with the quirks of Ollama's converter, which must give what llama.cpp's files of the same model give."""

import re
from dataclasses import replace

import numpy as np
import pytest

import infer
from infer.checkpoints import StoredTensor
from infer.checkpoints.gguf import GGUFReader
from infer.tracing import trace, translated
from infer_quants import infer_formats
from oracle_cases import MODELS, assert_close, edited_gguf, expected, images_of

FORMATS = infer_formats()
F32 = next(format for format in FORMATS if format.name == "F32")


def read(case, name="model.gguf"):
    return GGUFReader().read(MODELS / case / name, FORMATS)


def floats(name, values):
    return StoredTensor(name, values.shape, F32, values.astype(np.float32).tobytes())


def renamed(tensors, pattern, replacement):
    """Edits that take tensors away, and put them back under other names."""
    names = {name: re.sub(pattern, replacement, name) for name in tensors if re.search(pattern, name)}
    return dict.fromkeys(names) | {new: replace(tensors[old], name=new) for old, new in names.items()}


def assert_meets_oracle(case, keys=None, tensors=None):
    want = expected(case)
    with infer.load(
        edited_gguf(MODELS / case / "model.gguf", "sha256-1", keys, tensors), "reference", preset="exact"
    ) as model:
        assert_close(model.logits(want["input_ids"].tolist(), images_of(case) or None), want["logits"])


@pytest.mark.thorough
def test_no_file_of_llama_cpp_is_changed(plugins):
    for file in MODELS.glob("*/*.gguf"):
        checkpoint = GGUFReader().read(file, FORMATS)
        assert translated(plugins, checkpoint) is checkpoint, file


@pytest.mark.parametrize("case", ["qwen35", "gemma4"])
def test_the_tensors_of_a_tower_do_not_disturb_the_text(case):
    assert_meets_oracle(
        case, tensors={name: floats(name, np.zeros((4, 4))) for name in ("v.blk.0.attn_q.weight", "a.x")}
    )


def test_qwen35_lists_its_kv_heads_by_layer():
    keys = {
        "attention.head_count_kv": [0, 0, 0, 2, 2],
        "attention.recurrent_layers": None,
        "full_attention_interval": 2,
    }
    keys |= {"rope.mrope_section": [2, 1, 1], "rope.mrope_interleaved": True, "ssm.v_head_reordered": True}
    tensors = renamed(read("qwen35").tensors, r"ssm_dt\.bias", "ssm_dt")
    assert_meets_oracle("qwen35", {f"qwen35.{key}": value for key, value in keys.items()}, tensors)


@pytest.mark.parametrize("key", ["rope.mrope_interleaved", "ssm.v_head_reordered"])
def test_another_layout_is_refused_by_name(key, plugins):
    with pytest.raises(infer.InferError, match=key):
        trace(plugins, edited_gguf(MODELS / "qwen35/model.gguf", "sha256-1", {f"qwen35.{key}": False}), None)


def test_gemma3_has_rope_keys_of_its_own():
    keys = {"freq_base": None, "freq_base_swa": None, "local.freq_base": 20.0}
    keys["global.freq_base"] = read("gemma3").metadata["gemma3.rope.freq_base"]
    assert_meets_oracle("gemma3", {f"gemma3.rope.{key}": value for key, value in keys.items()})


@pytest.mark.parametrize(("layers", "cap", "factor"), [(26, None, None), (34, 30.0, 8.0), (7, 30.0, None)])
def test_gemma3s_published_sizes_are_corrected_as_ollamas_runner_corrects_them(layers, cap, factor, plugins):
    checkpoint = read("gemma3")
    keys = {key: value for key, value in checkpoint.metadata.items() if "rope.scaling" not in key}
    keys |= {"gemma3.block_count": layers, "gemma3.final_logit_softcapping": 30.0, "gemma3.rope.local.freq_base": 1e4}
    keys = translated(plugins, replace(checkpoint, metadata=keys)).metadata
    assert (keys.get("gemma3.final_logit_softcapping"), keys.get("gemma3.rope.scaling.factor")) == (cap, factor)


@pytest.mark.thorough
def test_embeddinggemma_is_called_gemma3():
    checkpoint = read("embeddinggemma")
    own = {key: value for key, value in checkpoint.metadata.items() if key.startswith("gemma-embedding.")}
    keys = dict.fromkeys(own) | {key.replace("gemma-embedding", "gemma3"): value for key, value in own.items()}
    tensors = renamed(checkpoint.tensors, r"^dense_(\d)", lambda number: f"dense.{int(number[1]) - 2}")
    file = edited_gguf(checkpoint.path, "sha256-1", keys | {"general.architecture": "gemma3"}, tensors)
    want = expected("embeddinggemma")
    with infer.load(file, "reference", preset="exact") as model:
        assert_close(model.embed([want["input_ids"].tolist()])[0], want["embedding"])


def test_gemma4s_tower_inside_the_file_gives_images():
    tower = read("gemma4-vision", "mmproj.gguf")
    own = {
        key: value for key, value in tower.metadata.items() if key.startswith("clip.vision.") and "image_" not in key
    }
    keys = {key.replace("clip", "gemma4"): value for key, value in own.items()}
    assert_meets_oracle("gemma4-vision", keys, tower.tensors)


def test_qwens_tower_inside_the_file_gives_images():
    tower = read("qwen3vl", "mmproj.gguf")
    names = {"position_embd": "pos_embed", "v.post_ln": "v.merger.norm", ".ln": ".norm", ".fc": ".linear_fc"}
    names |= {"mm.0": "v.merger.linear_fc1", "mm.2": "v.merger.linear_fc2", "deepstack": "deepstack_merger"}
    names |= {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2", "patch_embd": "patch_embed"}
    pattern = "|".join(map(re.escape, names))
    arrays = {re.sub(pattern, lambda old: names[old[0]], name): each.decode() for name, each in tower.tensors.items()}
    for name in [name for name in arrays if "qkv" in name]:
        arrays |= zip((name.replace("qkv", part) for part in "qkv"), np.split(arrays.pop(name), 3), strict=True)
    frames = np.stack([arrays.pop("v.patch_embed.weight"), arrays.pop("v.patch_embed.weight.1")], axis=2)
    arrays["v.patch_embed.weight"] = frames.reshape(-1, *frames.shape[2:])
    sizes = "block_count", "embedding_length", "attention.head_count", "patch_size", "spatial_merge_size"
    keys = {f"qwen3vl.vision.{key}": tower.metadata[f"clip.vision.{key}"] for key in sizes}
    keys |= {"qwen3vl.vision.deepstack_visual_indexes": [0, 1], "qwen3vl.n_deepstack_layers": None}
    assert_meets_oracle("qwen3vl", keys, {name: floats(name, values) for name, values in arrays.items()})
