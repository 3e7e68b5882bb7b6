"""The forms that a config takes. Each edit leaves the model the same to transformers, so the oracle's logits hold."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import infer
from gguf_files import write_gguf
from infer.checkpoints import open_checkpoint
from infer.plugins import Plugins
from oracle_cases import MODELS, assert_close, edited_folder, expected
from random_models import Shape, random_ids, write_model

SLIDING, FULL = "sliding_attention", "full_attention"
OLD_ROPE = ["rope_theta", "rope_scaling", "rope_local_base_freq"]
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"type": "yarn", "factor": 4.0}
NO_OUTPUT_BIASES = {f"model.layers.{n}.self_attn.o_proj.bias": np.zeros(64, np.float32) for n in range(2)}
GEMMA_ROPES = {
    FULL: {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0},
    SLIDING: {"rope_type": "default", "rope_theta": 20.0},
}


def logits_of(source, case):
    with infer.load(source, "reference", preset="exact") as model:
        return model.logits(expected(case)["input_ids"])


def renamed(old, new):
    return lambda tensors: {name.replace(old, new, 1): tensor for name, tensor in tensors.items()}


FORMS = {
    "rope_parameters": (
        "llama",
        {"drop": OLD_ROPE, "rope_parameters": {**LLAMA3, "original_max_position_embeddings": 64, "rope_theta": 500}},
    ),
    "llama3 from the context": ("llama", {"rope_scaling": LLAMA3, "max_position_embeddings": 64}),
    "llama3 from the top level": ("llama", {"rope_scaling": LLAMA3, "original_max_position_embeddings": 64}),
    "llama's defaults": ("llama", {"drop": ["head_dim", "hidden_act", "max_position_embeddings"]}),
    "nulls": ("llama", {"head_dim": None, "quantization_config": None, "rope_parameters": None}),
    "partial rotary, which llama ignores": ("llama", {"partial_rotary_factor": 0.5}),
    "a head of its own though tied": ("llama", {"tie_word_embeddings": True}),
    "old frequencies": (
        "llama",
        {"tensors": lambda t: t | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, np.float32)}},
    ),
    "f16": ("llama", {"tensors": lambda t: {name: value.astype(np.float16) for name, value in t.items()}}),
    "biases and yarn": (
        "qwen2",
        {"model_type": "llama", "attention_bias": True, "tensors": lambda t: t | NO_OUTPUT_BIASES},
    ),
    "yarn": ("bonsai-qwen3-q1", {}),
    "yarn from the context": ("bonsai-qwen3-q1", {"rope_scaling": YARN, "max_position_embeddings": 512}),
    "yarn from the top level": ("bonsai-qwen3-q1", {"rope_scaling": YARN, "original_max_position_embeddings": 512}),
    "qwen's defaults": ("qwen3", {"drop": ["max_position_embeddings", "rms_norm_eps"], "rope_scaling": None}),
    "a window that is off": ("qwen3", {"use_sliding_window": False, "sliding_window": 4, "max_window_layers": 0}),
    "a window on no layer": ("qwen3", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2}),
    "a tied table saved as the head": ("qwen3", {"tensors": renamed("model.embed_tokens", "lm_head")}),
    "mixtral's defaults": ("mixtral", {"drop": ["num_experts_per_tok"], "sliding_window": None, "head_dim": None}),
    "lfm2's attention layers by index": ("lfm2", {"drop": ["layer_types"], "full_attn_idxs": [2]}),
    "a width that lfm2moe does not adjust": ("lfm2moe", {"block_auto_adjust_ff_dim": True, "block_ff_dim": 300}),
    "no layer with settings of its own": ("qwen3", {"per_layer_config": {}}),
    "ropes by layer type": ("gemma3", {"drop": OLD_ROPE, "rope_parameters": GEMMA_ROPES}),
    "layer_types": ("gemma3", {"sliding_window_pattern": 2, "layer_types": [SLIDING] * 5 + [FULL, SLIDING]}),
    "gemma's defaults": (
        "gemma3",
        {
            "drop": ["sliding_window_pattern", "tie_word_embeddings", "hidden_activation"],
            "attn_logit_softcapping": None,
        },
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_an_equivalent_config_gives_the_same_logits(form, tmp_path):
    case, edits = FORMS[form]
    assert_close(logits_of(edited_folder(case, tmp_path, **edits), case), expected(case)["logits"])


def test_yarn_from_gguf_keys(tmp_path):
    case = "bonsai-qwen3-q1"  # Its GGUF has the converter's keys, and its folder has the weights in a plain format.
    plugins = Plugins()
    opened = partial(open_checkpoint, readers=plugins.readers.all, formats=plugins.formats.all)
    stored, tensors = opened(MODELS / case / "hf").tensors, []
    for name in plugins.architectures["qwen3"].tensors.values():
        if tensor := stored.get(name.hf.format(0)):
            tensors.append(replace(tensor, name=name.gguf.format(0)))
    write_gguf(tmp_path / "m.gguf", opened(MODELS / case / "model.gguf", weights=False).metadata, tensors)
    assert_close(logits_of(tmp_path / "m.gguf", case), expected(case)["logits"])


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_a_multimodal_gemma_runs_its_text_half(prefix, tmp_path):
    vision = {f"{prefix.partition('language')[0]}vision_tower.post_layernorm.weight": np.ones(3, np.float32)}
    text = json.loads((MODELS / "gemma3/hf/config.json").read_bytes())
    folder = edited_folder(
        "gemma3",
        tmp_path,
        drop=text,
        tensors=lambda tensors: renamed("model.", prefix)(tensors) | vision,
        model_type="gemma3",
        text_config=text | {"tie_word_embeddings": False, "final_logit_softcapping": 2.0},
        tie_word_embeddings=True,  # The whole model has the last word on its head, and never caps it.
    )
    assert_close(logits_of(folder, "gemma3"), expected("gemma3")["logits"])


def test_gemmas_final_cap(tmp_path):
    capped = logits_of(edited_folder("gemma3", tmp_path, final_logit_softcapping=2.0), "gemma3")
    assert_close(capped, 2 * np.tanh(expected("gemma3")["logits"] / 2))


def test_gemmas_local_yarn_starts_from_the_context(tmp_path):
    def logits(**yarn):
        ropes = GEMMA_ROPES | {SLIDING: {"rope_theta": 20.0, **YARN, **yarn}}
        folder = edited_folder("gemma3", tmp_path, drop=OLD_ROPE, rope_parameters=ropes, max_position_embeddings=64)
        return logits_of(folder, "gemma3")

    np.testing.assert_array_equal(logits(), logits(original_max_position_embeddings=64))


@pytest.mark.parametrize(
    ("keys", "reach"),
    [({"max_window_layers": 0}, 6), ({"layer_types": [SLIDING, SLIDING]}, 6), ({"max_window_layers": 1}, 19)],
)
def test_qwens_windows_bound_how_far_a_token_is_felt(keys, reach, tmp_path):
    ids = random_ids(19)
    with infer.load(
        edited_folder("qwen3", tmp_path, use_sliding_window=True, sliding_window=4, **keys), "cpu"
    ) as model:
        differs = (model.logits([0, *ids]) != model.logits([1, *ids])).any(axis=1)
    assert np.flatnonzero(differs).max() == reach  # Each of the two layers looks 3 back, unless one is global.


def test_a_gguf_with_no_head_size_divides_its_width(tmp_path):
    logits = []
    for name, metadata in [("stated", {}), ("implied", {"qwen3.attention.key_length": None})]:
        with infer.load(write_model(tmp_path / f"{name}.gguf", "qwen3", Shape(), metadata=metadata), "cpu") as model:
            logits.append(model.logits([1, 2]))
    np.testing.assert_array_equal(*logits)
