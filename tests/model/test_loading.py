"""What a model's files may be, and what is said when they are wrong."""

import json
import math
import re
import subprocess
import sys

import numpy as np
import pytest

import infer
from backends import BACKENDS
from gguf_files import write_gguf
from infer.model.loading import load_with
from infer.plugins import Plugins
from oracle_cases import MODELS, edited_folder
from random_models import Shape, float_tensor, model_metadata, model_tensors, random_ids, write_model

IDS = random_ids(9)
PLUGINS = Plugins()


def logits_of(source, backend="reference"):
    with infer.load(source, backend) as model:
        return model.logits(IDS)


@pytest.fixture
def parts(tmp_path):
    """An untied model in three files, with its head in the last."""
    tensors = list(model_tensors("llama").values())
    assert tensors[-1].name == "output.weight"
    paths = [tmp_path / f"m-{number:05d}-of-00003.gguf" for number in (1, 2, 3)]
    for index, (path, share) in enumerate(zip(paths, (tensors[:8], tensors[8:-1], tensors[-1:]), strict=True)):
        split = {"split.no": index, "split.count": 3, "split.tensors.count": len(tensors)}
        write_gguf(path, split if index else model_metadata("llama") | split, share)
    return paths


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_split_model_equals_the_whole(parts, tmp_path, backend):
    np.testing.assert_array_equal(logits_of(parts[0], backend), logits_of(write_model(tmp_path / "w.gguf"), backend))


def test_a_missing_part_is_named(parts):
    parts[2].unlink()
    with pytest.raises(infer.InferError, match=parts[2].name):
        infer.load(parts[0])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_tied_model_equals_one_with_a_copy_for_its_head(tmp_path, backend):
    head = float_tensor("output.weight", model_tensors("llama")["token_embd.weight"].decode())
    tied = write_model(tmp_path / "tied.gguf", shape=Shape(tied=True))
    copied = write_model(tmp_path / "copied.gguf", tensors={head.name: head})
    np.testing.assert_array_equal(logits_of(tied, backend), logits_of(copied, backend))


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("token_embd.weight", None),
        ("blk.1.ffn_up.weight", None),
        ("output_norm.weight", None),
        ("token_embd.weight", (288,)),
        ("token_embd.weight", (288, 32)),
        ("blk.0.attn_k.weight", (64, 32)),
        ("blk.0.attn_k.weight", (2, 16, 64)),
        ("blk.0.attn_k.bias", (31,)),
        ("output.weight", (287, 64)),
        ("blk.0.attn_norm.bias", (64,)),
        ("blk.0.attn_q_norm.weight", (16,)),
        ("blk.2.attn_norm.weight", (64,)),
        ("token_embd.bias", (288,)),
    ],
)
def test_a_missing_misshapen_or_extra_tensor_is_named(tmp_path, name, shape):
    path = write_model(tmp_path / "m.gguf", tensors={name: shape and float_tensor(name, np.zeros(shape))})
    with pytest.raises(infer.InferError, match=re.escape(name)):
        infer.load(path, "reference")


@pytest.mark.parametrize(
    "values", [np.ones(7), np.zeros(8), np.ones((2, 4)), np.full(8, np.nan), np.ones(0), np.ones(2**17)]
)
def test_wrong_rotary_divisors_are_refused(tmp_path, values):
    path = write_model(tmp_path / "m.gguf", tensors={"f": float_tensor("rope_freqs.weight", values)})
    with pytest.raises(infer.InferError, match=r"rotary|rope"):
        infer.load(path, "reference")


@pytest.mark.parametrize(
    ("case", "edits", "named"),
    [
        ("llama", {"drop": ["hidden_size"]}, "lacks hidden_size"),
        ("llama", {"num_hidden_layers": 3}, "model.layers.2"),
        ("llama", {"num_hidden_layers": 1}, "model.layers.1"),
        ("llama", {"num_attention_heads": "4"}, "num_attention_heads"),
        ("llama", {"num_key_value_heads": 3}, "3 KV heads"),
        ("llama", {"head_dim": 15}, "heads of 15"),
        ("llama", {"rms_norm_eps": -1}, "rms_norm_eps"),
        ("llama", {"hidden_act": "relu"}, "hidden_act"),
        ("llama", {"num_local_experts": 8}, "num_experts_per_tok"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ("llama", {"rope_scaling": {"rope_type": "longrope", "factor": 2}}, "longrope"),
        ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": 2, "alpha": 1}}, "alpha"),
        ("llama", {"rope_scaling": {"rope_type": "linear"}}, "factor"),
        ("llama", {"model_type": "mamba"}, "mamba"),
        ("qwen3", {"tie_word_embeddings": False}, "lm_head.weight"),
        ("qwen3", {"tensors": lambda t: {k: v for k, v in t.items() if "embed" not in k}}, "embed_tokens"),
        ("qwen3", {"layer_types": ["full_attention"]}, "layer_types"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 2}, "sliding_window"),
        ("gemma3", {"layer_types": ["full_attention"]}, "layer_types"),
        ("gemma3", {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(tmp_path, case, edits, named):
    with pytest.raises(infer.InferError, match=re.escape(named)):
        infer.load(edited_folder(case, tmp_path, **edits), "reference")


def runs_or_is_refused(source):
    try:
        with load_with(PLUGINS, source, "reference", None, "default", {"context": 16}) as model:
            assert model.logits([1, 2]).shape == (2, model.vocab_size)
    except infer.InferError:
        pass


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("case", ["llama", "qwen3", "gemma3"])
def test_no_value_in_a_config_raises_another_kind_of_error(tmp_path, case):
    folder = edited_folder(case, tmp_path)
    (folder / "tokenizer.json").unlink()
    config = json.loads((MODELS / case / "hf/config.json").read_bytes())
    yarn = {"rope_type": "yarn", "factor": 2}
    nested = ["rope_type", "type", "factor", "beta_fast", "attention_factor", "original_max_position_embeddings"]
    keys = [*config, "text_config", "rope_parameters", "layer_types", "final_logit_softcapping"]
    for value in [None, 0, -1, 5e-324, 1e300, 10**400, math.nan, True, "x", [[]], {"full_attention": 3}]:
        for edit in [{key: value} for key in keys] + [{"rope_scaling": yarn | {key: value}} for key in nested]:
            (folder / "config.json").write_text(json.dumps(config | edit))
            runs_or_is_refused(folder)


@pytest.mark.parametrize("arch", ["llama", "gemma3"])
def test_no_value_in_gguf_metadata_raises_another_kind_of_error(tmp_path, arch):
    shape = Shape(layers=1, vocab=8)
    keys = [*model_metadata(arch, shape), f"{arch}.rope.scaling.type", f"{arch}.rope.scaling.factor"]
    for key in [*keys, "general.sampling.top_k"]:
        for value in [None, 0, -1, 0.5, "x", ["x"], [2, 2]]:
            runs_or_is_refused(write_model(tmp_path / "m.gguf", arch, shape, metadata={key: value}))


def test_a_folder_with_no_weights_says_so():
    with pytest.raises(infer.InferError, match="no weights"):
        infer.load(MODELS / "llama-kquants/hf")


def test_importing_the_package_imports_nothing_heavy():
    code = "import infer, sys; assert not {'numpy', 'pydantic', 'tokenizers', 'pluggy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("length", ["x", 0])
def test_a_length_of_values_that_is_no_size_is_refused(tmp_path, length):
    path = write_model(tmp_path / "m.gguf", metadata={"llama.attention.value_length": length})
    with pytest.raises(infer.InferError, match="value_length"):
        infer.load(path, "reference")
